"""The states of routes that seem to wait for one thing. It takes readings, and returns a limit and a reason.

    OPEN  --all late, demand surged-->  HOLD      HOLD  --a shared instant----------->  DIP
    OPEN  --most are late------------>  WATCH     DIP   --its cohort has ended------->  HOLD
    WATCH --all late, demand surged-->  HOLD      HOLD  --fresh requests overtake---->  WATCH
    WATCH --backlog keeps growing---->  HOLD      HOLD  --idle, or stalled and steady>  OPEN
    WATCH --callers give up---------->  HOLD      HOLD  --a first baseline was wrong->  OPEN
    WATCH --recovered, or level------>  OPEN      HOLD  --a seen queue explains it---->  SEEN
    OPEN, WATCH --a flooded queue is in sight-->  SEEN  --what is behind it is slow-->  HOLD

SEEN dips and ends as HOLD does. Nothing that leads to either needs a cut to have any effect, so it works on
each of many processes that fill one queue. `trend` judges the backlog in WATCH, and `held` has the value of
the limit.
"""

from enum import Enum
from math import inf
from typing import NamedTuple

from spillgate.admission.limit.held import GAIN, HeldLimit
from spillgate.admission.limit.readings import ALREADY_LATE, NOTHING, Reading, Sight, Window
from spillgate.admission.limit.trend import Trend

LEAVING = 0.3  # the share of late requests whose callers give up, when waiting for more signs is pointless
MOST_MISTAKES = 2  # limits dropped as needless, after which only a growing backlog sets another
IDLE = 16  # latencies with room to spare, after which the limit ends
IDLE_IN_SIGHT = 4  # the same for a queue in sight: fewer, as a look can restore the limit at once
STALL = 4  # latencies in which no request ends, after which the service counts as stalled
IN_SIGHT = "the queue is in sight"


class State(Enum):
    OPEN = "open"
    WATCH = "watch"
    HOLD = "hold"
    SEEN = "seen"
    DIP = "dip"


class Decision(NamedTuple):
    state: State
    limit: int | None  # None for no limit
    reason: str
    mistaken: bool = False  # the limit until now has proved too low


