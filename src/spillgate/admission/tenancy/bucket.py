"""One tenant's allowance of one resource: a token bucket that may go into debt.

What work costs is known only afterwards, so a request is admitted while anything is left, and the debt is
repaid before the next. Meanwhile each running request has the usual cost set aside for it, or all that arrive
before the first bill would pass.

In a fleet the true balance is in a shared store. A process reports what it used and how much it was asked
for, and takes a part of the balance and of the rate in proportion to the asking.
"""

from math import exp, inf
from typing import NamedTuple

from spillgate.admission.tenancy.plans import Allowance

SMOOTHING = 1 / 8
EXCHANGE = 0.5  # seconds between a fleet's exchanges
LAZY = 5.0  # seconds for which slight use may go unreported
RECHECK = 1.0  # seconds
SLIGHT = 0.1  # of the burst
DEMAND_MEMORY = 3.0  # seconds


class Report(NamedTuple):
    tenant: str
    resource: str
    allowance: Allowance
    used: float
    asked: int  # requests


class Statement(NamedTuple):
    balance: float
    demand: float  # the fleet's requests, fading over DEMAND_MEMORY


class Bucket:
    __slots__ = (
        "_billed",
        "_cost",
        "_demand",
        "_fleet_balance",
        "_reported_at",
        "_reserved",
        "_room",
        "_share",
        "_tokens",
        "_unreported",
        "_updated",
        "allowance",
        "asked",
        "drain",
    )

    def __init__(self, allowance: Allowance, share: float, now: float) -> None:
        self.allowance = allowance
        self.drain = 0  # used a second: for slot-seconds, the slots held
        self.asked = 0  # since the last report
        self._share = self._room = share  # this process's part of the rate, and of the burst
        self._tokens = allowance.burst * share
        self._updated = now
        self._cost = self._billed = self._reserved = self._unreported = self._demand = 0.0
        self._reported_at = -inf
        self._fleet_balance: float | None = None

    def advance(self, now: float) -> None:
        elapsed, self._updated = now - self._updated, now
        rate, burst = self.allowance
        self._unreported += self.drain * elapsed
        self._tokens = min(burst * self._room, self._tokens + (rate * self._share - self.drain) * elapsed)

    def wait(self, now: float) -> float:
        """Seconds until something is left; 0 if it is now."""
        self.advance(now)
        if self._tokens > 0:
            return 0.0
        rate = self.allowance.rate * self._share
        # What is only set aside may come back at any moment.
        wait = max(0.001, min(RECHECK, -self._tokens / rate), -(self._tokens + self._reserved) / rate)
        if self._fleet_balance is None:
            return wait
        # The next exchange spreads this process's debt over the fleet.
        owed = self._unreported - self._reserved - self._fleet_balance
        return max(min(wait, EXCHANGE), owed / self.allowance.rate)

    def bill(self, amount: float, now: float) -> None:
        self._billed += amount
        self.spend(amount, now)

    def spend(self, amount: float, now: float) -> None:
        self.advance(now)
        self._tokens -= amount
        self._unreported += amount

    def reserve(self, now: float) -> float:
        self._reserved += self._cost
        self.spend(self._cost, now)
        return self._cost

    def refund(self, amount: float, now: float) -> None:
        self._reserved = max(0.0, self._reserved - amount)
        self.spend(-amount, now)

    def learn_cost(self, running: int) -> None:
        """One of `running` requests has ended."""
        self._cost += (self._billed - self._cost) * (SMOOTHING if self._cost else 1 / running)
        self._billed = 0.0

    def report(self, tenant: str, resource: str, now: float) -> Report | None:
        """None when there is too little news for now."""
        self.advance(now)
        pressing = (
            self._room < 1 or abs(self._unreported) >= SLIGHT * self.allowance.burst or self._tokens <= 0
        )
        if not self.has_news or not (pressing or now - self._reported_at >= LAZY):
            return None
        report = Report(tenant, resource, self.allowance, self._unreported, self.asked)
        self._demand = self._demand * exp((self._reported_at - now) / DEMAND_MEMORY) + self.asked
        self._unreported, self.asked, self._reported_at = 0.0, 0, now
        return report

    @property
    def has_news(self) -> bool:
        return bool(self.asked or self._unreported or self.drain)

    def settle(self, statement: Statement, now: float) -> None:
        self.advance(now)
        self._share = min(1.0, max(0.001, self._demand) / max(0.001, statement.demand))
        # With plenty left, any process may spend it: a small share must not refuse a tenant within its quota.
        self._room = 1.0 if statement.balance >= self.allowance.burst / 2 else self._share
        self._tokens = statement.balance * self._room - self._unreported
        self._fleet_balance = statement.balance

    def lapse(self, now: float, share: float = 1.0) -> None:
        """A share that has long gone unused says nothing."""
        if now - self._reported_at > 2 * LAZY and self._fleet_balance is not None:
            rested = self._fleet_balance + self.allowance.rate * (now - self._reported_at) - self._unreported
            self._share = self._room = share
            self._tokens = min(self.allowance.burst, rested) * share
            self._updated, self._fleet_balance = now, None

    def cut_off(self, equal_share: float, now: float) -> None:
        """Nothing will spread its debt now."""
        self.lapse(now, equal_share)
        self._fleet_balance = None
