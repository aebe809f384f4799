"""Makes a request out of the operator's rules, its tenant's plan and as much of its headers as counts."""

import time
from collections.abc import Callable
from math import inf
from typing import Generic, TypeVar

from spillgate.admission.request import Request
from spillgate.admission.tenancy.plans import plan_of
from spillgate.config.checks import is_plain_function, require
from spillgate.runtime.driver import Driver
from spillgate.system.log import Hook
from spillgate.wire.claims import Claims
from spillgate.wire.jobs import luck_of
from spillgate.wire.stamps import ProxyClock

S = TypeVar("S")  # an adapter's view of a request


class Intake(Generic[S]):
    def __init__(
        self,
        driver: Driver,
        trust: bool | Callable[[S], bool],
        identify: Callable[[S], str | None] | None,
        *,
        named_later: bool = False,
    ) -> None:
        """With `named_later`, the app names the tenant by `identify()`, and quotas are checked only then."""
        allowed = "True, False or a plain function of the request"
        require(isinstance(trust, bool) or is_plain_function(trust), "trust", allowed, trust)
        self._driver = driver
        self._trust = Hook("trust", trust, False) if callable(trust) else lambda source: trust
        self._identify = identify
        self._named_later = named_later
        self._proxy_clock = ProxyClock(driver.idle_for)

    def confides_in(self, source: S, claims: Claims | None) -> bool:
        """Whether the caller may be told where a refusal began."""
        return not (claims and claims.is_outsider) and bool(self._trust(source))

    def requests(
        self, source: S, ruled: Request, tier_is_ruled: bool, claims: Claims | None, now: float
    ) -> tuple[Request, Request]:
        """Returns the request to admit, and the `vouched` one, which its handler sees and passes on.

        `ruled` is the request as the operator's rules alone make it. An untrusted caller may only lower its
        tier or shorten its wait. Only the tier is passed on: with a deadline, it could abort a handler
        between two of that handler's calls.
        """
        plans = self._driver.policy.tenants
        if claims is None and self._identify is None and not plans:
            return ruled, ruled
        tenant = None if self._identify is None else self._identify(source)
        plan, route, lane = plan_of(plans, tenant), ruled.route, ruled.lane
        own = min(ruled.criticality if tier_is_ruled else plan.criticality, plan.max_criticality)
        vouched = Request(route, own, lane, tenant=tenant, skips_quota=self._named_later)
        if claims is None:
            return vouched, vouched
        self._driver.malformed_headers += claims.malformed
        tier = own if claims.criticality is None else min(claims.criticality, plan.max_criticality)
        request = Request(route, tier, lane, now + claims.time_left, claims.attempt, tenant=tenant)
        request.skips_quota = self._named_later
        if not self._trust(source):
            request.trusted = False
            request.criticality = vouched.criticality = min(tier, own)
            return request, vouched
        if claims.received is not None:
            request.age = self._proxy_clock.age(claims.received, time.time())
            request.deadline -= request.age
        if claims.job is not None:
            request.job, request.luck = claims.job, luck_of(claims.job, time.time())
        for_work = claims.result_time_left if claims.task_time_left == inf else claims.task_time_left
        if for_work != claims.time_left:
            request.work_deadline = now + for_work - request.age
        return request, request
