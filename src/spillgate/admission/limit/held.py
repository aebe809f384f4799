"""The value of a limit, from when it is set until it is let go.

It follows one law, as TCP Vegas does: the gain, times throughput, times the baseline. Where the queue is in
sight and explains all of the delay, the knee need not be inferred: it is those in flight less those waiting.
The rest of this module is for when the baseline is wrong, and the law alone would cut for ever.

For example, 200 requests a second at a baseline of 50 ms is a knee of 10, and a limit of 1.5 * 10 + 0.5.
"""

from math import exp, hypot, inf, log, sqrt

from spillgate.admission.limit.dips import DEPTH, SOON, SOONEST, Dips
from spillgate.admission.limit.readings import Reading, Sight, Window, enough
from spillgate.admission.limit.timing import UNSURE

GAIN = 1.5  # the limit over the knee, and so the latency over the baseline
SPARE = 0.5  # slots on top, which pull the shares of several processes towards each other
MOST_LOSS = 0.15  # of admitted work, beyond the usual: the loss at which the gain has fallen to 1
PRECISION = 0.12  # the standard error at which a cohort moves the limit half of the way
SQUEEZED = 0.6  # a limit under this share of the last confirmed one should have lowered the latency
LEAST_KEPT = 0.85  # a limit on streams may fall to this share of its recent average, or by 1 if that is more
SETTLING = 4  # latencies over which that average is taken
DEEP_CUT, RELIEF = 3, 2.2  # with a real queue, cutting in-flight work 3-fold lowers latency over 2.2-fold


def room_for(knee: float, sight: Sight | None = None) -> float:
    """How many requests a limit lets wait inside the service."""
    return (GAIN - 1) * knee + SPARE if sight is None or sight.room is None else sight.room


