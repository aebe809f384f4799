"""What each tenant has used of one lane, and each of its routes: slot-seconds, divided by a weight.

Work is charged as it runs, and what it spent waiting at the bottleneck is refunded when it ends. The *leader*
is the account that has used most. No other falls more than a bounded *credit* below it, so idling earns
little. A new account starts at that bound, so an idle one that has reached it can be forgotten.
"""

from __future__ import annotations

from spillgate.recent import Recent

CREDIT = 16.0  # the credit, in multiples of the longest recent hold of a slot; each slot in use adds one
FADING = 0.995  # each release multiplies the remembered longest hold by this
HOLDS = 8  # holds over which their mean is taken
INSTANT = 0.001  # seconds that a hold is taken to last, until one has ended


class Account:
    __slots__ = ("hold_time", "holds", "key", "ledger", "routes", "running", "updated", "used", "weight")

    def __init__(self, ledger: Ledger, name: str | None, now: float) -> None:
        self.ledger = ledger
        self.key = ledger, name
        self.routes: Ledger | None = None  # a tenant's use by route
        self.weight = 1.0
        self.used = 0.0
        self.hold_time = 0.0  # the mean of late; 0 until known
        self.running = 0
        self.holds = 0  # permits and tickets
        self.updated = now

    def standing(self, now: float) -> float:
        """Its place in the order; lower goes first.

        It is the use so far, plus two usual holds for each running request, which keeps the mix steady.
        """
        ahead = now - self.updated + 2 * (self.hold_time or self.ledger.horizon)
        return self.used + self.running * ahead / self.weight

    def hold(self, change: int) -> None:
        self.holds += change
        if not self.holds:
            self.ledger.accounts.note(self.key, self)
        elif self.holds == change:
            self.ledger.accounts.pin(self.key, self)


Accounts = Recent[Account]  # by ledger and name
Share = tuple[Account, Account]  # a tenant's account, and that of one of its routes


class Ledger:
    def __init__(self, accounts: Accounts) -> None:
        self.accounts = accounts  # shared by all ledgers, so that one bound covers them all
        self.horizon = INSTANT  # the longest recent hold
        self.top: Account | None = None  # the highest standing seen; `_leader` has the highest `used`
        self._leader: Account | None = None
        self._longest = 0.0
        self._running = 0

    def find(self, name: str | None, weight: float, now: float) -> Account:
        account = self.accounts.find((self, name)) or self.accounts.note(
            (self, name), Account(self, name, now)
        )
        self._update(account, now)
        account.weight = weight
        if self.top is None or account.standing(now) > self.top.standing(now):
            self.top = account
        return account

    def _update(self, account: Account, now: float) -> None:
        leader = self._leader or account
        for each in (leader, account):
            each.used += each.running * (now - each.updated) / each.weight
            each.updated = now
        if account.used >= leader.used:
            self._leader = account
        else:  # standings count running work in advance, so a busy account may lag by `held_back` more
            held_back = self._running * self.horizon / account.weight if account.holds else 0.0
            credit = (CREDIT + self._running) * self._longest
            account.used = max(account.used, leader.used - credit - held_back)

    def is_behind(self, account: Account, now: float, holds: float = 1) -> bool:
        """Whether the account is clearly below its share: over one long hold behind the top standing."""
        return self.top is not None and account.standing(now) < self.top.standing(now) - holds * self._longest

    def start(self, account: Account) -> None:
        """Call right after `find`."""
        account.running += 1
        self._running += 1
        account.hold(1)

    def stop(self, account: Account, held: float, waited: float, now: float) -> None:
        """End a hold of `held` seconds, of which `waited` are not charged."""
        self._update(account, now)
        account.used -= waited / account.weight
        account.running -= 1
        self._running -= 1
        account.hold(-1)
        account.hold_time += (held - waited - account.hold_time) / (HOLDS if account.hold_time else 1)
        self.horizon = max(account.hold_time, self.horizon * FADING)
        self._longest = max(account.hold_time / account.weight, self._longest * FADING)

    def charge(self, account: Account, seconds: float, now: float) -> None:
        """For use that holds no slot here, such as time on the event loop."""
        account.used += seconds / account.weight
        self._longest = max(seconds / account.weight, self._longest * FADING)
        self._update(account, now)
