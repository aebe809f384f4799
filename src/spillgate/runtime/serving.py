"""The life of admitted work, which every adapter shares: begin, note an error that escapes, finish.

Work that runs in one piece calls `begin`, and then `finish` in a `finally`. A streamed answer runs in several
pieces, perhaps on several threads. Each piece is then a `with` block, and `finish` follows the last.
"""

from collections.abc import Callable, Iterable, Iterator
from contextvars import Token
from dataclasses import replace
from math import inf
from typing import Generic, TypeVar

from spillgate.admission.lane import Permit
from spillgate.admission.passes import Passes
from spillgate.admission.request import Request
from spillgate.runtime.context import CURRENT, NO_REQUEST, ON_THREADS, RequestContext, current, owner
from spillgate.runtime.driver import Driver
from spillgate.runtime.refused_calls import RefusedCalls, escaped_refusal, outcome_of, relayed
from spillgate.terms import Outcome, Reason, Refusal
from spillgate.wire.streams import has_content

T = TypeVar("T")

_NOT_BEGUN = object()


class Serving(RequestContext):
    """One piece of admitted work. `current()` returns it while the work runs.

    `permit` is None for work that needs none of its own. `vouched` is the request as the work sees it and
    passes it on: it has only what a trusted caller or the service's own rules said.
    """

    __slots__ = ("_thread", "_token", "awaits_piece", "escaped", "permit", "refusal", "request")

    _driver: Driver

    def __init__(self, driver: Driver, permit: Permit | None, vouched: Request) -> None:
        self._driver = driver
        self._request = vouched
        self._permit = self.permit = permit  # `permit` is None again once it is released
        self.request = vouched if permit is None else permit.request  # as it was admitted
        self._owner = _NOT_BEGUN
        self._outer = self._token_payer = None
        self.awaits_piece = True  # an adapter clears this for an answer that is no stream
        self.escaped: Refusal | None = None  # the refusal that ended the work, if one did
        self.refusal: Refusal | None = None  # and what to tell the caller of it
        self._token: Token[RequestContext] | None = None  # set while the request is current
        self._thread: int | None = None  # the thread under which `ON_THREADS` lists this work

    def begin(self, owner: object, outer: RequestContext | None, borrowed: Permit | None = None) -> None:
        """Make the request current in the task or thread `owner`.

        Work with no permit may run under one `borrowed` from outer work.
        """
        self._owner = owner
        if outer is not None:
            self._outer = outer if outer._owner == owner else None
            self._permit = self._permit or borrowed
            self._inherit_token_payer(outer)
        if self._driver.meter is not None:
            self._start_metering()
        self._token = CURRENT.set(self)
        if type(owner) is int and ON_THREADS.setdefault(owner, self) is self:
            self._thread = owner

    def note_answer(self) -> None:
        """Record when the answer began, for a request that has a deadline."""
        if self.permit is not None:
            self.permit.answered = self.permit.answered or self._driver.clock()

    def note_piece(self, piece: object) -> None:
        """Call for each piece of an answer. Only the first with content counts."""
        if (
            self.awaits_piece
            and self.permit is not None
            and (not isinstance(piece, bytes) or has_content(piece))
        ):
            self.awaits_piece = False
            self._driver.first_piece(self.permit)

    def lift_deadline(self) -> None:
        """The answer is a WebSocket or a subscription, and has begun. The deadline was only for that."""
        if self._request.deadline != inf:
            self._request = replace(self._request, deadline=inf, work_deadline=None)

    @property
    def owner(self) -> object:
        return self._owner

    def count_as(self, outcome: Outcome) -> None:
        if self.permit is not None:
            self.permit.outcome = outcome

    def note_error_status(self, status: int) -> bool:
        """Count an HTTP status from 400 up. True if the caller should not retry, as our client has."""
        self.count_as(Outcome.FAILED if status >= 500 else Outcome.DECLINED)
        self.awaits_piece = False
        return self.permit is not None and self.permit.met_refusal and (status >= 500 or status == 429)

    def note_error(self, error: BaseException) -> None:
        """Count an error that has escaped the work. It may carry a refusal of a call that the work made."""
        self.escaped = escaped_refusal(error, self.permit is not None and self.permit.met_refusal)
        self.count_as(outcome_of(error) if self.escaped is None else Outcome.UPSTREAM_OVERLOADED)
        late = self.permit is not None and self.permit.request.deadline <= self._driver.clock()
        self.refusal = self.escaped and relayed(self.escaped, late, self.origin)

    def cause_of_failure(self, error: BaseException | None, calls: RefusedCalls) -> Refusal | None:
        """What to tell the caller of a task that has failed. None if load had no part in that.

        `error` is the one being handled, if any. The work is counted as overloaded, if it was.
        """
        late = self.time_left == 0
        met = escaped_refusal(error, met_refusal=True) or next(reversed([*calls.refusals.values()]), None)
        if met is None:
            return Refusal(Reason.EXPIRED) if late else None
        self.count_as(Outcome.UPSTREAM_OVERLOADED)
        return relayed(met, late, self.origin)

    def finish(self) -> None:
        """End the request, and release its permit. A second call does nothing."""
        self._request = NO_REQUEST
        self._leave()
        self.leave_slot()

    def leave_slot(self) -> None:
        """Give up the slot, which any detached work keeps. The request may go on without one."""
        if (permit := self.permit) is not None:
            self.permit = None
            (self._driver.unshare if permit.sharers else self._driver.release)(permit)

    def _leave(self) -> None:
        if self._thread is not None:
            ON_THREADS.pop(self._thread, None)
            self._thread = None
        if (token := self._token) is not None:
            self._token = None
            try:  # noqa: SIM105 (every request comes here, and `suppress` is slower)
                CURRENT.reset(token)
            except ValueError:  # a generator that another task, or the garbage collector, is closing
                pass

    def __enter__(self) -> None:
        if self._owner is _NOT_BEGUN:
            self.begin(owner(), current())
        elif self._token is None:
            self._token = CURRENT.set(self)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._leave()
        if error is not None and not isinstance(error, StopIteration | StopAsyncIteration):
            self.note_error(error)


