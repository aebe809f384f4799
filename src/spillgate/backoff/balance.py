"""Which of several equivalent servers has the most room.

That is the one with the fewest calls in flight. The count alone would favour a server that fails at once,
and would keep feeding one that others have flooded. So each call that a server loses multiplies its count by
four, and each that it serves halves that factor. The factor also fades, by half for every 100 calls to any
server. A server that loses everything therefore gets about one call in 200, which shows when it is back.

No server is ever ruled out. The order only says which to try first.
"""

from collections.abc import Sequence
from math import inf
from typing import Generic, TypeVar

LOSS, SUCCESS, MOST_DOUBT = 2, 1, 8  # doublings of a server's count
CALLS_TO_FADE = 100  # that take one doubling away,
QUICKEST_FADE, SLOWEST_FADE = 1.0, 10.0  # in no fewer and no more seconds than these
LONGEST_REST = 1.0  # seconds: trying again costs no call, since that goes on to another server


class Backend:
    def __init__(self) -> None:
        self.in_flight = 0
        self.rests_until = -inf
        self.doubt = 0.0  # doublings,
        self.judged_at, self.judged_after = 0.0, 0  # as of this time and this number of calls


S = TypeVar("S", bound=Backend)


class Balancer(Generic[S]):
    def __init__(self, servers: Sequence[S]) -> None:
        self.servers = list(servers)
        self._calls = 0

    def order(self, now: float) -> list[S]:
        """For the next call, with the most room first. Equals take turns."""
        if len(self.servers) == 1:
            return self.servers.copy()
        self._calls += 1
        turn = self._calls % len(self.servers)
        return sorted(
            self.servers[turn:] + self.servers[:turn],
            key=lambda each: (now < each.rests_until, (each.in_flight + 1) * 2 ** self._doubt(each, now)),
        )

    def served(self, server: S, now: float) -> None:
        if server.doubt:
            self._judge(server, -SUCCESS, now)

    def lost(self, server: S, now: float) -> None:
        """Its caller got an error, or gave up waiting."""
        self._judge(server, LOSS, now)

    def turned_away(self, server: S, hint: float | None, now: float) -> None:
        """It refused a call or could not be reached, so it goes last for a moment."""
        server.rests_until = now + min(LONGEST_REST, hint or LONGEST_REST)

    def _doubt(self, server: S, now: float) -> float:
        if not server.doubt:
            return 0.0
        elapsed, calls = now - server.judged_at, self._calls - server.judged_after
        faded = min(elapsed / QUICKEST_FADE, max(elapsed / SLOWEST_FADE, calls / CALLS_TO_FADE))
        return max(0.0, server.doubt - faded)

    def _judge(self, server: S, change: int, now: float) -> None:
        server.doubt = min(MOST_DOUBT, max(0.0, self._doubt(server, now) + change))
        server.judged_at, server.judged_after = now, self._calls
