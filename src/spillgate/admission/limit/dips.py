"""What the baseline is while a limit holds, and when to measure it again.

Under a limit the routes' own baselines stand still, since every request then waits a little. Work may get
cheaper or dearer meanwhile, and a process that started in a flood has never seen it without a queue. So now
and then the limit is nearly halved, and the slowdown that remains is taken as the new normal.

That only works if all processes that fill the queue dip together. They do so without talking, at multiples
of a power of two seconds on the wall clock. All see about the same latency, and so choose about the same
period; where two periods differ, the longer is a multiple of the shorter.
"""

from math import ceil, exp, log, log2, sqrt

from spillgate.admission.limit.readings import Reading
from spillgate.admission.limit.timing import UNSURE, Measure

# The share of the limit that a dip keeps: usually, and if the baseline may be far too high.
DEPTH, DEEP = 0.55, 0.3
SOONEST, SOON, LATEST = 4, 16, 128  # latencies between dips
DRIFT = 0.1  # the fraction by which the baseline may well have moved from one dip to the next


class Dips:
    def __init__(self, reading: Reading, *, new_in_sight: bool) -> None:
        usual = reading.usual
        # The slowdown with no queue. The first guess leans high: too low costs goodput, too high only
        # latency.
        self.unloaded = (
            min(1.3, exp(1.5 * usual.spread / sqrt(max(1.0, usual.weight)))) if usual.age > SOON else 1.0
        )
        # A process that started in the flood saw no surge, and learned its baseline behind the queue.
        joined = usual.age < 2 * SOON and not reading.surged
        self.depth = DEEP if joined or new_in_sight or usual.weight < UNSURE else DEPTH
        self.loss = usual.loss  # the share of admitted work that is lost with no queue
        # Requests behind `unloaded`: with old ones discounted, and in all.
        self._weight = self._known = usual.weight
        self._higher: float | None = None  # the last dip's slowdown, if it was above `unloaded`
        self._lean = 0.0  # the recent average of log(a dip's slowdown / `unloaded`)
        # Log(`unloaded` / its lowest value); dipping without the other processes can raise it.
        self._raised = 0.0
        self._wall = reading.wall
        trust = min(usual.weight, 2 * usual.age) if reading.surged else 2 * SOONEST
        self._spacing: float = SOONEST if new_in_sight else min(SOON, max(SOONEST, trust))

    @property
    def unsure(self) -> bool:
        """Whether the baseline rests on so few requests that it may be far too low."""
        return self._known < UNSURE

    def is_due(self, wall: float, latency: float) -> bool:
        """Whether a shared instant has just passed. Call it at every review."""
        period = 2.0 ** ceil(log2(self._spacing * latency))
        before, self._wall = self._wall, wall
        return wall // period != before // period and wall % period < 2 * latency

    def rescale(self) -> None:
        """The routes' baselines have been multiplied by `unloaded`."""
        self.unloaded, self._higher = 1.0, self._higher and self._higher / self.unloaded

    def hurry(self, spacing: float) -> None:
        """Bring dips to at most `spacing` latencies apart, before rounding up to a power of two seconds."""
        self._spacing = min(self._spacing, spacing)

    def correct(self, slowdown: float, count: int) -> None:
        """Set the slowdown with no queue, as measured on `count` requests."""
        self.unloaded, self._weight, self._known = slowdown, count, self._known + count

    def suppose(self, slowdown: float, count: int) -> None:
        """Take a slowdown as normal until a dip says otherwise."""
        self._raised = max(0.0, self._raised + log(slowdown / self.unloaded))
        self.depth = DEEP if self._raised > log(2) else self.depth
        self.correct(slowdown, count)
        self.hurry(2 * SOONEST)

    def learn(self, cohort: Measure, spread: float, held: float, squeezed: bool) -> float:
        """Update `unloaded` from a dip's cohort. Returns how far that confirms the baseline, from 0 to 1.

        `held` is the slowdown before the dip. A lower baseline is believed at once. A higher one takes two
        dips, as this process may have dipped alone while others kept the queue full.

        Only dips at the longest spacing are sure to be shared by all processes. So a more frequent dip that
        brought little relief is ignored, unless the baseline rests on few requests or the limit is
        `squeezed`: cut far below its confirmed value, as it would be under a baseline that is far too low.
        """
        unrelieved = cohort.slowdown > max(sqrt(held * self.unloaded), self.unloaded * (1 + 2 * DRIFT))
        if unrelieved and not squeezed and self._spacing < LATEST and self._known >= 2 * UNSURE:
            self._spacing = min(LATEST, 2 * self._spacing)
            return 0.0
        slowdown = max(cohort.slowdown, min(self.unloaded, held) * self.depth / 2)  # no cut explains more
        noise = max(0.03, spread) ** 2 / cohort.count
        # A small sample of a long tail usually reads low, so adjust it upwards. The adjustment may take it
        # past `unloaded` only while the baseline rests on few requests.
        likely = slowdown * exp(min(1.0, spread) * sqrt(noise) / 2)
        slowdown = likely if self._known < 2 * UNSURE else max(slowdown, min(self.unloaded, likely))
        doubt = spread**2 / max(1.0, self._weight) + DRIFT**2
        gap = log(slowdown / self.unloaded)
        # Dips that keep erring the same way are no noise.
        doubt += max(0.0, gap * self._lean) / 2
        self._lean += (gap - self._lean) / 2
        surprise = log(slowdown / self.unloaded) / sqrt(noise + doubt)
        earlier, self._higher = self._higher, slowdown if surprise > 0 else None
        change = log(
            min(slowdown, earlier or self.unloaded) / self.unloaded
            if surprise > 0
            else slowdown / self.unloaded
        )
        trust = 1.0 if abs(change) > 3 * sqrt(noise + doubt) else doubt / (doubt + noise)
        self.unloaded *= exp(change * trust)
        self._raised = max(0.0, self._raised + change * trust)
        self._weight = self._weight * (1 - trust) + cohort.count
        self._known += cohort.count
        self.loss += (cohort.loss - self.loss) * cohort.count / (cohort.count + 32)
        # A shallow dip may leave part of the queue. If dips keep reading low, dip deeper to find the rest.
        too_high = max(gap, self._lean) < -1.2 * DRIFT
        self.depth = DEEP if too_high or self._raised > log(2) else DEPTH
        if abs(surprise) > 1.5 or too_high:
            self.hurry(SOONEST if surprise < -3 else SOON)
            return 0.0
        self._spacing = min(LATEST, 2 * self._spacing)
        return trust
