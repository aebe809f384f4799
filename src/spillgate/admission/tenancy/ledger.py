"""What each tenant has used of one lane, in slot-seconds divided by its weight.

Running work is charged as it runs. The *leader* is the tenant that has used most. No account falls more than
a bounded *credit* below the leader's, so idling earns little. A new account starts at that bound, so an idle
one that has reached it can be forgotten.
"""

from __future__ import annotations

from math import inf

from spillgate.admission.tenancy.lru import LruTable
from spillgate.admission.tenancy.pool_waits import PoolWaits

CREDIT = 16.0  # the credit, in multiples of the longest recent hold of a slot; each slot in use adds one
FADING = 0.995  # each release multiplies the remembered longest hold by this
HORIZON = 2.0  # how far ahead a standing counts running work, in multiples of the longest recent hold


class Account:
    __slots__ = ("holds", "key", "ledger", "running", "updated", "used", "weight")

    def __init__(self, ledger: Ledger, tenant: str | None, now: float) -> None:
        self.ledger = ledger
        self.key = ledger, tenant
        self.weight = 1.0
        self.used = 0.0
        self.running = 0
        self.holds = 0  # permits and tickets
        self.updated = now

    def standing(self, now: float) -> float:
        """The tenant's place in the fair order; lower goes first.

        It is the use so far, plus `horizon` seconds for each running request, which keeps the mix steady.
        """
        return self.used + self.running * (now - self.updated + self.ledger.horizon) / self.weight


Accounts = LruTable[tuple["Ledger", str | None], Account]


class Ledger:
    def __init__(self, accounts: Accounts) -> None:
        self.horizon = 0.001
        self.pool = PoolWaits()
        self._accounts = accounts  # shared by all lanes, so that one bound covers them all
        self._leader: Account | None = None
        self._top: Account | None = None  # the highest standing seen; `_leader` has the highest `used`
        self._longest = 0.0
        self._running = 0

    @property
    def _credit(self) -> float:
        return (CREDIT + self._running) * self._longest

    def find(self, tenant: str | None, weight: float, now: float) -> Account:
        if (account := self._accounts.get((self, tenant))) is None:
            account = Account(self, tenant, now)
            self._accounts.rest(account.key, account)
        self._update(account, now)
        account.weight = weight
        return account

    def _update(self, account: Account, now: float) -> None:
        leader = self._leader or account
        for each in (leader, account):
            each.used += each.running * (now - each.updated) / each.weight
            each.updated = now
        if account.used >= leader.used:
            self._leader = account
        else:  # standings count running work in advance, so a busy tenant may lag by `held_back` more
            held_back = self._running * self.horizon / account.weight if account.holds else 0.0
            account.used = max(account.used, leader.used - self._credit - held_back)

    def is_behind(self, account: Account, now: float) -> bool:
        """Whether the tenant is clearly below its share: over one long hold behind the top standing."""
        standing = account.standing(now)
        top = -inf if self._top is None else self._top.standing(now)
        if standing > top:
            self._top = account
        return standing < top - self._longest

    def hold(self, account: Account, change: int) -> None:
        account.holds += change
        if not account.holds:
            self._accounts.rest(account.key, account)
        elif account.holds == change:
            self._accounts.pin(account.key, account)

    def start(self, account: Account) -> None:
        """Call right after `find`."""
        account.running += 1
        self._running += 1
        self.hold(account, 1)

    def stop(self, account: Account, held: float, delay: float, now: float) -> None:
        """End a hold of `held` seconds. `delay` of them were spent waiting, and are not charged."""
        self._update(account, now)
        account.used -= delay / account.weight
        account.running -= 1
        self._running -= 1
        self.hold(account, -1)
        self.horizon = max(HORIZON * held, self.horizon * FADING)
        self._longest = max(held / account.weight, self._longest * FADING)

    def refund(self, account: Account, seconds: float, now: float) -> None:
        self._update(account, now)
        account.used -= seconds / account.weight

    def charge(self, account: Account, seconds: float, now: float) -> None:
        """For use that holds no slot here, such as time on the event loop."""
        account.used += seconds / account.weight
        self._longest = max(seconds / account.weight, self._longest * FADING)
        self._update(account, now)
