"""Every tenant's buckets, and the news of them that a fleet exchanges."""

from collections import OrderedDict
from collections.abc import Mapping, Sequence

from spillgate.admission.tenancy.bucket import Bucket, Report, Statement
from spillgate.admission.tenancy.plans import ANONYMOUS, CPU_SECONDS, REQUESTS, SLOT_SECONDS, Plan, plan_of
from spillgate.admission.tenancy.prices import Prices, Tab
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
        self.most_room = 1.0  # of a burst: what this process may spend before the others hear of it
        self._prices = Prices()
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
            bucket = purse.buckets[resource] = old.get(resource) or Bucket(
                allowance, share, self.most_room, now
            )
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

    def awaits_price(self, tenant: str | None, now: float) -> bool:
        """Whether the tenant would be within its quotas, but for guesses at what running work will cost."""
        purse = self.purse_of(tenant, now)
        return purse is not None and all(each.left(now) + each.guessed > 0 for each in purse.buckets.values())

    def left(self, tenant: str | None, resource: str, tab: Tab | None, now: float) -> float | None:
        """What the work with this tab may still use. None if there is no such quota."""
        if (bucket := self._bucket(tenant, resource, now)) is None:
            return None
        return max(0.0, bucket.left(now) + (tab.reserved.get(resource, 0.0) if tab else 0.0))

    def _bucket(self, tenant: str | None, resource: str, now: float) -> Bucket | None:
        purse = self.purse_of(tenant, now)
        return None if purse is None else purse.buckets.get(resource)

    def count(self, tenant: str | None, now: float) -> None:
        if bucket := self._bucket(tenant, REQUESTS, now):
            bucket.spend(1, now)

    def bill(self, tenant: str | None, resource: str, amount: float, tab: Tab | None, now: float) -> None:
        """What was set aside for the work is used up first."""
        if (bucket := self._bucket(tenant, resource, now)) is None:
            return
        bucket.spend(amount, now)
        if tab is not None and tab.closed:
            bucket.learn_cost(amount, self._prices.learn(tab.route, resource, amount, late=True))
        elif tab is not None:
            tab.billed[resource] = tab.billed.get(resource, 0.0) + amount
            _set_aside(bucket, resource, tab, max(0.0, tab.reserved.get(resource, 0.0) - amount), now)

    def reserve(self, tenant: str | None, resource: str, amount: float, tab: Tab, now: float) -> None:
        """The work's own estimate of what it has yet to use replaces ours."""
        if (bucket := self._bucket(tenant, resource, now)) is not None and not tab.closed:
            _set_aside(bucket, resource, tab, 0.0, now)
            tab.guessed.discard(resource)
            _set_aside(bucket, resource, tab, amount, now)

    def start(self, purse: Purse, tab: Tab | None, now: float) -> None:
        """Work that is part of other work has no tab of its own."""
        purse.running += 1
        self._purses.pin(purse.tenant, purse)
        for resource, bucket in purse.buckets.items():
            bucket.advance(now)
            bucket.drain += resource == SLOT_SECONDS
            # The rate pays for that many slots as they run.
            if tab is None or resource == REQUESTS or 0 < bucket.drain <= bucket.allowance.rate:
                continue
            usual = self._prices.usual(tab.route, resource)
            if usual is None and resource == CPU_SECONDS:  # it is billed as it is used, and no faster
                continue
            if usual is None:
                tab.guessed.add(resource)
            _set_aside(
                bucket, resource, tab, max(0.0, bucket.likely_cost(usual) - tab.billed.get(resource, 0)), now
            )
        if tab is not None:
            tab.closed = False

    def stop(self, purse: Purse, tab: Tab | None, held: float, served: bool | None, now: float) -> None:
        """`served` is None for work that has only left its slot for a while."""
        self.purse_of(purse.tenant, now)
        for resource, bucket in purse.buckets.items():
            bucket.advance(now)
            bucket.drain -= resource == SLOT_SECONDS
            if tab is not None:
                self._settle_tab(bucket, resource, tab, held, served, now)
        if tab is not None:
            tab.closed = served is not None
        purse.running -= 1
        if not purse.running:
            self._purses.rest(purse.tenant, purse)

    def _settle_tab(
        self, bucket: Bucket, resource: str, tab: Tab, held: float, served: bool | None, now: float
    ) -> None:
        _set_aside(bucket, resource, tab, 0.0, now)
        tab.guessed.discard(resource)
        if served is None or resource == REQUESTS:
            return
        billed = tab.billed.pop(resource, held * served if resource == SLOT_SECONDS else 0.0)
        if served or billed:  # an error that cost nothing says nothing of the work
            bucket.learn_cost(billed, self._prices.learn(tab.route, resource, billed))

    def forget_running(self) -> None:
        self._purses, self.news = Roster(), OrderedDict()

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


def _set_aside(bucket: Bucket, resource: str, tab: Tab, amount: float, now: float) -> None:
    """Make this the amount that is set aside for the tab."""
    change, tab.reserved[resource] = amount - tab.reserved.get(resource, 0.0), amount
    if resource in tab.guessed:
        bucket.guessed = max(0.0, bucket.guessed + change)
    if resource == SLOT_SECONDS:  # those are spent as the work runs
        bucket.held = max(0.0, bucket.held + change)
    elif change:
        bucket.spend(change, now)
