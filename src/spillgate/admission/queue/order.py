"""The order in which waiters go: by tier, then the tenant that has used least, then its route that has.

Work that has begun goes before all of that. A tier's waiters that were set aside go after its others.

The waiters of a tier form a tree: the tier branches into tenants, and a tenant into one line for each route.
A heap orders each branch by standing. A standing only rises between releases, so a heap is corrected lazily,
when a stale entry reaches its top.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from heapq import heapify, heappop, heappush, heapreplace
from itertools import count
from typing import Generic, TypeVar

from spillgate.admission.queue.ledger import Account, Accounts, Ledger, Share
from spillgate.admission.request import FEW, Request, Waiter
from spillgate.terms import Criticality

K = TypeVar("K")
W = TypeVar("W", bound=Waiter)

RESUMED = 2 * len(Criticality)  # the rank of work that has begun
MANY = 64  # waiters beyond the limit that may keep their place in a shed tier, of all tenants together

_numbers = count()


def rank(waiter: Waiter) -> int:
    """Higher goes first."""
    return RESUMED if waiter.begun else 2 * waiter.request.criticality + (not waiter.set_aside)


def worth(request: Request) -> tuple[bool, bool]:
    """Within a line, follow-ups go first, and first attempts before retries."""
    return request.follow_up, request.attempt <= 1


class _Branch(Generic[W]):
    """A tier or a tenant, which has children; or a line, which has waiters."""

    def __init__(self) -> None:
        self.size = 0
        self.entry = -1  # the number of its one valid entry in its parent's heap
        self.children: dict[Account, _Branch[W]] = {}
        self.heap: list[tuple[float, int, Account, _Branch[W]]] = []
        self.waiters: dict[tuple[bool, bool], OrderedDict[W, None]] = {}  # by worth, and then by arrival

    def add(self, waiter: W, path: Sequence[Account], now: float) -> None:
        self.size += 1
        if not path:
            self.waiters.setdefault(worth(waiter.request), OrderedDict())[waiter] = None
            return
        if path[0] not in self.children:
            self.children[path[0]] = _Branch()
            self.reorder(path[:1], now)
        self.children[path[0]].add(waiter, path[1:], now)

    def remove(self, waiter: W, path: Sequence[Account]) -> None:
        self.size -= 1
        if not path:
            _discard(self.waiters, worth(waiter.request), waiter)
            return
        child = self.children[path[0]]
        child.remove(waiter, path[1:])
        if not child.size:
            self.children.pop(path[0]).entry = -1

    def reorder(self, path: Sequence[Account], now: float) -> None:
        """Give these accounts new entries in their heaps, as their standings may have fallen."""
        if path and (child := self.children.get(path[0])):
            if len(self.heap) > 2 * len(self.children):
                self.heap = [entry for entry in self.heap if entry[1] == entry[-1].entry]
                heapify(self.heap)
            child.entry = next(_numbers)
            heappush(self.heap, (path[0].standing(now), child.entry, path[0], child))
            child.reorder(path[1:], now)

    def neediest(self, now: float) -> "_Branch[W]":
        """The line whose turn it is."""
        while len(self.children) > 1:
            standing, number, account, child = self.heap[0]
            if number != child.entry:
                heappop(self.heap)
            elif (fresh := account.standing(now)) > standing:
                heapreplace(self.heap, (fresh, number, account, child))
            else:
                return child.neediest(now)
        return next(iter(self.children.values())).neediest(now) if self.children else self


class Queue(Generic[W]):
    def __init__(self, accounts: Accounts, weight_of: Callable[[str | None], float]) -> None:
        self.size = self.favoured = 0
        self.mixed = False  # two tenants or routes have contended for the lane, so its use is charged
        self.ledger = Ledger(accounts)
        self.starved_at: float | None = None  # when a tenant below its share last found the lane full
        self._weight_of = weight_of
        self._ranks: dict[int, OrderedDict[W, None]] = {}  # all waiters by arrival; it holds no empty rank
        self._tiers: dict[int, _Branch[W]] = {}
        self._longest: dict[int, _Branch[W]] = {}  # by tier: the longest line, as of the last arrivals
        self._last: Share | None = None
        self._now = 0.0

    def inherit(self, other: "Queue[W]") -> None:
        """Go on with another queue's accounts. Call while this one is empty."""
        self.ledger, self.mixed, self._last = other.ledger, other.mixed, other._last

    def share_of(self, request: Request, now: float) -> Share:
        """The request's accounts. The last ones are cached, as a decision asks several times."""
        last = self._last
        same = last is not None and last[0].key[1] == request.tenant and last[1].key[1] == request.route
        if last is None or not same or (self.mixed and now > self._now):
            self.mixed |= last is not None
            self._now = now = max(now, self._now)
            tenant = self.ledger.find(request.tenant, self._weight_of(request.tenant), now)
            tenant.routes = tenant.routes or Ledger(self.ledger.accounts)
            last = self._last = tenant, tenant.routes.find(request.route, 1.0, now)
        return last

    def add(self, waiter: W) -> None:
        self._ranks.setdefault(rank(waiter), OrderedDict())[waiter] = None
        self.size += 1
        self.favoured += waiter.favoured
        if waiter.begun or waiter.set_aside:
            return
        tier = waiter.request.criticality
        tenant, route = waiter.share = self.share_of(waiter.request, waiter.since)
        tree = self._tiers.get(tier) or self._tiers.setdefault(tier, _Branch())
        tree.add(waiter, waiter.share, self._now)
        tenant.hold(1)
        route.hold(1)
        line = tree.children[tenant].children[route]
        if line.size > self._longest.setdefault(tier, line).size:
            self._longest[tier] = line

    def remove(self, waiter: W) -> None:
        _discard(self._ranks, rank(waiter), waiter)
        self.size -= 1
        self.favoured -= waiter.favoured
        if (share := waiter.share) is not None:
            waiter.share = None
            self._tiers[waiter.request.criticality].remove(waiter, share)
            for account in share:
                account.hold(-1)

    def reorder(self, share: Share, now: float) -> None:
        """Call when work of this share has ended."""
        self._now = max(now, self._now)
        for tree in self._tiers.values():
            tree.reorder(share, now)

    def best(self, head_start: float) -> tuple[W, W]:
        """The oldest and the newest of the waiters whose turn it is.

        A line's lesser waiters go once they are `head_start` seconds older than its better ones. Otherwise a
        closed loop's first attempts would keep its retries waiting for ever.
        """
        peers = self._ranks[top := max(self._ranks)]
        if top % 2:
            line = self._tiers[top // 2].neediest(self._now).waiters
            peers = line[max(line)]
            for others in line.values() if len(line) > 1 else ():
                if next(iter(others)).since + head_start < next(iter(peers)).since:
                    peers = others
        return next(iter(peers)), next(reversed(peers))

    def oldest_of_worst(self) -> W:
        return next(iter(self._ranks[min(self._ranks)]))

    def ahead_of(self, request: Request) -> int:
        """How many waiters are of this newcomer's tier or above, without those set aside in its own."""
        floor, ahead = 2 * request.criticality, 0
        for key, peers in self._ranks.items():
            if key > floor:
                ahead += len(peers)
        return ahead

    def owes(self, request: Request, limit: int, now: float) -> bool:
        """Whether this newcomer's tenant or route is below its share, with few enough waiters to add one."""
        share = self.share_of(request, now)
        if not self.mixed or self.favoured >= MANY + limit:
            return False
        return any(
            each.ledger.is_behind(each, now) and each.holds - each.running < limit + FEW for each in share
        )

    def victim_for(self, newcomer: W, newest_first: bool) -> W | None:
        """Who makes way in a full queue: of the waiters that are worth less, the last to be served.

        In the lowest tier, the longest line makes way for a shorter one.
        """
        lowest, request = min(self._ranks), newcomer.request
        if lowest > rank(newcomer):
            return None
        peers = self._ranks[lowest]
        if lowest % 2 and (longest := self._longest[lowest // 2]).size:
            own = self.share_of(request, self._now)[1]
            peers = longest.waiters[least := min(longest.waiters)]
            is_longer = longest.size > own.holds - own.running + (not newcomer.favoured)
            if lowest == rank(newcomer) and not is_longer and least >= worth(request):
                return None
        elif lowest == rank(newcomer):
            return None
        return next(iter(peers) if newest_first else reversed(peers))

    def tickets(self) -> list[W]:
        return [waiter for peers in self._ranks.values() for waiter in peers]


def _discard(groups: dict[K, OrderedDict[W, None]], key: K, waiter: W) -> None:
    del groups[key][waiter]
    if not groups[key]:
        del groups[key]