class HeldLimit:
    def __init__(self, reading: Reading, knee: float, sight: Sight | None = None) -> None:
        self.limit = knee + room_for(knee, sight)
        self.in_sight = sight is not None  # the limit follows a queue in sight, and not the law
        self._seen_knee, self._saw_at = knee, reading.now
        self._settled = self.limit  # for streams: the recent average of the limit
        self._has_streams = sight is not None and sight.pace is not None
        self._waiting_share = (self.limit - knee) / self.limit if sight else 0.0  # of those in flight, lately
        was_calm = reading.usual.age > SOON / 2 and reading.usual.busy < 0.8 * knee
        self._began_in_flood = reading.usual.age < 2 * SOON and not was_calm
        self.dips = Dips(reading, new_in_sight=self.in_sight and self._began_in_flood)
        self.slowdown = GAIN  # of the latest cohorts
        self._began = reading.now
        self.last_busy = reading.now  # when the limit was last nearly reached
        self.last_pressed = reading.now  # when the backlog was last growing, or empty
        self.drained = False  # true once the work that was in flight beyond the limit has ended
        # A tentative limit comes from a baseline of few requests, and no cohort has confirmed it yet.
        self.tentative = self.dips.unsure and not self.in_sight
        # Whether a dip may start: an unsure baseline needs a cohort before each.
        self.measured = not self.tentative
        # True while the limit doubles with each cohort, as the first baseline was too low.
        self.doubling = False
        self.extra = 0  # slots lent on top of the limit to admit a probe; see `keep_a_trickle`
        self._pile = reading.in_flight  # requests in flight when the limit began
        self._timed = 0  # requests measured so far, in cohorts under this limit
        self._confirmed = self.limit  # the limit when the baseline was last confirmed
        self._loss = reading.usual.loss  # of admitted work, lately
        self._last_full = reading.now
        self._probes = 0  # requests let in, one after another, while the lane stood full
        self._unhelped = 0  # cohorts in a row that a deep cut left as slow as before
        self._last_slowdown, self._last_routes = 0.0, 0  # as of the last call of `_doubt_the_baseline`

    @property
    def knee(self) -> float:
        """The slots that do useful work."""
        return max(self._seen_knee, 1.0) if self.in_sight else max(self.limit - SPARE, SPARE) / GAIN

    @property
    def is_slow(self) -> bool:
        return self.slowdown > 1.3 * self.dips.unloaded

    def latency(self, reading: Reading) -> float:
        """The seconds that a request takes at present: the usual service time times the slowdown."""
        return reading.usual.service_time * self.slowdown

    def rescale(self) -> None:
        """The routes' baselines have been multiplied by `dips.unloaded`, so slowdowns start from 1 again."""
        self.slowdown /= self.dips.unloaded
        self._last_slowdown /= self.dips.unloaded
        self.dips.rescale()

    def observe(self, reading: Reading) -> None:
        if not reading.cohort.complete:
            self.slowdown = max(self.slowdown, reading.cohort.slowdown)
        nearly_full = self.limit if self.in_sight else 0.8 * self.limit + 1
        if reading.pressed or reading.in_flight + reading.queued > nearly_full:
            self.last_busy = reading.now
        if reading.queued or reading.in_flight >= round(self.limit):
            self._last_full = reading.now
        if reading.pressed or not reading.queued:
            self.last_pressed = reading.now

    def see(self, reading: Reading, sight: Sight) -> None:
        """Move the limit towards the knee that `sight` shows. Unless `in_sight`, this can only lower it."""
        elapsed, self._saw_at, in_flight = reading.now - self._saw_at, reading.now, reading.in_flight
        weight = min(0.5, elapsed / self.latency(reading))
        self._waiting_share += (sight.waiting / max(1, in_flight) - self._waiting_share) * weight
        knee = max(0.0, (self.limit if abs(in_flight - self.limit) < 1.5 else in_flight) - sight.waiting)
        if sight.waiting or knee > self._seen_knee:
            self._seen_knee += (knee - self._seen_knee) * weight
        room = room_for(knee, sight)
        change = knee + room - self.limit
        if not (sight.waiting > room if change < 0 else self.in_sight):
            return
        if sight.pace is None:
            self.limit = max(1.0, self.limit + change * weight)
            return
        # A limit on streams has little room past the knee, so it would rise slowly. The further it is above
        # its recent average, the faster it rises.
        self._settled += (self.limit - self._settled) * weight / SETTLING
        speed = max(1.0, self.limit - self._settled) if change > 0 else 1.0
        self.limit += change * min(0.5, elapsed / sight.pace) * speed
        self.limit = max(1.0, self.limit, min(LEAST_KEPT * self._settled, self._settled - 1))

    def wants_a_dip(self, reading: Reading) -> bool:
        """Whether a dip would be useful. For a learned limit: if it is nearly reached, or latency is high.

        With the queue in sight, a dip can only reveal a second queue, whose wait was learned as part of the
        baseline. So it is made only while shedding, on routes that started in the flood.
        """
        if not self.in_sight:
            return reading.now - self.last_busy < self.latency(reading) or self.is_slow
        return (
            reading.shedding
            and self._began_in_flood
            and reading.now - self._began > SOON * self.latency(reading)
        )

    def limit_in_a_dip(self, reading: Reading) -> float:
        """The limit during a dip. It may be deep only if there is a backlog.

        Streams in sight are held at their knee, where a shallow dip is enough to clear the queue.
        """
        is_deep = (reading.pressed or reading.queued) and not (self.in_sight and self._has_streams)
        return (self.dips.depth if is_deep else DEPTH) * (GAIN * self.knee if self.in_sight else self.limit)

    def was_needless(self, reading: Reading) -> bool:
        """Whether a deep cut has left requests nearly as slow as before, so that they were in no queue."""
        cut = self._pile / max(self.limit, 1.0)
        return (
            reading.cohort.complete
            and cut > DEEP_CUT
            and self._is_unrelieved(reading, min(RELIEF, sqrt(cut)))
        )

    def hides_a_queue(self, reading: Reading) -> bool:
        """Whether a pool in sight is far wider than what it leads to, as 100 connections to 20 slots.

        Its first cohort would take many latencies to say so. Throughput says it sooner: it has not fallen, as
        it would in a stall, and yet it explains only a third of the pool's holders.
        """
        is_new = self.in_sight and not (self._timed or self._has_streams)
        has_settled = reading.now > self._began + 2 * reading.usual.service_time and reading.usual.busy > 0
        useful = reading.busy * self.dips.unloaded
        return is_new and has_settled and 0.8 * reading.usual.busy < useful < self._seen_knee / (2 * GAIN)

    def drain(self, reading: Reading) -> None:
        """Note whether the pile has drained, that is, in-flight work has fallen to the limit.

        Until then no request shows the latency under the limit, so a learned limit is set from throughput.
        """
        if reading.now > self._began + self.latency(reading) and not self.in_sight:
            knee = max(reading.busy, min(reading.usual.busy, self.knee))
            self.limit = self._confirmed = GAIN * knee + SPARE
        self.drained = reading.in_flight <= self.limit + 1

    def next_cohort(self, reading: Reading) -> Window:
        """Choose the next requests to measure. Unless doubling, they begin after half a latency."""
        now, latency = reading.now, self.latency(reading)
        fewest = enough(reading.usual.spread, 8, 12 if self.tentative or self.doubling else 32)
        if self.doubling:
            return Window(now, now + latency / 2, fewest)
        return Window(now + latency / 2, now + latency / 2 + latency, fewest)

    def keep_a_trickle(self, reading: Reading) -> None:
        """If no request has started for a while, lend `extra` slots to admit a fresh one as a probe.

        Only fresh work can show that a stalled service is back. The gap between probes grows by a latency
        each time, up to a bound. There is no bound while the pile is slowly being served, or the probes of
        many processes would keep refilling it.
        """
        latency = reading.usual.service_time * min(self.slowdown, 2 * GAIN * self.dips.unloaded)
        longest = max(3 * (1 + reading.usual.spread**2) * latency, 1.0)
        if reading.last_served > self._began and not self.drained:
            longest = inf
        if reading.now - reading.last_start > min((1 + self._probes) * latency, longest):
            beyond = max(0, reading.in_flight - round(self.limit))
            self.extra = beyond + 1 + self.drained * int(self.limit / 2)
        elif self.drained and reading.in_flight < self.limit:
            self.extra = self._probes = 0
        elif self.extra:
            self.extra, self._probes = 0, self._probes + 1

    def learn(self, reading: Reading, window: Window) -> bool:
        """Take in a cohort that ran under the limit. Returns whether the limit has proved too low."""
        cohort, dips, self.measured = reading.cohort, self.dips, True
        self._loss += (cohort.loss - self._loss) * min(0.5, max(cohort.count, 4) / 64)
        if not cohort.count:
            return False
        slowdown, error = max(cohort.slowdown, 1e-3), reading.usual.spread / sqrt(cohort.count)
        if self._goes_by_sight(reading, slowdown, error):
            return False
        binds = self._last_full >= window.start  # whether the limit was reached since the cohort began
        if not self.doubling and self._is_unrelieved(reading, RELIEF):
            dips.suppose(slowdown, cohort.count)
            self.doubling = True
        if self.doubling and binds and slowdown < GAIN * dips.unloaded * exp(error / 2):
            self.limit = self._confirmed = 2 * self.limit
            self.slowdown = slowdown
            return True
        self.doubling = self.tentative = False
        self._timed += cohort.count
        trust = self._follow_the_law(reading, slowdown, error, binds)
        raised = self._doubt_the_baseline(reading, slowdown, error)
        self.slowdown *= (slowdown / self.slowdown) ** max(trust, 0.3)
        if not 0.5 < self.limit / self._confirmed < 2:
            dips.hurry(SOONEST if self.slowdown > 2 * dips.unloaded else SOON)
        return raised

    def learn_from_dip(self, reading: Reading) -> bool:
        """Take in a cohort that ran in a dip. Returns whether the baseline rose by over `GAIN` times."""
        cohort, before = reading.cohort, self.dips.unloaded
        error = reading.usual.spread / sqrt(cohort.count)
        if self.in_sight and cohort.slowdown * exp(2 * error) < self.slowdown * (
            1 - self._waiting_share
        ) / sqrt(GAIN):
            self.in_sight = False  # fewer holders of the pool were quicker, so a second queue is behind it
        squeezed = self.limit < SQUEEZED * self._confirmed
        confirms = self.dips.learn(cohort, reading.usual.spread, self.slowdown, squeezed)
        self._confirmed *= (self.limit / self._confirmed) ** confirms
        if self._unhelped or cohort.slowdown > 2 * GAIN * before:
            self._doubt_the_baseline(reading, max(cohort.slowdown, 1e-3), error)
        if raised := self.dips.unloaded > GAIN * before:
            self.limit = max(self.limit, self._confirmed)
        return raised

    def _goes_by_sight(self, reading: Reading, slowdown: float, error: float) -> bool:
        """Decide whether the limit follows the queue in sight or the law. Sets and returns `in_sight`.

        The queue in sight explains the delay if the requests that hold the pool's slots run near their
        baseline. If they are slow too, the pool may be full only because the database behind it is.
        """
        dips, usual = self.dips, reading.usual
        is_fresh = self._saw_at > reading.now - self.latency(reading)
        if not (self.in_sight or (is_fresh and self._waiting_share > 0.01)):
            return False
        # Two estimates of the holders' slowdown, of which the lower is taken. The first is too high where
        # work is of two lengths, and the second while throughput is rising.
        holders = min(slowdown * (1 - self._waiting_share), self._seen_knee / (reading.busy or 1e-9))
        doubt = hypot(error, usual.spread / sqrt(max(1.0, usual.weight)) if dips.unsure else 0.0)
        # Leaving `in_sight` takes stronger evidence than returning to it, so that noise does not flip it.
        is_all = holders < (GAIN * exp(2 * doubt) if self.in_sight else sqrt(GAIN)) * dips.unloaded
        harmless = self._loss - dips.loss < MOST_LOSS / (1 if self.in_sight else 4)
        if is_all and dips.unsure:
            dips.correct(max(holders, 1e-3), reading.cohort.count)
        self.in_sight = harmless and (is_all or (self.in_sight and not reading.shedding))
        if self.in_sight:
            self.doubling = self.tentative = False
            self._timed += reading.cohort.count
            self.slowdown, self._confirmed = sqrt(self.slowdown * slowdown), self.limit
        return self.in_sight

    def _is_unrelieved(self, reading: Reading, relief: float) -> bool:
        """Whether requests are still late under a new limit, and not `relief` times quicker than the pile.

        If so, the first baseline must be too low.
        """
        return self._timed < 2 * UNSURE and reading.cohort.slowdown > max(2.0, reading.pile_slowdown / relief)

    def _follow_the_law(self, reading: Reading, slowdown: float, error: float, binds: bool) -> float:
        """Move the limit towards gain * throughput * baseline.

        By Little's law, throughput times the baseline is the limit over the slowdown. So a limit of 20 with a
        slowdown of 2 has a knee of 10, and moves towards 15. A noisy cohort moves it only part of the way.
        Returns the trust in the cohort, from 0 to 1.
        """
        unloaded = self.dips.unloaded
        gain = GAIN - (GAIN - 1) * min(1.0, max(0.0, self._loss - self.dips.loss) / MOST_LOSS)
        factor = gain * unloaded / slowdown
        trust = 1.0 if abs(log(factor)) > 3 * error else PRECISION**2 / (PRECISION**2 + error**2)
        # Where long requests hold most slots, a cohort of short ones ends before a raise shows its effect.
        ratio = min(1.0, reading.usual.service_time / (reading.longest or 1e-9))
        most = 1 + ratio / 2 + 1.5 * ratio**2
        step = max(0.5, min(most, factor + SPARE * (gain - 1) / (GAIN - 1) / self.limit))
        step **= trust if step < 1 or slowdown > unloaded else sqrt(trust)
        if step < 1 or binds:
            useful = reading.busy * unloaded * (1 + gain) / 2 if factor > 0.5 else 0.0
            self.limit = max(1.0, min(self.limit, max(useful, reading.in_flight / 2)), self.limit * step)
        return trust

    def _doubt_the_baseline(self, reading: Reading, slowdown: float, error: float) -> bool:
        """Raise the baseline if cuts do not help, as when a dependency has slowed. Returns whether it did.

        If latency stays high and level for two cohorts despite deep cuts, it is taken as nearly normal until
        a dip can tell. Not if it keeps growing, or more routes keep turning late: then others are filling the
        queue.
        """
        dips = self.dips
        excess = slowdown / GAIN / dips.unloaded
        cut = excess > 2 or dips.unsure or (self.limit < 1.5 and excess > exp(2 * error))
        level = excess > 1 and (not self._unhelped or abs(log(slowdown / self._last_slowdown)) < error + 0.2)
        level &= reading.routes <= 1.1 * self._last_routes
        self._unhelped = self._unhelped + 1 if cut and level else int(cut and excess > 1)
        self._last_slowdown, self._last_routes = slowdown, reading.routes
        if self._unhelped < 2:
            # Far quicker than the baseline even under load, so the baseline is too high.
            if slowdown * exp(3 * error) < dips.unloaded / GAIN:
                dips.suppose(slowdown * exp(error), reading.cohort.count)
            return False
        lower = min(slowdown, self.slowdown)
        dips.suppose(lower / 1.2, reading.cohort.count)
        self.limit = max(self.limit, SQUEEZED * self._confirmed, reading.usual.busy * lower)
        self._unhelped = 0
        return True
