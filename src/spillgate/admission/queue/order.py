"""The order in which waiters go. Every operation takes constant time."""

from collections import OrderedDict
from typing import Generic, TypeVar

from spillgate.admission.request import Request, Waiter
from spillgate.terms import Criticality

W = TypeVar("W", bound=Waiter)

RANKS_IN_TIER = 5
RESUMED = RANKS_IN_TIER * len(Criticality)


def rank(ticket: Waiter) -> int:
    """A waiter's rank; higher goes first. Work that has begun leads, and then tiers from the top.

    Within a tier, follow-ups go first, and first attempts before retries. Last come the waiters that were set
    aside when the tier was shed.
    """
    if ticket.begun:
        return RESUMED
    return RANKS_IN_TIER * ticket.request.criticality if ticket.set_aside else _worth(ticket.request)


def _worth(request: Request) -> int:
    return RANKS_IN_TIER * request.criticality + 2 * request.follow_up + (request.attempt <= 1) + 1


class Queue(Generic[W]):
    """Waiters by rank, and within a rank by arrival."""

    __slots__ = ("_ranks", "favoured", "size")

    def __init__(self) -> None:
        self._ranks: dict[int, OrderedDict[W, None]] = {}  # holds no empty rank
        self.size = self.favoured = 0

    def add(self, ticket: W) -> None:
        key = rank(ticket)
        if key not in self._ranks:
            self._ranks[key] = OrderedDict()
        self._ranks[key][ticket] = None
        self.size += 1
        self.favoured += ticket.favoured

    def remove(self, ticket: W) -> None:
        key = rank(ticket)
        peers = self._ranks[key]
        del peers[ticket]
        if not peers:
            del self._ranks[key]
        self.size -= 1
        self.favoured -= ticket.favoured

    def best(self) -> tuple[W, W]:
        """The oldest and the newest waiter of the highest rank."""
        peers = self._ranks[max(self._ranks)]
        return next(iter(peers)), next(reversed(peers))

    def worst(self) -> tuple[W, W]:
        """The oldest and the newest waiter of the lowest rank."""
        peers = self._ranks[min(self._ranks)]
        return next(iter(peers)), next(reversed(peers))

    def ahead_of(self, request: Request) -> int:
        """How many waiters rank at least as high as this newcomer."""
        floor = _worth(request)
        count = 0
        for key, peers in self._ranks.items():
            if key >= floor:
                count += len(peers)
        return count

    def owes(self, request: Request, limit: int, now: float) -> bool:
        """Whether this newcomer's tenant is below its share. Never, in a queue that knows no tenants."""
        return False

    def holds(self, request: Request) -> int:
        """How many permits and tickets this newcomer's tenant has. Only `FairQueue` counts them."""
        return 0

    def victim_for(self, newcomer: W, newest_first: bool) -> W | None:
        """Who makes way in a full queue: of the waiters that are worth less, the last to be served."""
        victim = self.worst()[not newest_first]
        return victim if rank(victim) < rank(newcomer) else None

    def tickets(self) -> list[W]:
        return [ticket for peers in self._ranks.values() for ticket in peers]
