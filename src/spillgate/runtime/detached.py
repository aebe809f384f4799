"""Work that outlives its request: `detach()` keeps the slot for it, and `carry()` packs up its context."""

import threading
import time
from contextlib import AbstractContextManager, ExitStack
from math import inf
from typing import Any

from spillgate.admission.request import Request
from spillgate.config.checks import is_number, require
from spillgate.runtime.blocks import F, context, decorate
from spillgate.runtime.context import RequestContext, current
from spillgate.runtime.serving import Serving
from spillgate.terms import Outcome


class Detached:
    """What `detach()` returns. Run the work in one `with` block, in any task or thread, or decorate it."""

    def __init__(self, scope: AbstractContextManager[object]) -> None:
        self._scope = scope
        self._unused = threading.Lock()  # whoever takes it has entered the block, or released the slot

    def release(self) -> None:
        """Give the slot back, since the work will never run. Once it has begun, this does nothing."""
        if self._unused.acquire(blocking=False):
            if isinstance(self._scope, Serving) and self._scope.permit and not self._scope.permit.sharers:
                self._scope.count_as(Outcome.DECLINED)  # no work ran, so record no latency
            self._finish()

    def _finish(self) -> None:
        if isinstance(self._scope, Serving):
            self._scope.finish()

    def __enter__(self) -> RequestContext:
        if not self._unused.acquire(blocking=False):
            raise RuntimeError("this work has run already, or was released; call detach() for each piece")
        self._exits = ExitStack()
        self._exits.callback(self._finish)
        self._exits.enter_context(self._scope)
        return current()

    def __exit__(self, kind: Any, error: Any, trace: Any) -> None:
        self._exits.__exit__(kind, error, trace)

    async def __aenter__(self) -> RequestContext:
        return self.__enter__()

    async def __aexit__(self, kind: Any, error: Any, trace: Any) -> None:
        self.__exit__(kind, error, trace)

    def __call__(self, function: F) -> F:
        return decorate(function, "detach()", lambda: self)

    def __del__(self) -> None:  # as when its task is cancelled before it starts
        self.release()


def detach(*, time_left: float | None = None) -> Detached:
    """Keep the current request's slot, tier, tenant, job and deadline for work that goes on after it.

    The slot is given back once the request and all work that was detached from it have ended.

    Args:
        time_left: Seconds for the work, in place of the request's deadline. `math.inf` gives it none.
    """
    outer = current()
    if (admission := outer.admission) is None:
        return Detached(context(**carry(time_left=time_left)))
    driver, permit = admission
    deadline = driver.clock() + _time_for_work(time_left)
    request = Request(criticality=outer.criticality, deadline=deadline, tenant=outer.tenant, job=outer.job)
    return Detached(Serving(driver, permit if driver.share(permit) else None, request))


def carry(*, time_left: float | None = None) -> dict[str, Any]:
    """The current tier, tenant, job and deadline as plain values, for `context(**carried)` elsewhere.

    Args:
        time_left: As for `detach()`.
    """
    outer, seconds = current(), _time_for_work(time_left)
    return {
        "criticality": outer.criticality.label if outer.stated else None,
        "tenant": outer.tenant,
        "job": outer.job,
        "deadline": None if seconds == inf else time.time() + seconds,
    }


def _time_for_work(given: float | None) -> float:
    require(given is None or is_number(given), "time_left", "a number of seconds", given)
    return current().time_for_work if given is None else given
