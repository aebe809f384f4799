"""Keeps a bottleneck a little past its knee.

By Little's law, throughput X at the baseline service time S fills X * S slots. Past the knee that is the
knee itself; below it, it is the limit. So a limit of gain * X * S settles at gain times the knee from
either side.

The gain rises while lifts pay, which mends a baseline that is too low and suits a batching server, whose
knee is soft. It falls while callers give up on admitted work.
"""

from spillgate.admission.learning.baseline import Baseline
from spillgate.admission.learning.cohort import Sample
from spillgate.admission.learning.estimate import Estimate
from spillgate.admission.learning.lift import Lift
from spillgate.admission.learning.round import Round

GAIN, LEAST_GAIN, BACK_OFF = 1.5, 1.1, 0.85
SHORTEST_ROUND, LONGEST_ROUND = 3, 15  # service times
SURE = 3.0  # standard errors
MEMORY = 10  # rounds
FIRST_ROUNDS = 2  # before the first lift
COLLAPSE = 0.7  # a knee that falls to this share of the first calls for a new experiment


class Hold:
    def __init__(self, knee: float, unit: Baseline, now: float) -> None:
        self.knee = Estimate(max(1.0, knee), unit.samples_wanted / 2, unit.spread)
        self.slowdown = 1.0
        self.saturated = 0  # rounds in a row in which the limit was reached, and had no reason to grow
        self.doubtful = False  # the knee no longer explains what is seen
        self.gained: float | None = None  # the share of throughput that the last lift added
        self.began = self.last_full = now
        self._unit = unit
        self._gain = GAIN
        self._first_knee = self.knee.mean
        self._rounds = 0  # in which the limit was reached
        self._round = Round(now + unit.service_time)
        self._last_round = now
        self._lift = Lift(unit.spread)
        self._lifting = False
        self._lift_gap = self._next_lift = FIRST_ROUNDS

    @property
    def limit(self) -> int:
        limit = max(1, round(self._gain * self.knee.mean))
        return Lift.above(limit) if self._lifting else limit

    def note_in_flight(self, in_flight: int, now: float) -> None:
        limit = self.limit
        if in_flight > 1.2 * limit + 1:  # still draining
            self._round = Round(now + min(self.slowdown, SHORTEST_ROUND) * self._unit.service_time)
        self._round.note_in_flight(in_flight, now)
        if in_flight >= limit:
            self.last_full = now

    def end(self, sample: Sample, now: float) -> None:
        self._round.end(sample, now)

    def review(self, turnover: float, now: float) -> bool:
        """True when a round has ended. `turnover` is the time in which tenants take turns."""
        done, time = self._round, max(turnover, self._unit.service_time * max(1.0, self._gain / GAIN))
        if now - self._last_round > 4 * LONGEST_ROUND * time:  # old work will not drain
            self.doubtful = True
        count, overdue = done.reading.count, done.length > LONGEST_ROUND * time
        if done.length < SHORTEST_ROUND * time or (count < self._unit.samples_wanted and not overdue):
            return False
        if not count:
            self._lifting, self.saturated, self.doubtful = False, 0, self.last_full > done.began
        elif not self._lifting:
            self._learn(done)
        elif not self._judge_lift(done, overdue):
            return False
        # Let a changed limit take effect before measuring it.
        moved = abs(self.limit - done.crowd) > 0.2 * self.limit
        self._round = Round(now + moved * min(self.slowdown, SHORTEST_ROUND) * time)
        self._last_round = now
        return True

    def _learn(self, done: Round) -> None:
        knee, limit, full = self.knee, self.limit, self.last_full > done.began
        was_low = knee.mean < COLLAPSE * self._first_knee
        self.slowdown = done.reading.slowdown
        # Less work at a low latency only means less demand, which says nothing about the knee.
        if done.useful > knee.mean or (done.crowd > 0.8 * limit and self.slowdown > self._gain):
            changed = abs(knee.surprise(done.useful / knee.mean, done.reading.count)) > SURE
            knee.weight = 0 if changed else min(knee.weight, MEMORY * done.reading.count)
            knee.blend(done.useful, done.reading.count)
        self._rounds += full
        if self._rounds <= FIRST_ROUNDS:
            self._first_knee = max(self._first_knee, knee.mean)
        collapsed = knee.mean < self._first_knee * (COLLAPSE if was_low else COLLAPSE**2)
        self.doubtful = full and (collapsed or (done.reading.lossy and self._gain == LEAST_GAIN))
        steady = full and not self.doubtful and (self.limit <= limit or self.slowdown > 1.3)
        self.saturated = self.saturated + 1 if steady else 0
        if full and done.late:
            self._gain = max(LEAST_GAIN, self._gain * BACK_OFF)
            self._next_lift = self._rounds + 4 * self._lift_gap
        elif steady and done.busy > 0:
            self._lift.note_steady(done)
            self._lifting = self._rounds >= self._next_lift and done.crowd > 0.9 * self.limit

    def _judge_lift(self, done: Round, overdue: bool) -> bool:
        """False while it is too early to tell."""
        merit = -1.0 if done.late else self._lift.merit(done)
        if abs(merit) < 1 and not overdue:
            return False
        self.gained = 0.0
        if merit > (
            0.5 if self.slowdown < 2 * GAIN else 2
        ):  # the slower it is already, the more proof it takes
            self.gained = max(0.0, done.useful / self.knee.mean - 1)
            self._gain = max(self._gain, self.limit / done.useful)
            self.knee.mean, self.knee.weight = done.useful, done.reading.count
            self.slowdown = done.reading.slowdown
            self._lift_gap = 1
        else:
            self._lift_gap = (8 if merit <= -1 else 2) * max(FIRST_ROUNDS, self._lift_gap)
        self._lifting = False
        self._next_lift = self._rounds + self._lift_gap
        return True