class Controller:
    def __init__(self, *, enforcing: bool) -> None:
        """If `enforcing` is false, the limit holds no request back, so the controller makes no dips."""
        self.decision = Decision(State.OPEN, None, "")  # the latest decision
        self.window = NOTHING  # which requests the group should put in the next cohort
        self.unloaded = 1.0  # the slowdown with no queue: 2 means the baselines are half what they should be
        self.trend: Trend  # in WATCH
        self.held: HeldLimit  # in HOLD, SEEN and DIP
        self._enforcing = enforcing
        self._entered = 0.0  # when the present state began
        self._mistakes = 0

    @property
    def late_work_ends(self) -> bool:
        """Whether the state is WATCH and late requests are being served, as they are not in an outage."""
        return self.decision.state is State.WATCH and self.trend.reference is not None

    def review(self, reading: Reading) -> Decision:
        """Decide the next state and limit from one reading. The first case that matches wins."""
        sight = reading.sight
        match self.decision.state:
            case State.OPEN | State.WATCH | State.HOLD if (
                sight and sight.flooded and self._mistakes < MOST_MISTAKES
            ):
                decision = self._begin_holding(reading, reading.in_flight - sight.waiting, IN_SIGHT, sight)
            case State.OPEN | State.WATCH if not reading.late:
                decision = Decision(State.OPEN, None, "requests are on time again")
            case State.SEEN | State.DIP if sight and sight.refuted:
                decision = Decision(
                    State.OPEN, None, "first pieces are no sooner under a limit", mistaken=True
                )
            case State.WATCH | State.HOLD if reading.hits_outweigh and not self._may_be_cheaper(reading):
                decision = self._let_go(reading, "most of what a limit would refuse waits for nothing")
            case State.OPEN | State.WATCH if reading.all_late and self._mistakes < MOST_MISTAKES:
                knee = max(reading.busy, reading.usual.busy)
                decision = self._begin_holding(reading, knee, "demand rose, and every request is late")
            case State.OPEN:
                self.trend, self.window = Trend(reading, GAIN), ALREADY_LATE
                decision = Decision(State.WATCH, None, "most requests are late")
            case State.WATCH:
                decision = self._watch(reading)
            case State.SEEN if self.held.hides_a_queue(reading):
                decision = self._begin_holding(
                    reading, reading.busy, "what is behind the queue in sight is slow too"
                )
            case State.HOLD | State.SEEN:
                self.held.observe(reading)
                if sight is not None:
                    self.held.see(reading, sight)
                decision = self._end_of_hold(reading) or self._hold(reading)
            case State.DIP:
                decision = self._dip(reading)
        if decision.state is not self.decision.state:
            self._entered = reading.now
        if decision.limit is not None:
            self.unloaded = self.held.dips.unloaded
        self.decision = decision._replace(mistaken=False) if decision.mistaken else decision
        return decision

    def rescale(self) -> None:
        """Call after multiplying the routes' baselines by `unloaded`, which then returns to 1."""
        self.held.rescale()
        self.unloaded = 1.0

    def _watch(self, reading: Reading) -> Decision:
        """Decide in WATCH: set a limit, accept the slower pace as the baseline, or keep watching."""
        cohort, trend = reading.cohort, self.trend
        # Consider a limit only if even the quick requests are slow, which rules out long polls, and some are
        # served, which rules out a stall.
        if cohort.quick_end > 2 and reading.served > 1:
            if reading.leaving > LEAVING and self._mistakes < MOST_MISTAKES:
                knee = max(reading.busy, reading.usual.busy / 2)
                return self._begin_holding(reading, knee, "requests are late, and callers give up")
            if trend.keeps_growing(reading, reading.demand_rose and not self._mistakes):
                return self._begin_holding(reading, reading.busy, "the backlog keeps growing")
        level = trend.has_watched_long_enough(reading)
        if level and cohort.complete and cohort.served:
            self.unloaded = max(1.0, cohort.slowdown)
            return Decision(State.OPEN, None, "it is slower, but its backlog is level")
        if cohort.complete or (cohort.quick_end_known and not level):
            trend.learn(reading, self.window is ALREADY_LATE)
            self.window = trend.next_cohort(reading)
        return self.decision

    def _begin_holding(
        self, reading: Reading, knee: float, reason: str, sight: Sight | None = None
    ) -> Decision:
        self.held, self.window = HeldLimit(reading, knee, sight), NOTHING
        return self._holding(reason)

    def _holding(self, reason: str, mistaken: bool = False) -> Decision:
        state = State.SEEN if self.held.in_sight else State.HOLD
        return Decision(state, max(1, round(self.held.limit)) + self.held.extra, reason, mistaken)

    def _end_of_hold(self, reading: Reading) -> Decision | None:
        """Return the decision that ends the limit, or None if the limit should stay."""
        now, cohort, held, latency = reading.now, reading.cohort, self.held, self.held.latency(reading)
        if not held.in_sight and held.was_needless(reading):
            self.unloaded = cohort.slowdown
            return Decision(State.OPEN, None, "its first requests were quicker than most", mistaken=True)
        # While latency is high, spare room does not end a learned limit: other processes may be filling the
        # queue, and they need this one to dip with them.
        idle = IDLE_IN_SIGHT if held.in_sight else inf if held.is_slow else IDLE
        if now - held.last_busy > idle * latency:
            return Decision(State.OPEN, None, "demand has stayed below the limit")
        if now - max(reading.last_end, held.last_pressed) > STALL * latency * max(1.0, 4 / held.limit):
            return Decision(State.OPEN, None, "nothing ends, and the backlog is not growing")
        two_speeds = cohort.left_out > 0.4 and cohort.quick_end < GAIN * self.unloaded and not held.in_sight
        two_speeds |= reading.overtaken
        # Short work passes long work in a pool too, so a queue that has been seen outweighs this inference.
        if two_speeds and not reading.most_wait and self._mistakes <= MOST_MISTAKES:
            self._mistakes += 1
            return self._let_go(reading, "fresh requests pass the slow ones, so those are in no queue")
        return None

    def _may_be_cheaper(self, reading: Reading) -> bool:
        """Whether, in HOLD, what look like cache hits may be ordinary work that has become far quicker.

        True unless a complete cohort shows over half the latency that is expected with no queue.
        """
        cohort = reading.cohort
        return self.decision.state is State.HOLD and not (
            cohort.complete and cohort.slowdown > self.unloaded / 2
        )

    def _let_go(self, reading: Reading, reason: str) -> Decision:
        """Go to WATCH with a new trend. Any limit that this drops is reported as mistaken."""
        limited = self.decision.limit is not None
        self.trend, self.unloaded = Trend(reading, self.held.slowdown if limited else GAIN), 1.0
        self.window = self.trend.next_cohort(reading)
        return Decision(State.WATCH, None, reason, limited)

    def _hold(self, reading: Reading) -> Decision:
        """Keep the limit, and take its next step: let the pile drain, start a dip, or learn from a cohort."""
        held, latency = self.held, self.held.latency(reading)
        held.keep_a_trickle(reading)
        due = held.dips.is_due(reading.wall, latency) and self._enforcing
        if not held.drained:
            held.drain(reading)
            if held.drained:
                self.window = held.next_cohort(reading)
        elif held.wants_a_dip(reading) and due and held.measured and not held.doubling:
            held.extra, held.drained, held.measured, self.window = 0, False, not held.dips.unsure, NOTHING
            limit = held.limit_in_a_dip(reading)
            return Decision(State.DIP, max(1, int(limit + 0.4)), "measuring the baseline again")
        elif reading.cohort.complete:
            mistaken = held.learn(reading, self.window)
            self.window = held.next_cohort(reading)
            slow = f"latency is {held.slowdown / self.unloaded:.1f}x its baseline"
            return self._holding(IN_SIGHT if held.in_sight else slow, mistaken)
        return self._holding(self.decision.reason)

    def _dip(self, reading: Reading) -> Decision:
        """Wait for in-flight work to fall to the dip's limit, then measure a cohort.

        The full limit returns as soon as the cohort gives a first measure. The dip ends when the cohort is
        complete, or the service stalls.
        """
        now, cohort, held, latency = reading.now, reading.cohort, self.held, self.held.latency(reading)
        limit = self.decision.limit or 1
        last_progress = reading.last_end if held.drained else self._entered + STALL * latency
        if cohort.complete or now - last_progress > STALL * latency:
            mistaken = cohort.complete and cohort.count > 0 and held.learn_from_dip(reading)
            held.drained, self.window = True, held.next_cohort(reading)
            usual = held.dips.unloaded * reading.usual.service_time
            return self._holding(f"with no queue, a request takes {usual:.3g} s", mistaken)
        if not held.drained and reading.in_flight <= limit and now >= self._entered + latency / 2:
            start = now + latency / 4
            held.drained, self.window = True, Window(start, start + latency / GAIN, min(limit, 8))
        return self.decision._replace(limit=max(1, round(held.limit))) if cohort.count else self.decision
