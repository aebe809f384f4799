"""`spillgate.context()`: what code at the edge says about the calls and work inside a block."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from math import inf

from spillgate.runtime.context import CURRENT, RequestContext, current
from spillgate.runtime.options import is_number, require, tier
from spillgate.terms import Criticality
from spillgate.wire.claims import LONGEST_VALUE, is_job


class _Block(RequestContext):
    """What it leaves unsaid is read from the context around it each time, since that may end first."""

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

    @property
    def job(self) -> str | None:
        return self._job or self._parent.job

    @property
    def time_left(self) -> float | None:
        outer = self._parent.time_left
        if self._deadline == inf:
            return outer
        return max(0.0, min(self._deadline - self._clock(), inf if outer is None else outer))


@contextmanager
def context(
    *,
    criticality: Criticality | str | None = None,
    tenant: str | None = None,
    job: str | None = None,
    time_left: float | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> Iterator[RequestContext]:
    """Set what calls and `admit()` inherit inside a `with` block. A deadline can only be shortened."""
    require(isinstance(tenant, str | None), "tenant", "a string", tenant)
    allowed = f"up to {LONGEST_VALUE} visible ASCII characters, with no space"
    require(job is None or (isinstance(job, str) and is_job(job)), "job", allowed, job)
    require(time_left is None or is_number(time_left), "time_left", "a number of seconds", time_left)
    deadline = inf if time_left is None else clock() + time_left
    block = _Block(
        current(), None if criticality is None else tier(criticality), tenant, job, deadline, clock
    )
    token = CURRENT.set(block)
    try:
        yield block
    finally:
        with suppress(ValueError):  # a generator that is closed in another context
            CURRENT.reset(token)
