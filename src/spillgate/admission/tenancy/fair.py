"""A queue in which, within a tier, the tenant that has used least goes first.

Each tenant has a line of its own in each tier, and a heap orders the lines by *standing*: the tenant's use
of the lane, divided by its weight. A standing only rises between releases, so the heap is corrected lazily,
when a stale entry reaches its top.
"""

from collections.abc import Callable
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from math import inf
from typing import Generic

from spillgate.admission.queue.order import RANKS_IN_TIER, RESUMED, Queue, W
from spillgate.admission.request import Request
from spillgate.admission.tenancy.ledger import Account, Ledger

# A tenant below its share may have this many waiters beyond the limit. It is also the lead in votes at which
# one tenant counts as sending the most requests.
QUIET = 4
# From this many waiters in a tier, `ahead_of` counts those of all tenants, and not just the newcomer's. It
# also caps the favoured waiters beyond the limit, the lead in votes, and spare heap entries.
MANY = 64


class _Line(Queue[W]):
    __slots__ = ("account", "entry")

    def __init__(self, account: Account) -> None:
        super().__init__()
        self.account = account
        self.entry = -1  # the number of its one valid entry in the heap


class _Tier(Generic[W]):
    def __init__(self) -> None:
        self.lines: dict[Account, _Line[W]] = {}
        self.heap: list[tuple[float, int, _Line[W]]] = []
        self.hog: _Line[W] | None = None  # the longest line, as of the last arrivals
        self.size = 0  # without those set aside


class FairQueue(Queue[W]):
    __slots__ = (
        "_last",
        "_lead",
        "_lines",
        "_loudest",
        "_numbers",
        "_tiers",
        "_weight_of",
        "ledger",
        "now",
        "starved_at",
    )

    def __init__(self, ledger: Ledger, weight_of: Callable[[str | None], float], now: float) -> None:
        super().__init__()
        self.ledger = ledger
        self.now = now  # of the latest event
        self.starved_at = -inf  # when a tenant below its share last found the lane full
        self._weight_of = weight_of
        self._tiers: dict[int, _Tier[W]] = {}
        self._lines: dict[W, _Line[W]] = {}
        self._numbers = count()
        self._loudest: str | None = None  # the tenant that most newcomers name, by Boyer and Moore's vote
        self._lead = 0
        self._last: Account | None = None

    def account_of(self, request: Request, now: float) -> Account:
        """The account of the request's tenant. The last one is cached, as a decision asks several times."""
        last = self._last
        if last is None or now > self.now or last.key[1] != request.tenant:
            self.now = now = max(now, self.now)
            last = self._last = self.ledger.find(request.tenant, self._weight_of(request.tenant), now)
        return last

    def add(self, ticket: W) -> None:
        super().add(ticket)
        if ticket.begun:
            return
        account = self.account_of(ticket.request, ticket.since)
        tier = self._tiers.get(ticket.request.criticality) or self._tiers.setdefault(
            ticket.request.criticality, _Tier()
        )
        if (line := tier.lines.get(account)) is None:
            line = tier.lines[account] = _Line(account)
            self._enter(tier, line)
        line.add(ticket)
        self._lines[ticket] = line
        self.ledger.hold(account, 1)
        tier.size += not ticket.set_aside
        if tier.hog is None or line.size > tier.hog.size:
            tier.hog = line

    def remove(self, ticket: W) -> None:
        super().remove(ticket)
        if (line := self._lines.pop(ticket, None)) is None:
            return
        tier = self._tiers[ticket.request.criticality]
        line.remove(ticket)
        self.ledger.hold(line.account, -1)
        tier.size -= not ticket.set_aside
        if not line.size:
            line.entry = -1
            del tier.lines[line.account]

    def _enter(self, tier: _Tier[W], line: _Line[W]) -> None:
        if len(tier.heap) > 2 * len(tier.lines) + MANY:
            tier.heap = [entry for entry in tier.heap if entry[1] == entry[2].entry]
            heapify(tier.heap)
        line.entry = next(self._numbers)
        heappush(tier.heap, (line.account.standing(self.now), line.entry, line))

    def released(self, account: Account, now: float) -> None:
        self.now, self._last = now, None
        for tier in self._tiers.values():
            if (line := tier.lines.get(account)) is not None:
                self._enter(tier, line)

    def best(self) -> tuple[W, W]:
        if (top := max(self._ranks)) == RESUMED:
            return super().best()
        heap = self._tiers[top // RANKS_IN_TIER].heap
        while True:
            standing, number, line = heap[0]
            if number != line.entry:
                heappop(heap)
            elif (fresh := line.account.standing(self.now)) > standing:
                heapreplace(heap, (fresh, number, line))
            else:
                return line.best()

    def ahead_of(self, request: Request) -> int:
        tier = self._tiers.get(request.criticality)
        if tier is None or not tier.size or tier.size >= MANY:
            return super().ahead_of(request)
        line = tier.lines.get(self.account_of(request, self.now))
        above = sum(
            len(peers) for key, peers in self._ranks.items() if key // RANKS_IN_TIER > request.criticality
        )
        return above + (line.ahead_of(request) if line else 0)

    def owes(self, request: Request, limit: int, now: float) -> bool:
        """Whether this newcomer's tenant is below its share, and has few enough waiters to add another."""
        if self.favoured >= MANY + limit:
            return False
        account = self.account_of(request, now)
        waiting = account.holds - account.running
        # Where slots are few or a flood is new, the flooding tenant has not used much yet. So also track
        # which tenant sends the most requests, and treat the others as below their share.
        self._lead = min(MANY, self._lead + 1) if request.tenant == self._loudest else self._lead - 1
        if self._lead < 0:
            self._loudest, self._lead = request.tenant, 0
        modest = request.tenant != self._loudest and self._lead >= QUIET
        if self.ledger.is_behind(account, now):
            return waiting < limit + QUIET
        return modest and waiting < 2 * QUIET

    def holds(self, request: Request) -> int:
        return self.account_of(request, self.now).holds

    def victim_for(self, newcomer: W, newest_first: bool) -> W | None:
        """In the lowest tier, the tenant with the most waiters makes way for one with fewer."""
        lowest, own_tier = min(self._ranks) // RANKS_IN_TIER, newcomer.request.criticality
        tier = self._tiers.get(lowest)
        if tier is None or tier.hog is None or not tier.hog.size or lowest > own_tier:
            return super().victim_for(newcomer, newest_first)
        own = tier.lines.get(self.account_of(newcomer.request, self.now))
        if (
            lowest < own_tier
            or tier.hog.size > (own.size if own else 0) + 1
            or (newcomer.favoured and not own)
        ):
            return tier.hog.worst()[not newest_first]
        return own.victim_for(newcomer, newest_first) if own else None
