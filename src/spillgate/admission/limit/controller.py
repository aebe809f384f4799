"""Decides the limit of routes that seem to wait for one thing. It takes readings, and returns steps.

    OPEN  --all late, demand surged-->  HOLD      HOLD  --a shared instant----------->  DIP
    OPEN  --most are late------------>  WATCH     DIP   --its cohort has ended------->  HOLD
    WATCH --all late, demand surged-->  HOLD      HOLD  --fresh requests overtake---->  WATCH
    WATCH --backlog keeps growing---->  HOLD      HOLD  --calm, or stalled and steady>  OPEN
    WATCH --callers give up---------->  HOLD      any   --a queue is seen directly--->  HOLD
    WATCH --recovered, or level------>  OPEN

Nothing that leads to HOLD needs a cut to have any effect, so it works on each of many processes that fill
one queue. A held limit follows one law, as TCP Vegas does: the gain, times throughput, times the baseline.
"""

from dataclasses import dataclass
from enum import Enum
from math import exp, inf, log, sqrt
from typing import NamedTuple

from spillgate.admission.limit.dips import SOON, SOONEST, Dips
from spillgate.admission.limit.readings import ALREADY_LATE, NOTHING, Reading, Window

GAIN = 1.5  # the limit over the knee, and so the latency over the baseline
SPARE = 0.5  # slots on top, which pull the shares of several processes towards each other
MOST_LOSS = 0.15  # of admitted work, beyond the usual: the loss at which the gain has fallen to 1
PRECISION = 0.12  # the standard error at which a cohort moves the limit half of the way
GROWN = 1.5  # how much the backlog and the latency must both grow, to show a bottleneck
SMALL = 8  # requests in flight: so few are no backlog
STEADY_DEMAND = 1.6  # how much further the latency must, if demand has not risen
LEVEL = 12  # latencies in which they do not, after which the service is only slower
LEAVING = 0.3  # the share of late requests whose callers give up, when waiting for more signs is pointless
SQUEEZED = 0.6  # of the last confirmed limit: a cut this deep should have lowered the latency
MOST_MISTAKES = 2  # limits that are let go as needless, after which only a growing backlog sets another
CALM = 16  # latencies with room to spare, after which the limit ends
STALL = 4  # latencies in which nothing ends


class State(Enum):
    OPEN = "open"
    WATCH = "watch"
    HOLD = "hold"
    DIP = "dip"


class Step(NamedTuple):
    state: State
    limit: int | None  # None for no limit
    reason: str
    mistaken: bool = False  # the limit until now has proved too low


class Reference(NamedTuple):
    """How things stood when the first late requests had ended."""

    at: float
    quick_end: float
    backlog: int
    rough: bool  # it is from requests that were chosen for being late, and so may be too high


@dataclass(slots=True)
class Held:
    """What lasts from the start of a limit to its end."""

    limit: float
    confirmed: float  # the limit when the baseline was last confirmed
    dips: Dips
    loss: float  # of admitted work, lately
    last_busy: float  # when the limit was last nearly reached,
    last_full: float  # and when it was reached
    last_pressed: float  # when the backlog was last growing, or empty
    drained: bool = False  # the work that was in flight beyond the limit has ended
    measured: bool = True  # false while an unsure baseline has had no cohort since the last dip
    probes: int = 0  # requests let in, one after another, while the lane stood full
    extra: int = 0  # slots that make room for the next of them
    unhelped: int = 0  # cohorts in a row that a deep cut left as slow as before
    last_slowdown: float = 0.0
    routes: int = 0  # at the last of them


