"""A refusal as gRPC's status and trailing metadata, and claims from a call's metadata."""

import re
from collections.abc import Iterable

from spillgate.terms import Heard, Reason, Refusal, Reply
from spillgate.wire.claims import Claims, read_claims
from spillgate.wire.promise import is_promised
from spillgate.wire.replies import ACCEPTED, ID, as_name

PUSHBACK = "grpc-retry-pushback-ms"
HINT = "retry-after-ms"  # in place of a pushback that would end too late
DO_NOT_RETRY = PUSHBACK, "-1"
FAILURES = frozenset({"UNKNOWN", "DEADLINE_EXCEEDED", "INTERNAL", "UNAVAILABLE", "DATA_LOSS"})
CALLERS_FAULTS = frozenset(
    {"INVALID_ARGUMENT", "NOT_FOUND", "ALREADY_EXISTS", "PERMISSION_DENIED", "FAILED_PRECONDITION"}
    | {"OUT_OF_RANGE", "UNIMPLEMENTED", "UNAUTHENTICATED", "ABORTED"}
)
NO_DEADLINE = 1e8  # seconds: a server reports a call without a deadline as one that is centuries away

Metadata = Iterable[tuple[str, str | bytes]]


def status_name(refusal: Refusal) -> str:
    return "DEADLINE_EXCEEDED" if refusal.reason is Reason.EXPIRED else "RESOURCE_EXHAUSTED"


def refusal_trailers(
    refusal: Refusal, attempt_id: bytes | None, time_remaining: float | None = None
) -> list[tuple[str, str | bytes]]:
    """The trailers of a refusal, with the promise that no work began.

    A channel obeys a pushback even if the deadline comes first, and the call then fails as a timeout.
    """
    trailers: list[tuple[str, str | bytes]] = [("spillgate-refused", refusal.reason.value)]
    if refusal.retry_after is not None:
        hint = str(refusal.retry_after_ms)
        in_time = time_remaining is None or refusal.retry_after < time_remaining
        trailers += [(PUSHBACK, hint)] if in_time else [DO_NOT_RETRY, (HINT, hint)]
    if refusal.id is not None:
        trailers.append((ID, refusal.id))
    if attempt_id is not None:
        trailers.append(("spillgate-attempt-id", attempt_id.decode()))
    return trailers


def read_metadata(metadata: Metadata | None, time_remaining: float | None) -> Claims | None:
    """Parse a call's claims. grpcio hides `grpc-timeout`, and gives `time_remaining` instead."""
    pairs = ((key.encode(), value.encode()) for key, value in metadata or () if isinstance(value, str))
    claims = read_claims(pairs)
    if time_remaining is not None and time_remaining < NO_DEADLINE:
        claims = claims or Claims()
        claims.limit_time(time_remaining)
    return claims


def read_status(code: str, trailers: Metadata | None, attempt_id: str | None) -> Reply:
    """What a finished call says to its caller. `code` is its status's name."""
    if code == "OK":
        return ACCEPTED
    found = {key: value for key, value in trailers or () if isinstance(value, str)}
    promise, pushback = found.get("spillgate-refused"), found.get(HINT) or found.get(PUSHBACK)
    if code == "CANCELLED" or promise == Reason.EXPIRED:
        return Reply(Heard.NOTHING, reason=Reason.EXPIRED if promise else Reason.OVERLOAD)
    if code != "RESOURCE_EXHAUSTED":
        return Reply(Heard.FAILED if code in FAILURES else Heard.ACCEPTED)
    # By gRPC's rule, a pushback that is no whole number from 0 up means "do not retry".
    wait = int(pushback) / 1000 if pushback and re.fullmatch("[0-9]{1,12}", pushback) else None
    return Reply(
        Heard.REFUSED,
        retryable=pushback is None or wait is not None,
        untouched=is_promised(found.get, attempt_id),
        retry_after=wait,
        reason=next((reason for reason in Reason if reason == promise), Reason.OVERLOAD),
        id=as_name(found.get(ID)),
    )


def last_value(metadata: Metadata | None, name: bytes) -> bytes | None:
    values = [value for key, value in metadata or () if key.encode() == name and isinstance(value, str)]
    return values[-1].encode() if values else None
