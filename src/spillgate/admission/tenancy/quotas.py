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


_NOBODY: tuple[object, str | None, Purse | None] = None, None, None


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
        self._last = _NOBODY  # that was looked up, since one decision asks for the same purse several times

    def purse_of(self, tenant: str | None, now: float) -> Purse | None:
        plans, last_tenant, purse = self._last
        if tenant != last_tenant or plans is not self.plans:
            purse = self._find_purse(tenant, now)
            self._last = self.plans, tenant, purse
        return purse

    def _find_purse(self, tenant: str | None, now: float) -> Purse | None:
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

    def awaits_price(self, tenant: str | None, route: str, now: float) -> bool:
        """Whether a request must wait to learn what those before it cost."""
        purse = self.purse_of(tenant, now)
        return purse is not None and any(each.may_be_spent(route, now) for each in purse.buckets.values())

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
            _stop_guessing(bucket, resource, tab)
            _set_aside(bucket, resource, tab, amount, now)

    def start(self, purse: Purse, now: float) -> None:
        """Work has taken a slot."""
        purse.running += 1
        self._purses.pin(purse.tenant, purse)
        if bucket := purse.buckets.get(SLOT_SECONDS):
            bucket.advance(now)
            bucket.drain += 1

    def stop(self, purse: Purse, now: float) -> None:
        self.purse_of(purse.tenant, now)
        if bucket := purse.buckets.get(SLOT_SECONDS):
            bucket.advance(now)
            bucket.drain -= 1
        purse.running -= 1
        if not purse.running:
            self._purses.rest(purse.tenant, purse)

    def refund(self, purse: Purse, seconds: float, now: float) -> None:
        """Its work has spent this much of its time in a slot waiting."""
        if bucket := purse.buckets.get(SLOT_SECONDS):
            bucket.spend(-seconds, now)

    def open_tab(self, purse: Purse, tab: Tab, now: float) -> None:
        tab.closed = False
        for resource, bucket in purse.buckets.items():
            # The rate pays for as many slots as they run.
            if resource == REQUESTS or (resource == SLOT_SECONDS and bucket.drain <= bucket.allowance.rate):
                continue
            if (usual := self._prices.usual(tab.route, resource)) is not None:
                _set_aside(bucket, resource, tab, bucket.likely_cost(usual), now)
            elif resource != CPU_SECONDS:  # which is billed as it is used, and no faster
                tab.unpriced.add(resource)
                bucket.count_unpriced(tab.route, 1)

    def note_subscribed(self, tenant: str | None, tab: Tab, now: float) -> None:
        """It holds no slot from now on, and its bill may never come, so nobody should wait for that."""
        purse = self.purse_of(tenant, now)
        for resource, bucket in purse.buckets.items() if purse else ():
            _stop_guessing(bucket, resource, tab)
            if resource == SLOT_SECONDS:
                _set_aside(bucket, resource, tab, 0.0, now)

    def close_tab(self, tenant: str | None, tab: Tab, served: bool, held: float, now: float) -> None:
        """`held` is for how long it had a slot."""
        purse, tab.closed = self.purse_of(tenant, now), True
        for resource, bucket in purse.buckets.items() if purse else ():
            _stop_guessing(bucket, resource, tab)
            _set_aside(bucket, resource, tab, 0.0, now)
            billed = tab.billed.pop(resource, held * served if resource == SLOT_SECONDS else 0.0)
            if resource != REQUESTS and (served or billed):  # an error that cost nothing says nothing
                bucket.learn_cost(billed, self._prices.learn(tab.route, resource, billed))

    def forget_running(self) -> None:
        self._purses, self.news = Roster(), OrderedDict()
        self._last = _NOBODY

    def collect(self, count: int, now: float) -> list[tuple[Bucket, Report]]:
        """The reports that are due from the next `count` purses with news."""
        reports, self._last = [], _NOBODY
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


def _stop_guessing(bucket: Bucket, resource: str, tab: Tab) -> None:
    if resource in tab.unpriced:
        tab.unpriced.remove(resource)
        bucket.count_unpriced(tab.route, -1)


def _set_aside(bucket: Bucket, resource: str, tab: Tab, amount: float, now: float) -> None:
    """Make this the amount that is set aside for the tab."""
    change, tab.reserved[resource] = amount - tab.reserved.get(resource, 0.0), amount
    if resource == SLOT_SECONDS:  # those are spent as the work runs
        bucket.held = max(0.0, bucket.held + change)
    elif change:
        bucket.spend(change, now)
