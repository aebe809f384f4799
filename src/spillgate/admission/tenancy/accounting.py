"""Charges permits to their tenants' quotas. It exists once there are plans, or a request names a tenant."""

from collections.abc import Mapping

from spillgate.admission.lane import Permit, Route
from spillgate.admission.request import IDLE_LANES, READS, SUBSCRIPTIONS, Request
from spillgate.admission.tenancy.plans import REQUESTS, Plan
from spillgate.admission.tenancy.prices import Reservation
from spillgate.admission.tenancy.quotas import Quotas


def _is_metered(request: Request) -> bool:
    """Whether quotas apply. Polls and inner work are exempt, so a tenant can finish what it has begun."""
    return request.lane != READS and not request.skips_quota


class Accounting:
    def __init__(self, plans: Mapping[str, Plan]) -> None:
        self.quotas = Quotas(plans)

    def over_quota(self, request: Request, asking: bool, now: float) -> bool:
        return _is_metered(request) and self.quotas.wait(request.tenant, asking, now) > 0

    def awaits_price(self, request: Request, now: float) -> bool:
        return _is_metered(request) and self.quotas.awaits_price(request.tenant, request.route, now)

    def count(self, request: Request, now: float) -> None:
        if _is_metered(request):
            self.quotas.bill(request.tenant, REQUESTS, 1, None, now)

    def seat(self, permit: Permit, route: Route, now: float) -> None:
        if route.lane.name in IDLE_LANES:
            if route.lane.name == SUBSCRIPTIONS and permit.reservation is not None:
                self.quotas.note_subscribed(permit.request.tenant, permit.reservation, now)
            return
        unnamed = permit.request.skips_quota and not permit.request.from_admit
        if not (permit.excused or unnamed) and (
            bucket_set := self.quotas.bucket_set_of(permit.request.tenant, now)
        ):
            permit.bucket_set = bucket_set
            self.quotas.start(bucket_set, now)
            self.open_reservation(permit, now)

    def open_reservation(self, permit: Permit, now: float) -> None:
        """Reserve the work's likely cost. The reservation stays open while the work is out of its slot."""
        request = permit.request
        needs_one = (permit.reservation is None or permit.reservation.closed) and _is_metered(request)
        if needs_one and (bucket_set := self.quotas.bucket_set_of(request.tenant, now)) is not None:
            permit.reservation = Reservation(request.route)
            self.quotas.open_reservation(bucket_set, permit.reservation, now)

    def close_reservation(self, permit: Permit, served: bool, now: float) -> None:
        if permit.reservation is not None and not permit.reservation.closed and _is_metered(permit.request):
            idle = permit.route is None or permit.route.lane.name in IDLE_LANES
            held = permit.worked + (0.0 if idle else now - permit.started)
            self.quotas.close_reservation(permit.request.tenant, permit.reservation, served, held, now)

    def unseat(self, permit: Permit, waited: float, now: float) -> None:
        if (bucket_set := permit.bucket_set) is not None:
            permit.bucket_set = None
            self.quotas.stop(bucket_set, waited, now)
