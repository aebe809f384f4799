"""Admitted work whose code runs in several pieces, or on several threads, as a streamed answer's does."""

from collections.abc import Callable, Iterable, Iterator
from contextvars import Token
from typing import Generic, TypeVar

from spillgate.admission.request import Permit, Request
from spillgate.runtime.context import CURRENT, RequestContext, current, owner
from spillgate.runtime.driver import Driver
from spillgate.runtime.escapes import escaped_refusal, outcome_of, relayed
from spillgate.terms import Outcome, Refusal

T = TypeVar("T")


class Serving:
    """Each piece runs in a `with` block of it, which makes the request current and notes a failure."""

    def __init__(self, driver: Driver, permit: Permit, vouched: Request) -> None:
        self.permit = permit
        self.refusal: Refusal | None = None  # what to answer, if a refusal has escaped the work
        self._driver = driver
        self._vouched = vouched
        self._context: RequestContext | None = None
        self._tokens: list[Token[RequestContext]] = []

    def __enter__(self) -> None:
        if self._context is None:
            self._context = RequestContext(self._driver, self._vouched, self.permit, owner(), current())
        self._tokens.append(CURRENT.set(self._context))

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        token = self._tokens.pop()
        if CURRENT.get(None) is self._context:  # else the garbage collector is closing it, from elsewhere
            CURRENT.reset(token)
        if error is None or isinstance(error, StopIteration | StopAsyncIteration):
            return
        refusal = escaped_refusal(error, self.permit.let_down)
        self.permit.outcome = outcome_of(error) if refusal is None else Outcome.UPSTREAM_OVERLOADED
        self.refusal = refusal and relayed(refusal, self.permit.request.deadline <= self._driver.clock())

    def finish(self) -> None:
        if self._context is not None:
            self._context.end()
        self._driver.release(self.permit)


class Pieces(Generic[T]):
    """Iterates within a serving. Closing it, at any point, closes the source once and then calls `done`."""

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
                return next(self._items)
            except Exception:
                self._exhausted = True
                raise

    def close(self) -> None:
        done, self._done = self._done, None
        if done is None:
            return
        if not self._exhausted:
            self._serving.permit.outcome = Outcome.ABANDONED
        try:
            with self._serving:
                getattr(self._source, "close", lambda: None)()
        finally:
            done()

    def __del__(self) -> None:  # some servers and test clients never close a body
        self.close()
