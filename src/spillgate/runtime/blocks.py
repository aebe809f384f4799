"""`spillgate.context()`, which sets what the calls inside a block inherit; and such blocks as decorators."""

import inspect
import time
from collections.abc import Callable
from contextlib import suppress
from contextvars import Token
from functools import wraps
from math import inf
from typing import Any, TypeVar, cast

from spillgate.config.checks import is_number, require
from spillgate.config.tenants import bounded
from spillgate.runtime.context import CURRENT, RequestContext, current
from spillgate.terms import Criticality
from spillgate.wire.claims import LONGEST_VALUE, is_job

F = TypeVar("F", bound=Callable[..., Any])


def decorate(function: F, name: str, manager: Callable[[], Any]) -> F:
    """Wrap `function` so that each call runs inside a new context manager from `manager()`.

    The context manager must support both `with` and `async with`. `name` is for the error message.
    """
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name} cannot decorate a generator; use it as a `with` block inside the generator")

    @wraps(function)
    async def within_async(*args: Any, **kwargs: Any) -> Any:
        async with manager():
            return await function(*args, **kwargs)

    @wraps(function)
    def within(*args: Any, **kwargs: Any) -> Any:
        with manager():
            return function(*args, **kwargs)

    return cast(F, within_async if inspect.iscoroutinefunction(function) else within)


class _Block(RequestContext):
    """The context inside a `context()` block.

    Values that the block does not set are read from the parent each time, not copied, since the parent's
    request may end before the block does.
    """

    __slots__ = ("_clock", "_criticality", "_deadline", "_job", "_parent", "_tenant")

    def __init__(
        self,
        parent: RequestContext,
        criticality: Criticality | None,
        tenant: str | None,
        job: str | None,
        deadline: float,
        clock: Callable[[], float],
    ) -> None:
        super().__init__(parent._driver, permit=parent._permit, owner=parent._owner, outer=parent)
        self._parent = parent
        self._criticality = criticality
        self._tenant = tenant
        self._job = job
        self._deadline = deadline
        self._clock = clock

    @property
    def criticality(self) -> Criticality:
        return self._parent.criticality if self._criticality is None else self._criticality

    @property
    def stated(self) -> bool:
        return self._criticality is not None or self._parent.stated

    @property
    def tenant(self) -> str | None:
        return self._tenant or self._parent.tenant

    def rename(self, tenant: str | None, highest: Criticality) -> None:
        self._parent.rename(tenant, highest)

    @property
    def job(self) -> str | None:
        return self._job or self._parent.job

    @property
    def time_for_work(self) -> float:
        return min(self._deadline - self._clock(), self._parent.time_for_work)

    @property
    def time_left(self) -> float | None:
        outer = self._parent.time_left
        if self._deadline == inf:
            return outer
        return max(0.0, min(self._deadline - self._clock(), inf if outer is None else outer))


class _Setting:
    """What `context()` returns: a `with` block, or a decorator that opens one for each call."""

    def __init__(self, new_block: Callable[[], _Block]) -> None:
        self._new_block = new_block
        self._tokens: list[Token[RequestContext]] = []

    def __enter__(self) -> RequestContext:
        block = self._new_block()
        self._tokens.append(CURRENT.set(block))
        return block

    def __exit__(self, *error: object) -> None:
        for token in reversed(self._tokens):
            with suppress(ValueError):  # the token is another task's, which entered this same object
                CURRENT.reset(token)
                self._tokens.remove(token)
                return

    def __call__(self, function: F) -> F:
        return decorate(function, "context()", lambda: _Setting(self._new_block))

    async def __aenter__(self) -> RequestContext:
        return self.__enter__()

    async def __aexit__(self, *error: object) -> None:
        self.__exit__()


def context(
    *,
    criticality: Criticality | str | None = None,
    tenant: str | None = None,
    job: str | None = None,
    time_left: float | None = None,
    deadline: float | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> _Setting:
    """Set what calls and `admit()` inherit, in a `with` block or a decorated function.

    `deadline` is in Unix time, as `carry()` gives it. An outer deadline can only be shortened.
    """
    require(isinstance(tenant, str | None), "tenant", "a string", tenant)
    allowed = f"up to {LONGEST_VALUE} visible ASCII characters, with no space"
    require(job is None or (isinstance(job, str) and is_job(job)), "job", allowed, job)
    require(time_left is None or is_number(time_left), "time_left", "a number of seconds", time_left)
    require(deadline is None or is_number(deadline), "deadline", "a Unix time in seconds", deadline)
    terms = None if criticality is None else Criticality.parse(criticality), tenant and bounded(tenant), job

    def new_block() -> _Block:
        seconds = inf if time_left is None else time_left
        if deadline is not None:
            seconds = min(seconds, deadline - time.time())
        return _Block(current(), *terms, clock() + seconds, clock)

    return _Setting(new_block)