class Pieces(Generic[T]):
    """Iterates over a streamed answer, with its request current during each step.

    Closing the iterator, at any point, closes the source once and then calls `done`.
    """

    def __init__(self, source: Iterable[T], serving: Serving, done: Callable[[], None]) -> None:
        self._source = source
        self._serving = serving
        self._done: Callable[[], None] | None = done
        self._items: Iterator[T] | None = None
        self._exhausted = False

    def __iter__(self) -> Iterator[T]:
        return self

    def __next__(self) -> T:
        with self._serving:
            self._items = iter(self._source) if self._items is None else self._items
            try:
                piece = next(self._items)
            except Exception:
                self._exhausted = True
                raise
        self._serving.note_piece(piece)
        return piece

    def close(self) -> None:
        done, self._done = self._done, None
        if done is None:
            return
        if not self._exhausted:
            self._serving.count_as(Outcome.ABANDONED)
        try:
            with self._serving:
                getattr(self._source, "close", lambda: None)()
        finally:
            done()

    def __del__(self) -> None:  # some servers and test clients never close a body
        self.close()


class ServingOnPass(Serving):
    """Work of a calm route that runs on a *pass*: without an offer to the gate, and without a permit.

    It gets a permit (is `seated`) only if something asks for one. The constructor makes the work current in
    the task `owner`, so ask `passes.admits` first.
    """

    # Every request of a busy route comes here, so what seldom changes is a class attribute.
    _outer = _token_payer = _thread = escaped = refusal = None
    seated: Permit | None = None
    answered: float | None = None
    awaits_piece = _has_slot = True

    def __init__(
        self, driver: Driver, passes: Passes, request: Request, vouched: Request, now: float, owner: object
    ) -> None:
        self._driver = driver
        self._request = vouched
        self._owner = owner
        self._passes = passes
        self.request = request
        self.started = now
        passes.take(self)
        self._token = CURRENT.set(self)

    @property
    def permit(self) -> Permit:  # type: ignore[override]
        if self.seated is None:
            with self._driver.lock:
                self._passes.seat([self])
        return self.seated or Permit(self.request, None, self.started)  # it has ended

    _permit = permit

    def note_answer(self) -> None:
        self.answered = self._driver.clock()
        if self.seated is not None:
            self.seated.answered = self.answered

    def leave_slot(self) -> None:
        self._has_slot = False
        self._driver.unshare(self.permit)

    def finish(self) -> None:
        self._request = NO_REQUEST
        self._leave()
        on_pass = self._passes.finish(self, self._driver.clock() if self._passes.recorded else 0.0)
        if not on_pass and self._has_slot:
            self._driver.unshare(self.permit)
