"""What `Shedder.admit()` returns: a context manager for tasks and for threads, and a decorator."""

import asyncio
import sys
import threading
import time
from dataclasses import dataclass, replace
from math import inf
from types import FrameType

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import DEFAULT_LANE, Request
from spillgate.admission.tenancy.plans import plan_of
from spillgate.runtime.blocks import F, decorate
from spillgate.runtime.context import RequestContext, current, refused_midway
from spillgate.runtime.driver import Driver
from spillgate.runtime.refused_calls import outcome_of
from spillgate.runtime.serving import Serving
from spillgate.runtime.stacks import running_loop
from spillgate.runtime.waiting import wait_for_turn
from spillgate.system import spans
from spillgate.terms import Criticality, Refusal
from spillgate.wire.jobs import luck_of


@dataclass(frozen=True, slots=True)
class AdmitOptions:
    """The arguments of `admit()`."""

    route: str | None
    criticality: Criticality | None
    lane: str | None
    tenant: str | None
    job: str | None
    time_left: float | None
    attempt: int
    wait: bool


class Guard:
    """Admits work on entry and releases it on exit. Many tasks and threads may be inside one at once."""

    __slots__ = ("_driver", "_entries", "_options")

    def __init__(self, driver: Driver, work: AdmitOptions) -> None:
        self._driver = driver
        self._options = work
        # Open entries, keyed by the frame of their `with` statement. The task or thread would not do as a
        # key, since a generator may be resumed by another one.
        self._entries: dict[FrameType, list[tuple[object, Serving]]] = {}

    async def __aenter__(self) -> RequestContext:
        owner, frame, request = asyncio.current_task(), sys._getframe(1), self._request()
        answer = offered = self._offer(owner, request)
        if isinstance(answer, Ticket):
            answer = await wait_for_turn(self._driver, answer)
        return self._enter(frame, owner, request, offered, answer)

    def __enter__(self) -> RequestContext:
        if running_loop():
            raise RuntimeError(
                "`with shedder.admit()` would freeze the event loop while it waits; use `async with`, "
                "or run this code in a thread"
            )
        owner, frame, request = threading.get_ident(), sys._getframe(1), self._request()
        answer = offered = self._offer(owner, request)
        if isinstance(answer, Ticket):
            answer = self._driver.wait_on_thread(answer)
        return self._enter(frame, owner, request, offered, answer)

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._exit(sys._getframe(1), asyncio.current_task() if running_loop() else None, error)

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        self._exit(sys._getframe(1), threading.get_ident(), error)

    def _request(self) -> Request:
        work, outer, now = self._options, current(), self._driver.clock()
        time_left = min(inf if left is None else left for left in (work.time_left, outer.time_left))
        parent = outer.permit_from(self._driver)
        # A background task's context has ended with the response, but its request still pays for it.
        tenant = work.tenant or outer.tenant or (parent.request.tenant if parent else None)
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
            from_admit=True,
            never_shed=work.wait,
        )
        if request.job is not None:
            request.luck = luck_of(request.job, time.time())
        request.inner = outer.is_admitted
        request.skips_quota = parent is not None and tenant == parent.request.tenant
        return request

    def _offer(self, owner: object, request: Request) -> Permit | Ticket | Refusal | None:
        """The gate's answer. None if the shedder is off, or `owner` already holds a permit to run under."""
        if self._driver.off or current().held_permit(self._driver, self._options.lane, owner):
            return None
        parent = current().parent_permit(self._driver, self._options.lane)
        # A framework may move a request's handler to another task or thread, so such work may use the
        # request's slot. Tasks started inside an `admit()` block are parallel work, and need their own.
        if parent is not None and not (parent.request.from_admit and isinstance(owner, asyncio.Task)):
            return self._driver.offer_inner(request, parent)
        return self._driver.offer(request, self._driver.clock())

    def _enter(
        self,
        frame: FrameType,
        owner: object,
        request: Request,
        offered: object,
        answer: Permit | Refusal | None,
    ) -> RequestContext:
        if offered is not None:
            spans.note_decision(request, offered, answer, self._driver.clock)
        if isinstance(answer, Refusal):
            raise refused_midway(answer)
        outer, serving = current(), Serving(self._driver, answer, request)
        if answer is not None and request.skips_quota and (parent := outer.permit_from(self._driver)):
            answer.reservation = parent.reservation
        shared = None if answer else outer.held_permit(self._driver, self._options.lane, owner)
        serving.begin(owner, outer, shared)
        self._entries.setdefault(frame, []).append((owner, serving))
        return serving

    def _exit(self, frame: FrameType, owner: object, error: BaseException | None) -> None:
        if frame not in self._entries:  # an ExitStack enters and leaves in frames of its own
            open_ones = [(known, entries[-1:]) for known, entries in list(self._entries.items())]
            own = [known for known, last in open_ones if last and last[0][0] == owner]
            frame = own[-1] if own else open_ones[0][0]
        _, serving = self._entries[frame].pop()
        if not self._entries[frame]:
            del self._entries[frame]
        if error is not None:  # the error propagates unchanged, so only its outcome is recorded
            serving.count_as(outcome_of(error))
        serving.finish()

    def __call__(self, function: F) -> F:
        """Guard each call of a function. Its name is the route, unless one was given."""
        name = getattr(function, "__qualname__", type(function).__qualname__)
        work = self._options if self._options.route else replace(self._options, route=name)
        return decorate(function, "admit()", lambda: Guard(self._driver, work))
