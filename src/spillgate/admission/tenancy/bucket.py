"""One tenant's quota of one resource: a token bucket that may go into debt.

What work costs is known only afterwards, so a request is admitted while anything is left, and the debt is
repaid before the next. Meanwhile each running request has its likely cost reserved. Otherwise all that
arrive before the first bill would pass.

In a fleet the true balance is in a shared store. A process reports what it used and how many requests it
got. If it gets a quarter of the tenant's requests, it takes a quarter of the rate, and at least a quarter of
the balance.
"""

from math import exp, inf
from typing import NamedTuple

from spillgate.admission.tenancy.plans import RateLimit
from spillgate.admission.tenancy.prices import GUESS, SMOOTHING

EXCHANGE = 0.5  # seconds between exchanges with the fleet's store
LAZY = 5.0  # seconds for which slight use may go unreported
SLIGHT = 0.1  # of the burst: unreported use below this is slight
DEMAND_MEMORY = 3.0  # seconds


class UsageReport(NamedTuple):
    tenant: str
    resource: str
    rate_limit: RateLimit
    used: float
    asked: int  # requests


class FleetBalance(NamedTuple):
    balance: float
    demand: float  # the fleet's requests, fading over DEMAND_MEMORY


class TokenBucket:
    __slots__ = (
        "_billed",
        "_demand",
        "_expected",
        "_fleet_balance",
        "_reported_at",
        "_room",
        "_share",
        "_tokens",
        "_unreported",
        "_updated",
        "asked",
        "drain",
        "held",
        "most_room",
        "outage",
        "rate_limit",
        "unpriced",
    )

    def __init__(self, rate_limit: RateLimit, share: float, most_room: float, now: float) -> None:
        self.rate_limit = rate_limit
        self.drain = 0  # units used a second: the slots held, for slot-seconds, and otherwise 0
        self.asked = 0  # requests since the last report
        self.unpriced: dict[str, int] | None = None  # by route: running work whose cost is not known at all
        self.held = 0.0  # slot-seconds that running work has yet to drain
        self.most_room = most_room
        self.outage = False  # the fleet's store cannot be reached
        self._share, self._room = share, min(share, most_room)  # this process's part of rate and burst
        self._tokens = rate_limit.burst * self._room
        self._updated = now
        self._billed = self._expected = self._unreported = self._demand = 0.0
        self._reported_at = -inf
        self._fleet_balance: float | None = None

    def advance(self, now: float) -> None:
        elapsed, self._updated = now - self._updated, now
        rate, burst = self.rate_limit
        self._unreported += self.drain * elapsed
        if self.outage and self._unreported > 0:  # the store will be told only what has not been earned back
            self._unreported = max(0.0, self._unreported - rate * self._share * elapsed)
        self._tokens = min(burst * self._room, self._tokens + (rate * self._share - self.drain) * elapsed)

    def left(self, now: float) -> float:
        self.advance(now)
        return self._tokens - self.held

    def wait(self, now: float) -> float:
        """Seconds until something is left, if running work costs what is expected; 0 if it is now."""
        if (left := self.left(now)) > 0:
            return 0.0
        wait = max(0.001, -left / (self.rate_limit.rate * self._share))
        if self._fleet_balance is None:
            return wait
        # The next exchange spreads this process's debt over the fleet.
        owed = self._unreported + self.held - self._fleet_balance
        return max(min(wait, EXCHANGE), owed / self.rate_limit.rate)

    def spend(self, amount: float, now: float) -> None:
        self.advance(now)
        self._tokens -= amount
        self._unreported += amount

    def count_unpriced(self, route: str, change: int) -> None:
        counts = self.unpriced or {}
        if (count := counts.pop(route, 0) + change) > 0:
            counts[route] = count
        self.unpriced = counts or None

    def may_be_spent(self, route: str, now: float) -> bool:
        """Whether the route's unpriced work may well use all that is left."""
        count = self.unpriced.get(route, 0) if self.unpriced else 0
        return count > 0 and count * GUESS * self.rate_limit.burst >= self.left(now)

    def likely_cost(self, usual: float) -> float:
        """This tenant's expected cost for work that costs `usual` on average over all tenants.

        If its bills have been twice the usual, the result is twice `usual`.
        """
        return usual * self._billed / self._expected if self._expected else usual

    def learn_cost(self, billed: float, usual: float) -> None:
        if usual:
            self._billed += (billed - self._billed) * SMOOTHING
            self._expected += (usual - self._expected) * SMOOTHING

    def report(self, tenant: str, resource: str, now: float) -> UsageReport | None:
        """The use to report to the fleet's store, or None if there is too little to report yet."""
        self.advance(now)
        pressing = (
            self._room < 1 or abs(self._unreported) >= SLIGHT * self.rate_limit.burst or self._tokens <= 0
        )
        if not self.has_news or not (pressing or now - self._reported_at >= LAZY):
            return None
        report = UsageReport(tenant, resource, self.rate_limit, self._unreported, self.asked)
        self._demand = self._demand * exp((self._reported_at - now) / DEMAND_MEMORY) + self.asked
        self._unreported, self.asked, self._reported_at = 0.0, 0, now
        return report

    def take_back(self, report: UsageReport) -> None:
        """Count a report's use as unreported again, because it did not reach the store."""
        self._unreported += report.used

    @property
    def has_news(self) -> bool:
        return bool(self.asked or self._unreported or self.drain)

    def apply_balance(self, statement: FleetBalance, now: float) -> None:
        """Set this process's share and tokens from the store's answer to a report."""
        self.advance(now)
        self._share = min(1.0, max(0.001, self._demand) / max(0.001, statement.demand))
        # With plenty left, any process may spend it: a small share must not refuse a tenant within its quota.
        self.outage = False
        plenty = statement.balance >= self.rate_limit.burst / 2
        self._room = max(self._share, self.most_room) if plenty else self._share
        self._tokens = statement.balance * self._room - self._unreported
        self._fleet_balance = statement.balance

    def lapse(self, now: float, share: float = 1.0) -> None:
        """Fall back to `share` if the last report is so old that the store's answer is out of date."""
        if now - self._reported_at > 2 * LAZY and self._fleet_balance is not None:
            rested = self._fleet_balance + self.rate_limit.rate * (now - self._reported_at) - self._unreported
            self._share, self._room = share, min(share, self.most_room)
            self._tokens = min(self.rate_limit.burst, rested) * self._room
            self._updated, self._fleet_balance = now, None

    def cut_off(self, equal_share: float, now: float) -> None:
        """Go on without the fleet's store, which can no longer spread this process's debt over the fleet."""
        self.lapse(now, equal_share)
        self._fleet_balance, self.outage = None, True
