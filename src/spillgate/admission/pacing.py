"""When the event loop may start another request.

The loop is a hidden queue. A handler that burns CPU without awaiting never shows more than one request
in flight; the backlog sits unread in sockets and in the kernel's accept queue, where nothing can refuse it.

So requests start at once only for a short while after the loop was last *caught up*, which means that a
few turns passed with no arrival. After that, newcomers are parked. Parking is cheap, so the loop soon reads
all that is waiting, and the backlog is then in our queue, in order of worth. Each time the loop catches up,
a few milliseconds' worth of parked requests are started.

No rule depends on how long a turn takes, as a busy background task makes every turn long.
"""

QUIET_TURNS = 3  # a new connection takes about this many turns to become a request
CALM_SLICE = 0.04  # seconds of starting requests at once, before looking for a backlog
BATCH = 0.005  # seconds of work started at a time while there is one
LONGEST_DRAIN = 0.04  # a loop that has not caught up in this time must get some work done all the same
SMOOTHING = 0.25


class Pacing:
    def __init__(self) -> None:
        self.watching = False  # whether the driver is calling `turn` on every turn of the loop
        self.cost = BATCH  # seconds that a request runs before its first await
        self._caught_up = 0.0
        self._draining_since = 0.0
        self._quiet_turns = 0
        self._batch = 1

    def must_park(self, now: float, parked: int, strict: bool) -> bool:
        """Call for each arrival."""
        self._quiet_turns = 0
        if not self.watching:
            self.watching = True
            self._caught_up = now
        if parked:
            return True
        self._draining_since = now
        return now - self._caught_up > (BATCH if strict else CALM_SLICE)

    def turn(self, now: float, parked: int) -> int:
        """How many parked requests to start on this turn."""
        self._quiet_turns += 1
        quiet = self._quiet_turns > QUIET_TURNS
        if not parked:
            self.watching = not quiet
            return 0
        drained_for = now - self._draining_since
        if not quiet and drained_for < LONGEST_DRAIN:
            return 0
        self._caught_up = now
        # Work gets at least as much of the loop as the draining took.
        affordable = int(max(BATCH, min(drained_for, LONGEST_DRAIN)) / self.cost)
        return max(1, min(affordable, 4 * self._batch))

    def note_batch(self, started: int, took: float, now: float) -> None:
        """`started` parked requests ran up to their first await in `took` seconds."""
        self._quiet_turns = 0
        self._draining_since = now
        if started:
            self._batch = max(started, self._batch // 2)
            self.cost += (max(1e-6, took / started) - self.cost) * min(1.0, SMOOTHING * started)
