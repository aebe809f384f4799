"""A job as other processes see it: who may know its name, its digest for the rest, and its luck."""

import re
from functools import lru_cache
from hashlib import blake2b, sha256
from ipaddress import ip_address

PERIOD = 300  # seconds for which a job keeps its luck
# No stranger can register a name under these.
_PRIVATE_ENDINGS = (".internal", ".local", ".localhost", ".svc", ".home.arpa", ".test")


def digest_of(job: str) -> str:
    """Hash a job's name. A digest stays as it is, so a job has the same luck by name or by digest."""
    return job if re.fullmatch("[0-9a-f]{32}", job) else sha256(job.encode(errors="replace")).hexdigest()[:32]


@lru_cache(maxsize=256)
def is_private(host: str) -> bool:
    """Whether a host is surely inside the caller's own network."""
    try:
        return not ip_address(host.strip("[]")).is_global
    except ValueError:
        return "." not in host or host.rstrip(".").endswith(_PRIVATE_ENDINGS)


def luck_of(job: str, unix_time: float) -> float:
    """A job's draw in the lottery of which jobs are kept under overload: from 0, the best, to 1.

    It is the same in every process, and drawn anew every `PERIOD`.

    Each job changes its luck at a moment of its own, so all never do at once.
    """
    name = digest_of(job).encode()
    epoch = int(unix_time / PERIOD + _uniform(name))
    return _uniform(b"%d:%s" % (epoch, name))


def _uniform(data: bytes) -> float:
    return int.from_bytes(blake2b(data, digest_size=4).digest()) / 2**32
