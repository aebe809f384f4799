"""What a request's headers say about it. A malformed value is ignored and counted, and never raises."""

import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from math import inf

from spillgate.terms import Criticality
from spillgate.wire.jobs import digest_of

LONGEST_VALUE = 128  # bytes
LONGEST_TIME_LEFT = 1e9  # seconds; a longer timeout is not written at all

OUTSIDER = "spillgate-outsider", "1"

_NUMBER = re.compile(rb"[0-9]{1,19}(\.[0-9]{1,9})?")
_COUNT = re.compile(rb"[0-9]{1,9}")
_TOKEN = re.compile(rb"[A-Za-z0-9]{1,64}")
_VISIBLE = re.compile(rb"[!-~]+")
_GRPC_TIMEOUT = re.compile(rb"[0-9]{1,8}[HMSmun]")
_GRPC_UNITS = {b"H": 3600.0, b"M": 60.0, b"S": 1.0, b"m": 1e-3, b"u": 1e-6, b"n": 1e-9}


@dataclass(slots=True)
class Claims:
    """What a caller's headers claim, before anyone decides whether to trust them. Times are in seconds."""

    criticality: Criticality | None = None
    time_left: float = inf
    result_time_left: float = inf  # the same without a proxy's timeout, which covers only the answer
    task_time_left: float = inf  # for work that may outlive the call, such as an agent's task
    attempt: int = 1
    attempt_id: bytes | None = None
    job: str | None = None
    received: float | None = None  # Unix time
    is_outsider: bool = False  # a proxy has passed it on for a caller whom that does not trust
    malformed: int = 0

    def limit_time(self, seconds: float) -> None:
        """Apply a timeout of the caller's own, which bounds both the answer and the result."""
        self.time_left = min(self.time_left, seconds)
        self.result_time_left = min(self.result_time_left, seconds)


def _matching(pattern: re.Pattern[bytes], value: bytes) -> bytes:
    if not pattern.fullmatch(value):
        raise ValueError(value)
    return value


def _criticality(claims: Claims, value: bytes) -> None:
    tier = Criticality.parse(value.decode("ascii"))
    claims.criticality = tier if claims.criticality is None else min(tier, claims.criticality)


def _timeout_ms(claims: Claims, value: bytes) -> None:
    claims.limit_time(float(_matching(_NUMBER, value)) / 1000)


def _proxy_timeout_ms(claims: Claims, value: bytes) -> None:
    claims.time_left = min(claims.time_left, float(_matching(_NUMBER, value)) / 1000)


def _task_timeout_ms(claims: Claims, value: bytes) -> None:
    claims.task_time_left = min(claims.task_time_left, float(_matching(_NUMBER, value)) / 1000)


def _grpc_timeout(claims: Claims, value: bytes) -> None:
    amount = int(_matching(_GRPC_TIMEOUT, value)[:-1])
    claims.limit_time(amount * _GRPC_UNITS[value[-1:]])


def _attempt(claims: Claims, value: bytes) -> None:
    claims.attempt = max(claims.attempt, int(_matching(_COUNT, value)))


def _earlier_attempts(claims: Claims, value: bytes) -> None:
    claims.attempt = max(claims.attempt, int(_matching(_COUNT, value)) + 1)


def _attempt_id(claims: Claims, value: bytes) -> None:
    claims.attempt_id = _matching(_TOKEN, value)


def _job(claims: Claims, value: bytes) -> None:
    claims.job = _matching(_VISIBLE, value).decode("ascii")


def _outsider(claims: Claims, value: bytes) -> None:
    claims.is_outsider = True


def _request_start(claims: Claims, value: bytes) -> None:
    stamp = float(_matching(_NUMBER, value.removeprefix(b"t=")))
    while stamp > 1e11:  # too large for seconds, so milliseconds or microseconds
        stamp /= 1000
    claims.received = stamp


_READERS: dict[bytes, Callable[[Claims, bytes], None]] = {
    b"spillgate-criticality": _criticality,
    b"spillgate-timeout-ms": _timeout_ms,
    b"spillgate-task-timeout-ms": _task_timeout_ms,
    b"x-envoy-expected-rq-timeout-ms": _proxy_timeout_ms,
    b"connect-timeout-ms": _timeout_ms,
    b"grpc-timeout": _grpc_timeout,
    b"spillgate-attempt": _attempt,
    b"x-envoy-attempt-count": _attempt,
    b"x-stainless-retry-count": _earlier_attempts,
    b"grpc-previous-rpc-attempts": _earlier_attempts,
    b"spillgate-attempt-id": _attempt_id,
    b"spillgate-job": _job,
    b"spillgate-outsider": _outsider,
    b"x-request-start": _request_start,
}
CLAIM_HEADERS = frozenset(_READERS)


def read_claims(headers: Iterable[tuple[bytes, bytes]]) -> Claims | None:
    """Parse a request's claims. Returns None if it has none of these headers, which is the common case."""
    claims = None
    for name, value in headers:
        if (reader := _READERS.get(name.lower())) is None:
            continue
        claims = claims or Claims()
        try:
            if len(value) > LONGEST_VALUE:
                raise ValueError(name)
            reader(claims, value.strip())
        except ValueError:
            claims.malformed += 1
    return claims


def is_job(name: str) -> bool:
    return name.isascii() and len(name) <= LONGEST_VALUE and _VISIBLE.fullmatch(name.encode()) is not None


def write_claims(
    criticality: Criticality | None, time_left: float, attempt: int, attempt_id: str | None, job: str | None
) -> list[tuple[str, str]]:
    """The headers of one attempt. A job whose name could not stand in a header goes by its digest."""
    headers = []
    if attempt_id is not None:
        headers.append(("spillgate-attempt-id", attempt_id))
    if criticality is not None:
        headers.append(("spillgate-criticality", criticality.label))
    if time_left < LONGEST_TIME_LEFT:
        headers.append(("spillgate-timeout-ms", str(max(1, int(time_left * 1000)))))
    if job:
        headers.append(("spillgate-job", job if is_job(job) else digest_of(job)))
    if headers or attempt > 1:  # a first attempt with nothing else to say goes out as it is, which is quicker
        headers.append(("spillgate-attempt", str(attempt)))
    return headers
