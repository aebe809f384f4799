"""What running work is expected to cost, since the bill comes only at its end.

Each route has a usual cost of each resource, learned from all tenants. Until it has one, a request may cost
anything. Each is then counted as a quarter of the burst, so a tenant has at most four running on that route,
and the rest wait for the first bill. That guess is never charged, and holds back no other route.
"""

from bisect import insort
from dataclasses import dataclass, field
from operator import attrgetter
from typing import Generic, TypeVar

from spillgate.admission.policy import MOST_IDLE
from spillgate.admission.request import Request, Waiter
from spillgate.recent import Recent

SMOOTHING = 1 / 8
GUESS = 1 / 4  # of the burst: the assumed cost of a request whose route has no usual cost yet
FREE = 4  # answers that cost nothing, after which a route is taken to be free

W = TypeVar("W", bound=Waiter)


def next_price_check(waited: float) -> float:
    """Seconds until a request that waits for a bill should ask again."""
    return min(1.0, max(0.02, waited / 8))


@dataclass(slots=True, eq=False)
class Reservation:
    """What one piece of work has reserved from its tenant's quotas, and been billed, by resource."""

    route: str
    reserved: dict[str, float] = field(default_factory=dict)  # set aside, and not billed yet
    billed: dict[str, float] = field(default_factory=dict)
    unpriced: set[str] = field(default_factory=set)  # where the route had no usual cost
    closed: bool = True
    # By resource: [charged by the handler, counted by our client].
    tokens: dict[str, list[float]] | None = None

    def not_yet_billed(self, resource: str, amount: float, counted: bool) -> float:
        """Add `amount` to the handler's or our client's sum, and return how much more to bill.

        Both may report the same tokens, so only the larger sum is billed: 100 counted and then 120 charged
        bill 100 and then 20.
        """
        self.tokens = self.tokens or {}
        sums = self.tokens.setdefault(resource, [0.0, 0.0])
        before = max(sums)
        sums[counted] += amount
        return max(sums) - before


class Prices:
    def __init__(self) -> None:
        self._usual = Recent[tuple[float, int]](MOST_IDLE)  # with how many requests it rests on

    def usual(self, route: str, resource: str) -> float | None:
        usual, count = self._usual.find((route, resource)) or (0.0, 0)
        return usual if usual or count >= FREE else None

    def learn(self, route: str, resource: str, amount: float, *, late: bool = False) -> float:
        """Returns the new usual cost. A `late` amount belongs to work that was counted already."""
        usual, count = self._usual.find((route, resource)) or (0.0, 0)
        first_bill = amount > 0 and not usual  # which shows more than any free answer
        count = 1 if first_bill else max(1, count + (not late))
        usual += (amount if late else amount - usual) * max(SMOOTHING, 1 / count)
        self._usual.note((route, resource), (usual, count))
        return usual


def _key(request: Request) -> tuple[str | None, str, str]:
    return request.tenant, request.lane, request.route


class QuotaLines(Generic[W]):
    """Requests that wait for their tenant's quota, in the order in which they came: one line a route."""

    def __init__(self) -> None:
        self._lines: dict[tuple[str | None, str, str], list[W]] = {}

    def add(self, waiter: W) -> None:
        insort(self._lines.setdefault(_key(waiter.request), []), waiter, key=attrgetter("since"))

    def remove(self, waiter: W) -> None:
        line = self._lines[_key(waiter.request)]
        line.remove(waiter)
        if not line:
            del self._lines[_key(waiter.request)]

    def first(self, request: Request) -> W | None:
        """The oldest waiter of the line that this request is in, or would join."""
        line = self._lines.get(_key(request)) if self._lines else None
        return line[0] if line else None
