"""The request that the running code is serving."""

import asyncio
import threading
from contextvars import ContextVar
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from math import inf

from spillgate.admission.lane import Permit
from spillgate.admission.queue.wait_policy import BOUND
from spillgate.admission.request import SUBSCRIPTIONS, Request
from spillgate.admission.tenancy.plans import CPU_SECONDS, plan_of
from spillgate.admission.tenancy.prices import Tab, next_look_at_price
from spillgate.runtime.checks import is_number, require
from spillgate.runtime.cpu import Bill, Meter
from spillgate.runtime.driver import Driver
from spillgate.runtime.log import logger
from spillgate.runtime.tenants import bounded
from spillgate.terms import Criticality, Refusal, Refused

NO_REQUEST = Request()
MOST_TYPOS = 100


class RequestContext:
    """Holds only what a trusted caller or the service's own rules said, as it is passed on to other calls."""

    __slots__ = ("_driver", "_outer", "_owner", "_permit", "_request")

    def __init__(
        self,
        driver: Driver | None = None,
        request: Request = NO_REQUEST,
        permit: Permit | None = None,
        owner: object = None,
        outer: "RequestContext | None" = None,
    ) -> None:
        """`owner` is the task or thread that holds the permit. Its child tasks hold nothing."""
        self._driver = driver
        self._request = request
        self._permit = permit
        self._owner = owner
        self._outer = outer if outer is not None and outer._owner == owner else None
        if permit is not None and driver is not None and driver.meter is not None:
            driver.meter.install()
            driver.meter.settle(_payer())

    @property
    def criticality(self) -> Criticality:
        return self._request.criticality

    @property
    def tenant(self) -> str | None:
        return self._request.tenant

    @property
    def job(self) -> str | None:
        return self._request.job

    @property
    def time_left(self) -> float | None:
        """Seconds until the deadline, and no less than 0; None when there is none."""
        if self._driver is None or self._request.deadline == inf:
            return None
        return max(0.0, self._request.deadline - self._driver.clock())

    @property
    def under_pressure(self) -> bool:
        """Whether work like this is queueing or being refused, so that a cheaper answer would help."""
        driver = self._driver
        if driver is None or self._permit is None:
            return False
        return driver.under_pressure(self._permit)

    def quota_left(self, resource: str) -> float | None:
        """How much of a resource this request may still use; None if its tenant has no such quota."""
        if self._driver is None or self._permit is None:
            return None
        return self._driver.quota_left(self._permit, resource)

    def _rename(self, tenant: str | None, highest: Criticality) -> None:
        if self._request is not NO_REQUEST:
            self._request = replace(
                self._request, tenant=tenant, criticality=min(self._request.criticality, highest)
            )

    def note_call(self, *, pushed_back: bool = False, let_down: bool = False) -> None:
        """How a call made for this request fared. `pushed_back` says that a shared upstream refused it."""
        if self._driver is not None and self._permit is not None:
            self._permit.let_down |= let_down
            if pushed_back:
                self._driver.push_back(self._permit)

    @property
    def stated(self) -> bool:
        """Whether a request or a block gave the criticality, which is otherwise only the default."""
        return self._request is not NO_REQUEST

    @property
    def tab(self) -> Tab | None:
        return None if self._permit is None else self._permit.tab

    @property
    def is_admitted(self) -> bool:
        return self._permit is not None and self._permit.route is not None

    def is_admitted_by(self, driver: Driver) -> bool:
        return self.is_admitted and self._driver is driver

    def end(self) -> None:
        """The caller has its answer. Tasks that live on inherit nothing from it."""
        self._request = NO_REQUEST

    def held_permit(self, driver: Driver, lane: str | None, owner: object) -> Permit | None:
        """The permit that this very task or thread already holds from a shedder, if any.

        A subscription's permit does not count, as it holds no slot for work.
        """
        context: RequestContext | None = self
        while context is not None and context._owner == owner:
            permit = context._permit
            if context._driver is driver and permit and permit.route:
                working = permit.route.lane.name != SUBSCRIPTIONS
                if lane == permit.request.lane or (lane is None and working):
                    return permit
            context = context._outer
        return None

    def parent_permit(self, driver: Driver, lane: str | None) -> Permit | None:
        """The same, of the task or thread that has started this one."""
        return self.held_permit(driver, lane, self._owner)


OUTSIDE = RequestContext()
CURRENT: ContextVar[RequestContext] = ContextVar("spillgate")


def current() -> RequestContext:
    """The request being served. Outside one: critical, with no deadline and no pressure."""
    return CURRENT.get(OUTSIDE)


def owner() -> object:
    """The task that is running, or else the thread."""
    return asyncio.current_task() if asyncio._get_running_loop() else threading.get_ident()


def charge(**amounts: float) -> None:
    """Count what the request being served has used against its tenant's quotas: `charge(tokens=1200)`."""
    for driver, permit, resource, amount in _dealings(amounts):
        driver.charge(permit, resource, amount)


def reserve(**amounts: float) -> None:
    """Set aside what the request being served expects to use, until it charges that or ends.

    It raises `Refused` if its tenant has nothing left.
    """
    for driver, permit, resource, amount in _dealings(amounts):
        if (refusal := driver.reserve(permit, resource, amount)) is not None:
            raise refused_midway(refusal)


async def identify(tenant: object) -> None:
    """Name the tenant of the request being served, once the app has authenticated it. None is anonymous.

    It raises `Refused` if that tenant has used up a quota.
    """
    context, name = current(), None if tenant is None else bounded(str(tenant)) or None
    if (driver := context._driver) is None:
        return
    longest = BOUND if driver.policy.max_wait is None else driver.policy.max_wait
    began = driver.clock()
    while context._permit is not None:
        waited = driver.clock() - began
        if isinstance(answer := driver.identify(context._permit, name, waited < longest), Refusal):
            raise refused_midway(answer)
        if answer:
            break
        await asyncio.sleep(next_look_at_price(waited))
    context._rename(name, plan_of(driver.policy.tenants, name).max_criticality)


def refused_midway(refusal: Refusal) -> Refused:
    refused = Refused(refusal.reason, refusal.retry_after)
    refused.midway = True
    return refused


_typos: set[str] = set()


def _dealings(amounts: dict[str, float]) -> list[tuple[Driver, Permit, str, float]]:
    driver, permit = current()._driver, current()._permit
    for resource, amount in amounts.items():
        require(is_number(amount, 0) and amount < inf, resource, "a number from 0 up", amount)
        if driver is not None and resource not in driver.resources:
            _name_typo(resource, driver.resources)
    return [] if driver is None or permit is None else [(driver, permit, *each) for each in amounts.items()]


def _name_typo(resource: str, known: frozenset[str]) -> None:
    if known and resource not in _typos and len(_typos) < MOST_TYPOS:
        _typos.add(resource)
        for near in get_close_matches(resource.lower(), known, n=1, cutoff=0.75):
            logger.warning("no quota counts %r, so it is not charged; did you mean %r?", resource, near)


def _payer() -> Bill | None:
    context = current()
    driver, permit = context._driver, context._permit
    if driver is None or driver.meter is None or permit is None:
        return None
    return partial(driver.charge, permit, CPU_SECONDS)


METER = Meter(_payer)
