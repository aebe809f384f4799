"""Charges permits to their tenants. It is created once there are plans, or a request names a tenant."""

from collections.abc import Iterable, Mapping
from math import inf

from spillgate.admission.lane import Lane, Permit, Route, Ticket
from spillgate.admission.limit.in_force import Basis
from spillgate.admission.request import IDLE_LANES, READS, SUBSCRIPTIONS, Request
from spillgate.admission.tenancy.fair import FairQueue
from spillgate.admission.tenancy.ledger import Accounts, Ledger
from spillgate.admission.tenancy.lru import LruTable
from spillgate.admission.tenancy.plans import Plan, plan_of
from spillgate.admission.tenancy.prices import Reservation
from spillgate.admission.tenancy.quotas import Quotas
from spillgate.terms import SERVED

SPARED = 0.3  # of a limit with no queue: what is kept for tenants below their share, while they need it
LONGEST_GAP = 0.5  # seconds of waiting that one look may refund for a request that has only just begun


def _is_metered(request: Request) -> bool:
    """Whether quotas apply. Polls and inner work are exempt, so a tenant can finish what it has begun."""
    return request.lane != READS and not request.skips_quota


class Accounting:
    def __init__(self, plans: Mapping[str, Plan]) -> None:
        self.quotas = Quotas(plans)
        self._accounts: Accounts = LruTable()
        self._looked = -inf

    def queue_of(self, lane: Lane, now: float) -> FairQueue[Ticket]:
        """The lane's queue, which is made a fair one first if need be."""
        if isinstance(lane.queue, FairQueue):
            return lane.queue
        queue: FairQueue[Ticket] = FairQueue(Ledger(self._accounts), self._weight_of, now)
        for ticket in lane.queue.tickets():
            queue.add(ticket)
        lane.queue = queue
        return queue

    def _weight_of(self, tenant: str | None) -> float:
        return plan_of(self.quotas.plans, tenant).weight

    def over_quota(self, request: Request, asking: bool, now: float) -> bool:
        return _is_metered(request) and self.quotas.wait(request.tenant, asking, now) > 0

    def awaits_price(self, request: Request, now: float) -> bool:
        return _is_metered(request) and self.quotas.awaits_price(request.tenant, request.route, now)

    def count(self, request: Request, now: float) -> None:
        if _is_metered(request):
            self.quotas.count(request.tenant, now)

    def seat(self, permit: Permit, route: Route, now: float) -> None:
        if route.lane.name in IDLE_LANES:
            if route.lane.name == SUBSCRIPTIONS and permit.reservation is not None:
                self.quotas.note_subscribed(permit.request.tenant, permit.reservation, now)
            return
        queue = self.queue_of(route.lane, now)
        if route.watch is not None and route.lane.limit.basis is Basis.PROVEN:
            permit.place = queue.ledger.pool.enter(now)
        account = permit.account = queue.account_of(permit.request, now)
        queue.ledger.start(account)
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

    def unseat(self, permit: Permit, route: Route, ended: bool, now: float) -> None:
        account, bucket_set, permit.account, permit.bucket_set = permit.account, permit.bucket_set, None, None
        if account is not None:  # of the lane in which the work began, even if its route has moved since
            place, permit.place, held = permit.place, None, now - permit.started
            served = ended and permit.outcome is SERVED
            waited = (
                0.0 if place is None else account.ledger.pool.leave(place, held, served, route.least, now)
            )
            account.ledger.stop(account, held, 0.0 if route.lane.by_looks else waited, now)
            self.queue_of(route.lane, now).released(account, now)
        if bucket_set is not None:
            self.quotas.stop(bucket_set, now)

    def refund_waiting(self, permits: Iterable[Permit], now: float) -> None:
        """Refund the tenants of permits that a look found waiting, since waiting is not use.

        Each permit is taken to have waited since the previous look.
        """
        elapsed, self._looked = now - self._looked, now
        for permit in permits:
            if permit.route is not None and permit.route.lane.by_looks and permit.account is not None:
                waited = min(elapsed, max(LONGEST_GAP, now - permit.started))
                permit.account.ledger.refund(permit.account, waited, now)
                if permit.bucket_set is not None:
                    self.quotas.refund(permit.bucket_set, waited, now)

    def forget_running(self) -> None:
        self._accounts = LruTable()
        self.quotas.forget_running()

    def charge_loop(self, parking: Lane, request: Request, seconds: float, now: float) -> None:
        queue = self.queue_of(parking, now)
        queue.ledger.charge(queue.account_of(request, now), seconds, now)

    def must_yield(self, request: Request, lane: Lane, now: float) -> bool:
        """Whether to refuse this request, to keep a lane's last free slots for tenants below their share.

        This is for a lane with no queue, which cannot be fair by reordering. It applies only if such a tenant
        has lately found the lane full.
        """
        queue, free = self.queue_of(lane, now), lane.limit.value - lane.in_flight
        if free > max(1, SPARED * lane.limit.value) or not lane.in_flight:
            return False
        if not queue.owes(request, lane.limit.value, now):
            return now - queue.starved_at < 10 * lane.waits.memory
        if free <= 0:
            queue.starved_at = now
        return False
