"""What `Shedder.admit()` returns: a context manager for tasks and for threads, and a decorator."""

import asyncio
import threading
import time
from dataclasses import dataclass, replace
from math import inf
from types import TracebackType

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import DEFAULT_LANE, Request
from spillgate.admission.tenancy.plans import plan_of
from spillgate.runtime.context import RequestContext, current
from spillgate.runtime.decorating import F, decorate
from spillgate.runtime.driver import Driver
from spillgate.runtime.escapes import outcome_of
from spillgate.runtime.serving import Serving
from spillgate.runtime.waiting import wait_for_turn
from spillgate.terms import Criticality, Refusal, Refused
from spillgate.wire.luck import luck_of


@dataclass(frozen=True, slots=True)
class Work:
    """The arguments of `admit()`."""

    route: str | None
    criticality: Criticality | None
    lane: str | None
    tenant: str | None
    job: str | None
    time_left: float | None
    attempt: int


class Guard:
    """May be kept and entered by many tasks and threads at once."""

    __slots__ = ("_driver", "_entries", "_work")

    def __init__(self, driver: Driver, work: Work) -> None:
        self._driver = driver
        self._work = work
        self._entries: dict[object, list[Serving]] = {}

    async def __aenter__(self) -> RequestContext:
        owner = asyncio.current_task()
        request, answer = self._offer(owner)
        if isinstance(answer, Ticket):
            return self._enter(owner, request, await wait_for_turn(self._driver, answer))
        return self._enter(owner, request, answer)

    def __enter__(self) -> RequestContext:
        if _on_a_loop():
            raise RuntimeError(
                "`with shedder.admit()` would freeze the event loop while it waits; use `async with`, "
                "or run this code in a thread"
            )
        owner = threading.get_ident()
        request, answer = self._offer(owner)
        return self._enter(
            owner, request, self._driver.block(answer) if isinstance(answer, Ticket) else answer
        )

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._exit(asyncio.current_task() if _on_a_loop() else None, error)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self._exit(threading.get_ident(), error)

    def _offer(self, owner: object) -> tuple[Request, Permit | Ticket | Refusal | None]:
        """The answer is None when no permit is needed."""
        work, outer, now = self._work, current(), self._driver.clock()
        time_left = min(inf if left is None else left for left in (work.time_left, outer.time_left))
        tenant = work.tenant or outer.tenant
        plan = plan_of(self._driver.policy.tenants, tenant)
        usual = outer.criticality if outer.stated else plan.criticality
        request = Request(
            work.route or "",
            min(usual if work.criticality is None else work.criticality, plan.max_criticality),
            work.lane or DEFAULT_LANE,
            now + time_left,
            work.attempt,
            tenant=tenant,
            job=work.job or outer.job,
        )
        if request.job is not None:
            request.luck = luck_of(request.job, time.time())
        request.inner = outer.is_admitted
        request.paid = outer.is_admitted_by(self._driver) and tenant == outer.tenant
        if self._driver.off or outer.held_permit(self._driver, work.lane, owner):
            return request, None
        return request, self._driver.offer(request, now)

    def _enter(self, owner: object, request: Request, answer: Permit | Refusal | None) -> RequestContext:
        if isinstance(answer, Refusal):
            refused = Refused(answer.reason, answer.retry_after)
            refused.midway = True
            raise refused
        outer, serving = current(), Serving(self._driver, answer, request)
        borrowed = None if answer else outer.held_permit(self._driver, self._work.lane, owner)
        context = serving.begin(owner, outer, borrowed)
        self._entries.setdefault(owner, []).append(serving)
        return context

    def _exit(self, owner: object, error: BaseException | None) -> None:
        if owner not in self._entries:  # a generator that is resumed or closed by another task or thread
            owner = next(iter(self._entries))
        serving = self._entries[owner].pop()
        if not self._entries[owner]:
            del self._entries[owner]
        if error is not None:  # it goes on to the caller as it is, so there is no refusal to relay
            serving.count_as(outcome_of(error))
        serving.finish()

    def __call__(self, function: F) -> F:
        """Guard each call of a function. Its name is the route, unless one was given."""
        name = getattr(function, "__qualname__", type(function).__qualname__)
        work = self._work if self._work.route else replace(self._work, route=name)
        return decorate(function, "admit()", lambda: Guard(self._driver, work))


def _on_a_loop() -> bool:
    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return False
    return True
