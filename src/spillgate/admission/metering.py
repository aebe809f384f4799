"""What running work may do with its tenant's quotas: charge them, reserve from them, and name the tenant."""

from dataclasses import replace

from spillgate.admission.lane import Permit
from spillgate.admission.scheduler import QUOTA, Scheduler, longest_wait_for_price
from spillgate.admission.tenancy.plans import TOKENS
from spillgate.terms import Refusal


class Metering:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler

    def charge(self, permit: Permit, resource: str, amount: float, now: float, counted: bool = False) -> None:
        """Bill the tenant. `counted` says that the amount comes from our client, not the handler."""
        if (accounting := self._scheduler.accounting) is not None:
            if resource in TOKENS and permit.reservation is not None:
                amount = permit.reservation.not_yet_billed(resource, amount, counted)
            accounting.quotas.bill(permit.request.tenant, resource, amount, permit.reservation, now)

    def count_tokens(self, permit: Permit, used: int, made: int, now: float) -> None:
        for resource, amount in zip(TOKENS, (used + made, used, made), strict=True):
            self.charge(permit, resource, amount, now, counted=True)

    def quota_left(self, permit: Permit, resource: str, now: float) -> float | None:
        if (accounting := self._scheduler.accounting) is None:
            return None
        return accounting.quotas.left(permit.request.tenant, resource, permit.reservation, now)

    def reserve(self, permit: Permit, resource: str, amount: float, now: float) -> Refusal | None:
        """Reserve an estimated cost from the tenant's quota. Refuses only if nothing at all is left."""
        scheduler, tenant = self._scheduler, permit.request.tenant
        if scheduler.accounting is None or permit.reservation is None or permit.route is None:
            return None
        scheduler.accounting.quotas.reserve(tenant, resource, 0.0, permit.reservation, now)
        if self.quota_left(permit, resource, now) == 0 and scheduler.enforcing:
            return scheduler.refuse(permit.request, permit.route.lane, QUOTA, now)
        scheduler.accounting.quotas.reserve(tenant, resource, amount, permit.reservation, now)
        return None

    def identify(self, permit: Permit, tenant: str | None, waited: float, now: float) -> Refusal | bool:
        """Assign running work to a tenant. Returns True if it may go on, or a refusal for quota.

        False means "ask again soon": the tenant has work running whose cost is not yet known, and which may
        use up the quota. `waited` is the seconds that the caller has been asking.
        """
        scheduler, accounting, route = self._scheduler, self._scheduler.accounting, permit.route
        named_already = permit.request.tenant == tenant and not permit.request.skips_quota
        if accounting is None or route is None or permit.lender is not None or named_already:
            return True
        request = replace(permit.request, tenant=tenant, skips_quota=False)
        if accounting.over_quota(request, not waited, now):
            refusal = scheduler.refuse(request, route.lane, QUOTA, now)
            if scheduler.enforcing:
                return refusal
        elif scheduler.enforcing and accounting.awaits_price(request, now):
            home = scheduler.route_of(request.lane, request.route).lane
            patient = waited < longest_wait_for_price(home) and now < request.deadline
            return False if patient else scheduler.refuse(request, home, QUOTA, now)
        accounting.close_reservation(permit, False, now)
        scheduler.close_share(permit, route.lane, now)
        permit.request, permit.reservation = request, None
        accounting.count(request, now)
        scheduler.open_share(permit, route.lane, now)
        accounting.seat(permit, route, now)
        accounting.open_reservation(permit, now)  # also if it is out of its slot just now
        return True
