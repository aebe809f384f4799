"""Remembers which calls of a task were refused, since a framework may catch the errors that said so.

When the task then fails, its caller can still be told that the cause was overload.
"""

from collections.abc import Hashable
from contextlib import suppress
from contextvars import ContextVar
from typing import Protocol

from spillgate.runtime.escapes import escaped_refusal, relayed
from spillgate.terms import Outcome, Reason, Refusal

MOST_REMEMBERED = 64


class Work(Protocol):
    @property
    def time_left(self) -> float | None: ...

    def count_as(self, outcome: Outcome) -> None: ...


class Setbacks:
    """A `with` block around a task. It also hears of calls in the tasks and threads that inherit from it."""

    def __init__(self) -> None:
        self.refusals: dict[Hashable, Refusal] = {}  # by what was called, with the latest last

    def __enter__(self) -> "Setbacks":
        self._token = SETBACKS.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        with suppress(ValueError):  # the garbage collector is closing it
            SETBACKS.reset(self._token)

    def cause_of_failure(self, error: BaseException | None, work: Work) -> Refusal | None:
        """What to tell the caller of a task that has failed. None if load had no part in that.

        `error` is the one being handled, if any. The work is counted as overloaded, if it was.
        """
        late = work.time_left == 0
        met = escaped_refusal(error, let_down=True) or next(reversed([*self.refusals.values()]), None)
        if met is None:
            return Refusal(Reason.EXPIRED) if late else None
        work.count_as(Outcome.UPSTREAM_OVERLOADED)
        return relayed(met, late)


SETBACKS: ContextVar[Setbacks | None] = ContextVar("spillgate.setbacks", default=None)


def note_setback(called: Hashable, refusal: Refusal | None) -> None:
    """None says that a later call was accepted, so that an earlier refusal no longer explains a failure."""
    if (setbacks := SETBACKS.get()) is not None:
        setbacks.refusals.pop(called, None)
        if refusal is not None and len(setbacks.refusals) < MOST_REMEMBERED:
            setbacks.refusals[called] = refusal


def note_refused_call(called: Hashable, reason: Reason, retry_after: float | None) -> None:
    """A quota that is used up further down is no fault of our own caller's, so that counts as overload."""
    note_setback(called, Refusal(reason if reason is Reason.EXPIRED else Reason.OVERLOAD, retry_after))
