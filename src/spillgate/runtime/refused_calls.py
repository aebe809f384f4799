"""Finds out that admitted work failed because a call that it made was refused.

The refusal may be in the exception that escapes the work. But a framework may catch that, so a task also
remembers which of its calls were refused. Either way, its own caller can be told that the cause was overload.
"""

import time
from collections.abc import Hashable
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from spillgate.admission.queue.hint import LONGEST
from spillgate.system import spans
from spillgate.terms import Heard, Outcome, Reason, Refusal, Refused, Reply
from spillgate.wire.grpc import read_status
from spillgate.wire.replies import read_reply

DEEPEST = 8  # how many levels of an exception's causes and groups are searched

MOST_REMEMBERED = 64  # refused calls, for one task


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


def escaped_refusal(error: BaseException | None, met_refusal: bool, depth: int = DEEPEST) -> Refusal | None:
    """The refusal that caused `error`, or None.

    `Refused` always counts. An HTTP or gRPC error counts only with `met_refusal`, which says that one of our
    clients was turned away during this work. Otherwise it is the app's own error.
    """
    if isinstance(error, Refused):
        return Refusal(error.reason, error.retry_after, error.id)
    if not isinstance(error, Exception) or not depth:
        return None
    if isinstance(error, ExceptionGroup):
        refusals = [escaped_refusal(each, met_refusal, depth - 1) for each in error.exceptions]
        return None if None in refusals else refusals[0]
    if met_refusal and (reply := reply_in(error)) is not None:
        if reply.reason is Reason.EXPIRED:
            return Refusal(Reason.EXPIRED)
        return Refusal(Reason.OVERLOAD, reply.retry_after) if reply.heard is Heard.REFUSED else None
    return escaped_refusal(error.__cause__, met_refusal, depth - 1)


def relayed(refusal: Refusal, late: bool, origin: str | None) -> Refusal:
    """The refusal to give our own caller when an inner one ended the work.

    `late` says that our caller's deadline has passed. If only an inner deadline has, the reason is overload.
    """
    if refusal.reason is Reason.QUOTA or (refusal.reason is Reason.EXPIRED and late):
        return refusal
    reason = Reason.OVERLOAD if refusal.reason is Reason.EXPIRED else refusal.reason
    origin = None if refusal.id else origin  # one with an id began in this process
    spans.note_failure(reason, origin)
    return Refusal(reason, min(LONGEST, refusal.retry_after or 1.0), refusal.id, origin)


def outcome_of(error: BaseException) -> Outcome:
    if isinstance(error, Refused):
        return Outcome.UPSTREAM_OVERLOADED
    return Outcome.FAILED if isinstance(error, Exception) else Outcome.ABANDONED


class RefusedCalls:
    """Records the refused calls made inside a `with` block, also by tasks and threads that inherit it."""

    def __init__(self) -> None:
        self.refusals: dict[Hashable, Refusal] = {}  # by what was called, with the latest last

    def __enter__(self) -> "RefusedCalls":
        self._token = REFUSED_CALLS.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(ValueError):  # the garbage collector is closing the block, in another context
            REFUSED_CALLS.reset(self._token)


REFUSED_CALLS: ContextVar[RefusedCalls | None] = ContextVar("spillgate.refused_calls", default=None)


def note_last_refusal(called: Hashable, refusal: Refusal | None) -> None:
    """Record how the latest call to `called` ended. None means accepted, and clears an earlier refusal."""
    if (refused_calls := REFUSED_CALLS.get()) is not None:
        refused_calls.refusals.pop(called, None)
        if refusal is not None and len(refused_calls.refusals) < MOST_REMEMBERED:
            refused_calls.refusals[called] = refusal


def note_refused_call(called: Hashable, reason: Reason, retry_after: float | None) -> None:
    """Record a refused outgoing call. A quota refusal counts as overload: that quota is not our caller's."""
    note_last_refusal(called, Refusal(reason if reason is Reason.EXPIRED else Reason.OVERLOAD, retry_after))
