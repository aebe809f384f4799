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

# A server's *doubt* is how many times its count of calls in flight is doubled: a doubt of 3 makes 2 calls
# count as 16. These are what a loss adds, what a success takes off, and the most that it can reach.
LOSS, SUCCESS, MOST_DOUBT = 2, 1, 8
CALLS_TO_FADE = 100  # calls, to any server, that take 1 off the doubt
QUICKEST_FADE, SLOWEST_FADE = 1.0, 10.0  # the least and most seconds that taking 1 off may last
# The most seconds for which a server goes last after turning a call away. It can be short, since a call that
# is turned away again just goes on to another server.
LONGEST_REST = 1.0


class Backend:
    def __init__(self) -> None:
        self.in_flight = 0
        self.rests_until = -inf
        self.doubt = 0.0  # as last judged; `Balancer._doubt` applies the fading
        self.judged_at, self.judged_after = 0.0, 0  # the time and the balancer's count of calls then


S = TypeVar("S", bound=Backend)


class Balancer(Generic[S]):
    def __init__(self, servers: Sequence[S]) -> None:
        self.servers = list(servers)
        self._calls = 0

    def order(self, now: float) -> list[S]:
        """The servers in the order to try for the next call: most room first. Equals take turns."""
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
        """Record that a call to the server ended in an error, or that its caller gave up waiting."""
        self._judge(server, LOSS, now)

    def turned_away(self, server: S, hint: float | None, now: float) -> None:
        """Put a server last for a moment, because it refused a call or could not be reached."""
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
