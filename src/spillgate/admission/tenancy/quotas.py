"""Every tenant's token buckets, and the reports of their use that a fleet exchanges."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from spillgate.admission.policy import MOST_IDLE
from spillgate.admission.tenancy.bucket import FleetBalance, TokenBucket, UsageReport
from spillgate.admission.tenancy.plans import ANONYMOUS, CPU_SECONDS, REQUESTS, SLOT_SECONDS, Plan, plan_of
from spillgate.admission.tenancy.prices import Prices, Reservation
from spillgate.recent import Recent


class BucketSet:
    """One tenant's buckets, one for each resource that its plan limits."""

    __slots__ = ("buckets", "plan", "running", "tenant")

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.plan: Plan | None = None
        self.buckets: dict[str, TokenBucket] = {}
        self.running = 0


_NOBODY: tuple[object, str | None, BucketSet | None] = None, None, None


class Quotas:
    def __init__(self, plans: Mapping[str, Plan]) -> None:
        self.plans = plans
        self.in_fleet = False
        self.cut_off = False  # from the fleet's store
        self.processes = 1.0  # in the fleet, as last heard
        self.most_room = 1.0  # of a burst: what this process may spend before the others hear of it
        self._prices = Prices()
        self.news: OrderedDict[str, BucketSet] = OrderedDict()  # tenants that may have use to report
        self._bucket_sets = Recent[BucketSet](MOST_IDLE)
        self._last = _NOBODY  # the last lookup, cached because one decision repeats it several times

    def bucket_set_of(self, tenant: str | None, now: float) -> BucketSet | None:
        plans, last_tenant, bucket_set = self._last
        if tenant != last_tenant or plans is not self.plans:
            bucket_set = self._find_bucket_set(tenant, now)
            self._last = self.plans, tenant, bucket_set
        return bucket_set

    def _find_bucket_set(self, tenant: str | None, now: float) -> BucketSet | None:
        plan, name = plan_of(self.plans, tenant), tenant or ANONYMOUS
        if not plan.quotas:
            return None
        bucket_set = self._bucket_sets.find(name) or self._bucket_sets.note(name, BucketSet(name))
        if bucket_set.plan is not plan:
            self._follow(bucket_set, plan, now)
        if self.in_fleet and name not in self.news:
            self.news[name] = bucket_set
            if len(self.news) > 2 * MOST_IDLE:
                self.news.popitem(last=False)
        return bucket_set

    def _follow(self, bucket_set: BucketSet, plan: Plan, now: float) -> None:
        """Give the tenant the buckets of `plan`. A resource that stays limited keeps its balance or debt."""
        old, bucket_set.plan, bucket_set.buckets = bucket_set.buckets, plan, {}
        for resource, rate_limit in plan.quotas.items():
            share = 1 / self.processes if self.cut_off else 1.0
            bucket = bucket_set.buckets[resource] = old.get(resource) or TokenBucket(
                rate_limit, share, self.most_room, now
            )
            bucket.advance(now)
            bucket.rate_limit = rate_limit
            bucket.drain = bucket_set.running if resource == SLOT_SECONDS else 0

    def wait(self, tenant: str | None, asking: bool, now: float) -> float:
        """Seconds until the tenant is within all of its quotas; 0 if it is now."""
        bucket_set, longest = self.bucket_set_of(tenant, now), 0.0
        for bucket in bucket_set.buckets.values() if bucket_set else ():
            if self.cut_off:
                bucket.cut_off(1 / self.processes, now)
            elif self.in_fleet:
                bucket.lapse(now)
            bucket.asked += asking
            longest = max(longest, bucket.wait(now))
        return longest

    def awaits_price(self, tenant: str | None, route: str, now: float) -> bool:
        """Whether a request must wait to learn what those before it cost."""
        bucket_set = self.bucket_set_of(tenant, now)
        return bucket_set is not None and any(
            each.may_be_spent(route, now) for each in bucket_set.buckets.values()
        )

    def left(
        self, tenant: str | None, resource: str, reservation: Reservation | None, now: float
    ) -> float | None:
        """What the work with this reservation may still use. None if there is no such quota."""
        if (bucket := self._bucket(tenant, resource, now)) is None:
            return None
        return max(0.0, bucket.left(now) + (reservation.reserved.get(resource, 0.0) if reservation else 0.0))

    def _bucket(self, tenant: str | None, resource: str, now: float) -> TokenBucket | None:
        bucket_set = self.bucket_set_of(tenant, now)
        return None if bucket_set is None else bucket_set.buckets.get(resource)

    def bill(
        self, tenant: str | None, resource: str, amount: float, reservation: Reservation | None, now: float
    ) -> None:
        """Spend `amount` of the tenant's quota, drawing first on what the work has reserved."""
        if (bucket := self._bucket(tenant, resource, now)) is None:
            return
        bucket.spend(amount, now)
        if reservation is not None and reservation.closed:
            bucket.learn_cost(amount, self._prices.learn(reservation.route, resource, amount, late=True))
        elif reservation is not None:
            reservation.billed[resource] = reservation.billed.get(resource, 0.0) + amount
            _reserve(
                bucket, resource, reservation, max(0.0, reservation.reserved.get(resource, 0.0) - amount), now
            )

    def reserve(
        self, tenant: str | None, resource: str, amount: float, reservation: Reservation, now: float
    ) -> None:
        """Replace the reserved amount with `amount`, the work's own estimate of what it has yet to use."""
        if (bucket := self._bucket(tenant, resource, now)) is not None and not reservation.closed:
            _stop_guessing(bucket, resource, reservation)
            _reserve(bucket, resource, reservation, amount, now)

    def start(self, bucket_set: BucketSet, now: float) -> None:
        """Work has taken a slot."""
        bucket_set.running += 1
        self._bucket_sets.pin(bucket_set.tenant, bucket_set)
        if bucket := bucket_set.buckets.get(SLOT_SECONDS):
            bucket.advance(now)
            bucket.drain += 1

    def stop(self, bucket_set: BucketSet, waited: float, now: float) -> None:
        """Work has left its slot. The seconds that it `waited` there, at the bottleneck, are refunded."""
        self.bucket_set_of(bucket_set.tenant, now)
        if bucket := bucket_set.buckets.get(SLOT_SECONDS):
            bucket.spend(-waited, now)
            bucket.drain -= 1
        bucket_set.running -= 1
        if not bucket_set.running:
            self._bucket_sets.note(bucket_set.tenant, bucket_set)

    def open_reservation(self, bucket_set: BucketSet, reservation: Reservation, now: float) -> None:
        reservation.closed = False
        for resource, bucket in bucket_set.buckets.items():
            # Requests are billed on admission. Slot-seconds need no reserve while the refill keeps up: a rate
            # of 5 pays for 5 running requests.
            if resource == REQUESTS or (resource == SLOT_SECONDS and bucket.drain <= bucket.rate_limit.rate):
                continue
            if (usual := self._prices.usual(reservation.route, resource)) is not None:
                _reserve(bucket, resource, reservation, bucket.likely_cost(usual), now)
            elif resource != CPU_SECONDS:  # which is billed as it is used, and no faster
                reservation.unpriced.add(resource)
                bucket.count_unpriced(reservation.route, 1)

    def note_subscribed(self, tenant: str | None, reservation: Reservation, now: float) -> None:
        """The work has become a subscription: it holds no slot, and others must not wait for its bill."""
        bucket_set = self.bucket_set_of(tenant, now)
        for resource, bucket in bucket_set.buckets.items() if bucket_set else ():
            _stop_guessing(bucket, resource, reservation)
            if resource == SLOT_SECONDS:
                _reserve(bucket, resource, reservation, 0.0, now)

    def close_reservation(
        self, tenant: str | None, reservation: Reservation, served: bool, held: float, now: float
    ) -> None:
        """Free what is still reserved, and learn the route's cost. The work had a slot for `held` seconds."""
        bucket_set, reservation.closed = self.bucket_set_of(tenant, now), True
        for resource, bucket in bucket_set.buckets.items() if bucket_set else ():
            _stop_guessing(bucket, resource, reservation)
            _reserve(bucket, resource, reservation, 0.0, now)
            billed = reservation.billed.pop(resource, held * served if resource == SLOT_SECONDS else 0.0)
            if resource != REQUESTS and (served or billed):  # an error that cost nothing says nothing
                bucket.learn_cost(billed, self._prices.learn(reservation.route, resource, billed))

    def forget_running(self) -> None:
        self._bucket_sets, self.news = Recent(MOST_IDLE), OrderedDict()
        self._last = _NOBODY

    def collect(self, count: int, now: float) -> list[tuple[TokenBucket, UsageReport]]:
        """The reports that are due from the next `count` tenants in `news`."""
        reports, self._last = [], _NOBODY
        for _ in range(min(count, len(self.news))):
            name, bucket_set = self.news.popitem(last=False)
            for resource, bucket in bucket_set.buckets.items():
                if (report := bucket.report(name, resource, now)) is not None:
                    reports.append((bucket, report))
                if bucket.has_news:
                    self.news[name] = bucket_set
        return reports

    def apply_balances(
        self, buckets: Sequence[TokenBucket], statements: Sequence[FleetBalance], processes: float, now: float
    ) -> None:
        self.cut_off, self.processes = False, max(1.0, processes)
        for bucket, statement in zip(buckets, statements, strict=True):
            bucket.apply_balance(statement, now)


def _stop_guessing(bucket: TokenBucket, resource: str, reservation: Reservation) -> None:
    if resource in reservation.unpriced:
        reservation.unpriced.remove(resource)
        bucket.count_unpriced(reservation.route, -1)


def _reserve(bucket: TokenBucket, resource: str, reservation: Reservation, amount: float, now: float) -> None:
    """Make this the amount that is set aside for the reservation."""
    change, reservation.reserved[resource] = amount - reservation.reserved.get(resource, 0.0), amount
    if resource == SLOT_SECONDS:  # those are spent as the work runs
        bucket.held = max(0.0, bucket.held + change)
    elif change:
        bucket.spend(change, now)