class Controller:
    def __init__(self, *, enforcing: bool) -> None:
        """Unless it is `enforcing`, its limit binds nothing, so no dip can be made."""
        self.step = Step(State.OPEN, None, "")
        self.window = NOTHING
        self.unloaded = 1.0  # the slowdown with no queue, by which the routes' baselines are wrong
        self.reference: Reference | None = None
        self._enforcing = enforcing
        self._entered = 0.0  # when the present state began
        self._slowdown = GAIN  # of the latest cohorts
        self._mistakes = 0
        self._held: Held

    @property
    def knee(self) -> float:
        """Under a limit: the slots that do useful work."""
        return max(self._held.limit - SPARE, SPARE) / GAIN

    def review(self, reading: Reading) -> Step:
        match self.step.state:
            case State.OPEN | State.WATCH if reading.waiting_inside:
                knee = float(reading.in_flight - reading.waiting_inside)
                step = self._begin_holding(
                    reading, knee, f"{reading.waiting_inside} requests wait in a queue"
                )
            case State.OPEN | State.WATCH if not reading.late:
                step = Step(State.OPEN, None, "requests are on time again")
            case State.WATCH | State.HOLD if reading.hits_outweigh and not self._may_be_cheaper(reading):
                step = self._let_go(reading, "most of what a limit would refuse waits for nothing")
            case State.OPEN | State.WATCH if reading.all_late and self._mistakes < MOST_MISTAKES:
                knee = max(reading.busy, reading.usual.busy)
                step = self._begin_holding(reading, knee, "demand rose, and every request is late")
            case State.OPEN:
                self.window, step = ALREADY_LATE, Step(State.WATCH, None, "most requests are late")
            case State.WATCH:
                step = self._watch(reading)
            case State.HOLD:
                step = self._end_of_hold(reading) or self._hold(reading)
            case State.DIP:
                step = self._dip(reading)
        if step.state is not self.step.state:
            self._entered = reading.now
        if step.limit is not None:
            self.unloaded = self._held.dips.unloaded
        self.step = step._replace(mistaken=False) if step.mistaken else step
        return step

    def rescale(self) -> None:
        """The routes' baselines have been multiplied by `unloaded`, so slowdowns start from 1 again."""
        self._slowdown /= self.unloaded
        self._held.last_slowdown /= self.unloaded
        self._held.dips.rescale()
        self.unloaded = 1.0

    def _latency(self, reading: Reading) -> float:
        return reading.usual.service_time * self._slowdown

    def _measure(self, reading: Reading, delay: float, length: float, fewest: int) -> None:
        self.window = Window(reading.now + delay, reading.now + delay + length, fewest)

    def _watch(self, reading: Reading) -> Step:
        """A slower dependency gives a backlog that levels off. A bottleneck gives one that keeps growing."""
        now, cohort, first = reading.now, reading.cohort, self.reference
        error = exp(reading.usual.spread * sqrt(3 / max(1, cohort.count)))
        # In a stall nothing ends, and no limit would help. With long polls, fresh requests are not slow.
        if cohort.quick_end > 2 and reading.served > 1:
            if reading.leaving > LEAVING and self._mistakes < MOST_MISTAKES:
                knee = max(reading.busy, reading.usual.busy / 2)
                return self._begin_holding(reading, knee, "requests are late, and callers give up")
            factor = max(GROWN, error) * (1 if reading.demand_rose and not self._mistakes else STEADY_DEMAND)
            slower = first and reading.last_end > first.at and cohort.quick_end > factor * first.quick_end
            if (
                first
                and slower
                and reading.in_flight > max(SMALL, GROWN * first.backlog + sqrt(first.backlog))
            ):
                return self._begin_holding(reading, reading.busy, "the backlog keeps growing")
        level = first is not None and now - first.at > LEVEL * self._latency(reading)
        if level and cohort.complete and cohort.served:
            self.unloaded = max(1.0, cohort.slowdown)
            return Step(State.OPEN, None, "it is slower, but its backlog is level")
        if cohort.complete or (cohort.quick_end_known and not level):
            self._slowdown = max(cohort.quick_end, cohort.slowdown) or self._slowdown
            if not cohort.served:  # an outage
                self.reference = None
            elif first is None or cohort.quick_end * (1 if first.rough else GROWN * error) < first.quick_end:
                self.reference = Reference(
                    now, cohort.quick_end, reading.in_flight, self.window is ALREADY_LATE
                )
            elif first.rough:
                self.reference = first._replace(rough=False)
            self._watch_next_cohort(reading)
        return self.step

    def _watch_next_cohort(self, reading: Reading) -> None:
        usual = reading.usual
        self._measure(reading, 0.0, usual.service_time * (1 + usual.spread), _enough(usual.spread, 6, 16))

    def _begin_holding(self, reading: Reading, knee: float, reason: str) -> Step:
        limit, now = GAIN * knee + SPARE, reading.now
        self._held = Held(limit, limit, Dips(reading), reading.usual.loss, now, now, now)
        self._slowdown, self.window = GAIN, NOTHING
        return self._holding(reason)

    def _holding(self, reason: str, mistaken: bool = False) -> Step:
        return Step(State.HOLD, max(1, round(self._held.limit)) + self._held.extra, reason, mistaken)

    def _end_of_hold(self, reading: Reading) -> Step | None:
        now, cohort, held = reading.now, reading.cohort, self._held
        if not cohort.complete:
            self._slowdown = max(self._slowdown, cohort.slowdown)
        if reading.pressed or reading.in_flight + reading.queued > 0.8 * held.limit + 1:
            held.last_busy = now
        if reading.queued or reading.in_flight >= round(held.limit):
            held.last_full = now
        if reading.pressed or not reading.queued:
            held.last_pressed = now
        latency = self._latency(reading)
        # While latency is high others may be filling the queue, and they need this process to dip with them.
        if now - held.last_busy > CALM * latency and not self._is_slow():
            return Step(State.OPEN, None, "demand has stayed below the limit")
        if now - max(reading.last_end, held.last_pressed) > STALL * latency * max(1.0, 4 / held.limit):
            return Step(State.OPEN, None, "nothing ends, and the backlog is not growing")
        two_speeds = reading.overtaken or (cohort.left_out > 0.4 and cohort.quick_end < GAIN * self.unloaded)
        if two_speeds and self._mistakes <= MOST_MISTAKES:
            self._mistakes += 1
            return self._let_go(reading, "fresh requests pass the slow ones, so those are in no queue")
        return None

    def _may_be_cheaper(self, reading: Reading) -> bool:
        """Work that has become far quicker looks like cache hits too, until the baseline has followed it."""
        cohort = reading.cohort
        return self.step.state is State.HOLD and not (cohort.complete and cohort.slowdown > self.unloaded / 2)

    def _let_go(self, reading: Reading, reason: str) -> Step:
        self.reference, self.unloaded = None, 1.0
        self._watch_next_cohort(reading)
        return Step(State.WATCH, None, reason, self.step.limit is not None)

    def _is_slow(self) -> bool:
        return self._slowdown > 1.3 * self.unloaded

    def _hold(self, reading: Reading) -> Step:
        now, held, latency = reading.now, self._held, self._latency(reading)
        self._keep_a_trickle(reading)
        due = held.dips.is_due(reading.wall, latency) and self._enforcing
        if not held.drained:
            # No request shows the latency under the limit yet, but throughput shows the knee.
            if now > self._entered + latency:
                knee = max(reading.busy, min(reading.usual.busy, self.knee))
                held.limit = held.confirmed = GAIN * knee + SPARE
            if reading.in_flight <= held.limit + 1:
                held.drained = True
                self._hold_next_cohort(reading)
        elif due and held.measured and (now - held.last_busy < latency or self._is_slow()):
            held.extra, held.drained, held.measured, self.window = 0, False, not held.dips.unsure, NOTHING
            return Step(
                State.DIP, max(1, int(held.limit * held.dips.depth + 0.4)), "measuring the baseline again"
            )
        elif reading.cohort.complete:
            mistaken, held.measured = self._follow_the_law(reading), True
            self._hold_next_cohort(reading)
            return self._holding(f"latency is {self._slowdown / self.unloaded:.1f}x its baseline", mistaken)
        return self._holding(self.step.reason)

    def _hold_next_cohort(self, reading: Reading) -> None:
        latency = self._latency(reading)
        self._measure(reading, latency / 2, latency, _enough(reading.usual.spread, 8, 32))

    def _keep_a_trickle(self, reading: Reading) -> None:
        """Only fresh work can show that the service is back. It comes ever less often, up to a bound.

        There is no bound while a pile is slowly being served, or many processes' probes would keep it up.
        """
        held, latency = self._held, reading.usual.service_time * min(self._slowdown, 2 * GAIN * self.unloaded)
        longest = max(3 * (1 + reading.usual.spread**2) * latency, 1.0)
        if reading.last_served > self._entered and not held.drained:
            longest = inf
        if reading.now - reading.last_start > min((1 + held.probes) * latency, longest):
            held.extra = (
                max(0, reading.in_flight - round(held.limit)) + 1 + held.drained * int(held.limit / 2)
            )
        elif held.drained and reading.in_flight < held.limit:
            held.extra = held.probes = 0
        elif held.extra:
            held.extra, held.probes = 0, held.probes + 1

    def _follow_the_law(self, reading: Reading) -> bool:
        """By Little's law, throughput times the baseline is the limit over the slowdown.

        Returns whether the baseline had to be raised.
        """
        cohort, held, dips = reading.cohort, self._held, self._held.dips
        held.loss += (cohort.loss - held.loss) * min(0.5, max(cohort.count, 4) / 64)
        if not cohort.count:
            return False
        gain = GAIN - (GAIN - 1) * min(1.0, max(0.0, held.loss - dips.loss) / MOST_LOSS)
        slowdown, error = max(cohort.slowdown, 1e-3), reading.usual.spread / sqrt(cohort.count)
        factor = gain * dips.unloaded / slowdown
        trust = 1.0 if abs(log(factor)) > 3 * error else PRECISION**2 / (PRECISION**2 + error**2)
        # Where long requests hold most slots, a cohort of short ones ends before a raise shows its effect.
        ratio = min(1.0, reading.usual.service_time / (reading.longest or 1e-9))
        most = 1 + ratio / 2 + 1.5 * ratio**2
        step = max(0.5, min(most, factor + SPARE * (gain - 1) / (GAIN - 1) / held.limit))
        step **= trust if step < 1 or slowdown > dips.unloaded else sqrt(trust)
        if step < 1 or held.last_full >= self.window.start:
            useful = reading.busy * dips.unloaded * (1 + gain) / 2 if factor > 0.5 else 0.0
            held.limit = max(1.0, min(held.limit, max(useful, reading.in_flight / 2)), held.limit * step)
        raised = self._doubt_the_baseline(reading, slowdown, error)
        self._slowdown *= (slowdown / self._slowdown) ** max(trust, 0.3)
        if not 0.5 < held.limit / held.confirmed < 2:
            dips.hurry(SOONEST if self._slowdown > 2 * dips.unloaded else SOON)
        return raised

    def _doubt_the_baseline(self, reading: Reading, slowdown: float, error: float) -> bool:
        """A dependency may have slowed down, and the law would then cut for ever.

        Latency that stays level through a deep cut is taken as nearly normal, until a shared dip can tell.
        Not if it keeps growing, or more routes keep turning late: then others are filling the queue.
        """
        held, dips = self._held, self._held.dips
        excess = slowdown / GAIN / dips.unloaded
        cut = excess > 2 or dips.unsure or (held.limit < 1.5 and excess > exp(2 * error))
        level = excess > 1 and (not held.unhelped or abs(log(slowdown / held.last_slowdown)) < error + 0.2)
        level &= reading.routes <= 1.1 * held.routes
        held.unhelped = held.unhelped + 1 if cut and level else int(cut and excess > 1)
        held.last_slowdown, held.routes = slowdown, reading.routes
        if held.unhelped < 2:
            if slowdown * exp(3 * error) < dips.unloaded / GAIN:  # under load, it can only have been too high
                dips.suppose(slowdown * exp(error), reading.cohort.count)
            return False
        lower = min(slowdown, self._slowdown)
        dips.suppose(lower / 1.2, reading.cohort.count)
        held.limit, held.unhelped = max(held.limit, SQUEEZED * held.confirmed, reading.usual.busy * lower), 0
        return True

    def _dip(self, reading: Reading) -> Step:
        """Wait for the cut to take effect, take a cohort, and restore the limit while that runs."""
        now, cohort, held, latency = reading.now, reading.cohort, self._held, self._latency(reading)
        limit, before = self.step.limit or 1, held.dips.unloaded
        stalled = (
            now - (reading.last_end if held.drained else self._entered + STALL * latency) > STALL * latency
        )
        if stalled or cohort.complete:
            held.drained = True
            if cohort.complete and cohort.count:
                confirms = held.dips.learn(cohort, reading.usual.spread, self._slowdown)
                held.confirmed *= (held.limit / held.confirmed) ** confirms
                if held.unhelped or cohort.slowdown > 2 * GAIN * before:
                    error = reading.usual.spread / sqrt(cohort.count)
                    self._doubt_the_baseline(reading, max(cohort.slowdown, 1e-3), error)
            if mistaken := held.dips.unloaded > GAIN * before:
                held.limit = max(held.limit, held.confirmed)
            self._hold_next_cohort(reading)
            usual = held.dips.unloaded * reading.usual.service_time
            return self._holding(f"with no queue, a request takes {usual:.3g} s", mistaken)
        if not held.drained and reading.in_flight <= limit and now >= self._entered + latency / 2:
            held.drained = True
            self._measure(reading, latency / 4, latency / GAIN, min(limit, 8))
        return self.step._replace(limit=max(1, round(held.limit))) if cohort.count else self.step


def _enough(spread: float, least: int, most: int) -> int:
    """How many requests give a standard error of a quarter."""
    return min(most, max(least, round((4 * spread) ** 2)))
