"""Every tenant's buckets, and the news of them that a fleet exchanges."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from spillgate.admission.tenancy.bucket import Bucket, Report, Statement
from spillgate.admission.tenancy.plans import ANONYMOUS, REQUESTS, SLOT_SECONDS, Plan, plan_of
from spillgate.admission.tenancy.roster import MOST_IDLE, Roster


class Purse:
    __slots__ = ("buckets", "plan", "running", "tenant")

    def __init__(self, tenant: str) -> None:
        self.tenant = tenant
        self.plan: Plan | None = None
        self.buckets: dict[str, Bucket] = {}
        self.running = 0


class Quotas:
    def __init__(self, plans: Mapping[str, Plan]) -> None:
        self.plans = plans
        self.in_fleet = False
        self.cut_off = False  # from the fleet's store
        self.processes = 1.0  # in the fleet, as last heard
        self.news: OrderedDict[str, Purse] = OrderedDict()
        self._purses: Roster[str, Purse] = Roster()

    def purse_of(self, tenant: str | None, now: float) -> Purse | None:
        plan, name = plan_of(self.plans, tenant), tenant or ANONYMOUS
        if not plan.quotas:
            return None
        if (purse := self._purses.get(name)) is None:
            purse = Purse(name)
            self._purses.rest(name, purse)
        if purse.plan is not plan:
            self._follow(purse, plan, now)
        if self.in_fleet and name not in self.news:
            self.news[name] = purse
            if len(self.news) > 2 * MOST_IDLE:
                self.news.popitem(last=False)
        return purse

    def _follow(self, purse: Purse, plan: Plan, now: float) -> None:
        """A change of plan keeps what is owed."""
        old, purse.plan, purse.buckets = purse.buckets, plan, {}
        for resource, allowance in plan.quotas.items():
            share = 1 / self.processes if self.cut_off else 1.0
            bucket = purse.buckets[resource] = old.get(resource) or Bucket(allowance, share, now)
            bucket.advance(now)
            bucket.allowance = allowance
            bucket.drain = purse.running if resource == SLOT_SECONDS else 0

    def wait(self, tenant: str | None, asking: bool, now: float) -> float:
        """Seconds until the tenant is within all of its quotas; 0 if it is now."""
        purse, longest = self.purse_of(tenant, now), 0.0
        for bucket in purse.buckets.values() if purse else ():
            if self.cut_off:
                bucket.cut_off(1 / self.processes, now)
            elif self.in_fleet:
                bucket.lapse(now)
            bucket.asked += asking
            longest = max(longest, bucket.wait(now))
        return longest

    def _bucket(self, tenant: str | None, resource: str, now: float) -> Bucket | None:
        purse = self.purse_of(tenant, now)
        return None if purse is None else purse.buckets.get(resource)

    def count(self, tenant: str | None, now: float) -> None:
        if bucket := self._bucket(tenant, REQUESTS, now):
            bucket.spend(1, now)

    def bill(
        self, tenant: str | None, resource: str, amount: float, reserved: dict[str, float], now: float
    ) -> None:
        """What was `reserved` for the work is used up first."""
        if bucket := self._bucket(tenant, resource, now):
            covered = min(amount, reserved.get(resource, 0.0))
            reserved[resource] = reserved.get(resource, 0.0) - covered
            bucket.bill(amount, now)
            bucket.refund(covered, now)

    def start(self, purse: Purse, now: float) -> dict[str, float]:
        """Returns what it sets aside."""
        purse.running += 1
        self._purses.pin(purse.tenant, purse)
        reserved = {}
        for resource, bucket in purse.buckets.items():
            reserved[resource] = bucket.reserve(now)
            bucket.drain += resource == SLOT_SECONDS
        return reserved

    def stop(self, purse: Purse, reserved: dict[str, float], ended: bool, now: float) -> None:
        """Work that has not `ended` has only left its slot for a while."""
        self.purse_of(purse.tenant, now)
        for resource, bucket in purse.buckets.items():
            bucket.refund(reserved.get(resource, 0.0), now)
            if ended:
                bucket.learn_cost(purse.running)
            bucket.drain -= resource == SLOT_SECONDS
        purse.running -= 1
        if not purse.running:
            self._purses.rest(purse.tenant, purse)

    def collect(self, count: int, now: float) -> list[tuple[Bucket, Report]]:
        """The reports that are due from the next `count` purses with news."""
        reports = []
        for _ in range(min(count, len(self.news))):
            name, purse = self.news.popitem(last=False)
            for resource, bucket in purse.buckets.items():
                if (report := bucket.report(name, resource, now)) is not None:
                    reports.append((bucket, report))
                if bucket.has_news:
                    self.news[name] = purse
        return reports

    def settle(
        self, buckets: Sequence[Bucket], statements: Sequence[Statement], processes: float, now: float
    ) -> None:
        self.cut_off, self.processes = False, max(1.0, processes)
        for bucket, statement in zip(buckets, statements, strict=True):
            bucket.settle(statement, now)
