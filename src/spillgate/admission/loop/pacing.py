"""When the event loop may start another request.

The loop is a hidden queue. A handler that burns CPU without awaiting never shows more than one request
in flight; the backlog sits unread in sockets and in the kernel's accept queue, where nothing can refuse it.

So requests start at once only for a short while after the loop was last *caught up*. After that, newcomers
are parked. Parking is cheap, so the loop soon reads all that is waiting, and the backlog is then in our
queue, in order of worth. Each time the loop catches up, a batch of parked requests is started: all of them
if that is quick, or else a few milliseconds' worth.

A *drain* is the time that the loop spends reading between two batches. A full drain ends after a few turns
with no arrival. uvloop accepts one connection a turn, so a backlog of connections shows as a *trickle* of one
or two arrivals a turn. A turn with several arrivals, or a long one with none, is no trickle and ends a drain
early. But a trickle can hide among other arrivals, so a full drain is still required every 0.1 to 4 s.

A busy background task makes every turn long, and may keep the loop from ever falling quiet. So a drain is
bounded in time, and batches are sized by what the requests themselves cost.
"""

from math import inf

QUIET_TURNS = 3  # a new connection takes about this many turns to become a request
SEVERAL = 3  # arrivals in one turn
LONG_TURN = 0.003  # seconds
LEAST_TRUST, MOST_TRUST = 0.1, 4.0  # seconds between full drains
TRICKLE = 20  # turns of a drain that bring a request or two, and so show a backlog of connections
BACKLOG_MEMORY = 1.0  # seconds for which such a backlog is expected again
CALM_SLICE = 0.04  # seconds of starting requests at once, before looking for a backlog
BATCH = 0.012  # seconds of work started at a time while there is a backlog
LONG_DRAIN = 0.04  # seconds, after which a drain ends on any turn that is not part of a trickle
LONGEST_DRAIN = 0.16  # seconds, after which any drain ends, so that some work gets done
CHEAP = 0.0004  # seconds: parking a request that costs less would nearly double its cost
GROWTH = 4  # times the last batch's size that the next may be; its requests may prove to cost more
SMOOTHING = 0.25


class Pacing:
    def __init__(self) -> None:
        self.watching = False  # whether the driver is calling `turn` on every turn of the loop
        self.cost = BATCH / 2  # seconds that a request runs before its first await
        self.cycle = 0.0  # seconds that the last drain took
        self.roomy = False  # the loop is slow to catch up, but not because of the requests
        self._slice = CALM_SLICE
        self._caught_up = self._fully_drained = self._draining_since = 0.0
        self._turn_began = self._last_at_quiet = 0.0
        self._trust = 1.0
        self._trickle = 0
        self._last_backlog = -inf  # when connections were last found piling up
        self._arrivals = 0  # in this turn
        self._drained = 0  # arrivals in this drain
        self._quiet_turns = 0
        self._batch = 1

    @property
    def trickling(self) -> bool:
        """Whether this drain has shown a backlog of connections, which only an idle loop can accept."""
        return self._trickle > 1

    def is_lone(self, now: float) -> bool:
        """Whether an arrival at a quiet loop comes so long after the last that quick work cannot pile up."""
        gap, self._last_at_quiet = now - self._last_at_quiet, now
        return gap > LONG_TURN

    def must_park(self, now: float, parked: int) -> bool:
        """Count an arrival, and return whether to park it. Call for each arrival."""
        self._arrivals += 1
        if not self.watching:
            self.watching = True
            self._caught_up = self._fully_drained = self._turn_began = now
        if parked:
            return True
        self._draining_since, self._drained, self._trickle = now, 0, 0
        return now - self._caught_up > self._slice

    def turn(self, now: float, parked: int, shedding: bool, more_to_accept: bool) -> int:
        """How many parked requests to start on this turn. Only some servers can tell `more_to_accept`."""
        arrivals, self._arrivals = self._arrivals, 0
        self._drained += arrivals
        self._quiet_turns = 0 if arrivals else self._quiet_turns + 1
        calm_slice = CALM_SLICE * (10 if self.cost < CHEAP else 1)
        # Work that begins cheaply is held by its own lane's limit. Parking it would only leave slots empty.
        hidden = self.cost >= CHEAP or now - self._last_backlog < BACKLOG_MEMORY
        self._slice = BATCH if shedding and hidden else calm_slice
        quiet = self._quiet_turns >= QUIET_TURNS
        took, self._turn_began = now - self._turn_began, now
        telling = (arrivals >= SEVERAL or (not arrivals and took > LONG_TURN)) and not more_to_accept
        if more_to_accept and now - self._caught_up > LEAST_TRUST:
            self._last_backlog = now
        read_all = telling and now - self._fully_drained < self._trust
        trickles = 0 < arrivals < SEVERAL or more_to_accept
        self._trickle += trickles
        if not parked:
            self.watching = not quiet
            self._caught_up = now if read_all else self._caught_up
            return 0
        drained_for = now - self._draining_since
        if quiet or drained_for > (LONGEST_DRAIN if trickles else LONG_DRAIN):
            self._fully_drained = now
            self._trust = LEAST_TRUST if self._trickle > TRICKLE else min(MOST_TRUST, 4 * self._trust)
            self._last_backlog = now if self._trickle > TRICKLE else self._last_backlog
        elif not read_all:
            return 0
        self._caught_up = now
        self.cycle = min(drained_for, LONGEST_DRAIN)
        self.roomy = drained_for > LONG_DRAIN and not arrivals and self._drained * self.cost < drained_for / 2
        if not shedding and parked * self.cost < calm_slice:
            return min(parked, 2 * GROWTH * self._batch)
        # Work gets at least as much of the loop as the draining took.
        affordable = int(max(BATCH, self.cycle) / self.cost)
        return max(1, min(affordable, GROWTH * self._batch))

    def note_batch(self, started: int, took: float, now: float) -> None:
        """`started` parked requests ran up to their first await in `took` seconds."""
        self._quiet_turns = self._drained = self._trickle = 0
        self._draining_since = self._turn_began = now
        if started:
            self._batch = max(started, self._batch // 2)
            self.cost += (max(1e-6, took / started) - self.cost) * min(1.0, SMOOTHING * started)
