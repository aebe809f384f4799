"""Recognises a refusal in an exception that escapes admitted work."""

import time
from typing import Any

from spillgate.admission.hint import LONGEST
from spillgate.terms import Heard, Outcome, Reason, Refusal, Refused, Reply
from spillgate.wire.grpc import read_status
from spillgate.wire.replies import read_reply

DEEPEST = 8  # causes


def reply_in(error: BaseException) -> Reply | None:
    """The answer that an exception carries, as those of grpcio, httpx, requests and SDKs built on them do."""
    call: Any = error
    if hasattr(call, "trailing_metadata") and callable(getattr(call, "code", None)):
        return read_status(getattr(call.code(), "name", ""), call.trailing_metadata(), None)
    response = getattr(error, "response", None)
    status, headers = getattr(response, "status_code", None), getattr(response, "headers", None)
    if not isinstance(status, int) or headers is None:
        return None
    return read_reply(status, headers.get, None, time.time())


def escaped_refusal(error: BaseException | None, let_down: bool, depth: int = DEEPEST) -> Refusal | None:
    """`let_down` says that one of our clients met a refusal. Otherwise an HTTP error is the app's affair."""
    if isinstance(error, Refused):
        return Refusal(error.reason, error.retry_after)
    if not isinstance(error, Exception) or not depth:
        return None
    if isinstance(error, ExceptionGroup):
        refusals = [escaped_refusal(each, let_down, depth - 1) for each in error.exceptions]
        return None if None in refusals else refusals[0]
    if let_down and (reply := reply_in(error)) is not None:
        if reply.reason is Reason.EXPIRED:
            return Refusal(Reason.EXPIRED)
        return Refusal(Reason.OVERLOAD, reply.retry_after) if reply.heard is Heard.REFUSED else None
    return escaped_refusal(error.__cause__, let_down, depth - 1)


def relayed(refusal: Refusal, late: bool) -> Refusal:
    """What to tell the caller. `late` says that its own deadline has passed, and not only an inner one."""
    if refusal.reason is Reason.QUOTA or (refusal.reason is Reason.EXPIRED and late):
        return refusal
    reason = Reason.OVERLOAD if refusal.reason is Reason.EXPIRED else refusal.reason
    return Refusal(reason, min(LONGEST, refusal.retry_after or 1.0))


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, Refused):
        return Outcome.UPSTREAM_OVERLOADED
    return Outcome.FAILED if isinstance(error, Exception) else Outcome.ABANDONED
