"""A job's luck: the same in every process, and drawn anew every few minutes."""

from hashlib import blake2b

PERIOD = 300  # seconds


def luck_of(job: str, unix_time: float) -> float:
    """From 0, the best, to 1. Each job changes its luck at a moment of its own, so all never do at once."""
    name = job.encode(errors="replace")
    epoch = int(unix_time / PERIOD + _uniform(name))
    return _uniform(b"%d:%s" % (epoch, name))


def _uniform(data: bytes) -> float:
    return int.from_bytes(blake2b(data, digest_size=4).digest()) / 2**32
