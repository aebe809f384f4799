"""Keeps a bottleneck a little past its knee.

By Little's law, throughput X at the baseline service time S fills X * S slots. Past the knee that is the
knee itself; below it, it is the limit. So a limit of gain * X * S settles at gain times the knee from
either side.

That rests on the baseline, which may be too low, and on a sharp knee, which a batching server lacks. So now
and then a *lift* tries a higher limit, and the gain grows for as long as throughput follows.
"""

from math import log

from spillgate.admission.learning.cohort import Sample
from spillgate.admission.learning.estimate import Baseline, Estimate, error
from spillgate.admission.learning.round import Round

GAIN = 1.5
LEAST_GAIN = 1.1
LATE = 0.1  # the share of callers that may give up on admitted work
ROUND = (3, 15)  # service times
SURE = 3.0  # standard errors
MEMORY = 10  # rounds
COLLAPSE = 0.7  # a knee that falls to this share of the proven one calls for a new experiment
LIFT = 1.4
WORTHWHILE = 0.25  # the least gain in throughput, for each gain in concurrency, that a lift must bring
FIRST_LIFT = 2  # rounds


class Hold:
    def __init__(self, knee: float, unit: Baseline, now: float) -> None:
        self.knee = Estimate(max(1.0, knee), unit.samples_wanted / 2, unit.spread)
        self.slowdown = 1.0
        self.rounds = 0  # in which the limit was reached
        self.saturated = 0  # rounds in a row in which the limit was reached, and had no reason to grow
        self.doubtful = False
        self.last_full = self._last_round = now
        self._gain = GAIN
        self._low = 0
        self._unit = unit
        self._proven = self.knee.mean
        self._round = Round(now + unit.service_time)
        self._steady = Estimate()  # throughput at the present limit, in slots
        self._steady_crowd = self._steady_slowdown = 0.0
        self._lifting = False
        self._lift_gap = self._next_lift = FIRST_LIFT

    @property
    def limit(self) -> int:
        limit = max(1, round(self._gain * self.knee.mean))
        return max(limit + 1, round(limit * LIFT)) if self._lifting else limit

    def note_in_flight(self, in_flight: int, now: float) -> None:
        if in_flight > 1.2 * self.limit + 1:  # still draining
            self._round = Round(now + min(self.slowdown, ROUND[0]) * self._unit.service_time)
        self._round.note_in_flight(in_flight, now)
        if in_flight >= self.limit:
            self.last_full = now

    def end(self, sample: Sample, now: float) -> None:
        self._round.end(sample, now)

    def review(self, now: float) -> bool:
        """True when a round has ended."""
        if now - self._last_round > 4 * ROUND[1] * self._unit.service_time:  # old work will not drain
            self.doubtful = True
        done, time = self._round, self._unit.service_time * max(1.0, self._gain / GAIN)
        count, overdue = done.reading.count, done.length > ROUND[1] * time
        if done.length < ROUND[0] * time or (count < self._unit.samples_wanted and not overdue):
            return False
        if self._lifting and count:
            if not self._judge_lift(done, overdue):
                return False
        else:
            self._learn(done)
        self._last_round = now
        # Let a changed limit take effect before measuring it.
        settling = self.slowdown * time if abs(self.limit - done.crowd) > 0.2 * self.limit else 0
        self._round = Round(now + min(settling, ROUND[0] * time))
        return True

    def _learn(self, done: Round) -> None:
        knee, reading, full = self.knee, done.reading, self.last_full > done.began
        self._lifting = False
        limit = self.limit
        self.rounds += full
        if reading.count:
            self.slowdown = reading.slowdown
            # With latency low, less work only means less demand, which says nothing about the knee.
            if done.useful > knee.mean or (
                done.crowd > 0.8 * limit and self.slowdown > self._gain and done.useful > 0
            ):
                _follow(knee, done.useful, reading.count)
        if self.rounds <= FIRST_LIFT:
            self._proven = max(self._proven, knee.mean)
        self._low = (
            self._low + 1 + (knee.mean < COLLAPSE**2 * self._proven)
            if knee.mean < COLLAPSE * self._proven
            else 0
        )
        self.doubtful = full and (
            not reading.count or (reading.lossy and self._gain == LEAST_GAIN) or self._low >= 2
        )
        self.saturated = (
            self.saturated + 1
            if full and (self.limit <= limit or self.slowdown > 1.3) and not self.doubtful
            else 0
        )
        late = full and reading.lost > max(1, LATE * reading.count)
        if late:  # callers will not wait as long as this gain makes them
            self._gain = max(LEAST_GAIN, self._gain * 0.85)
            self._next_lift = self.rounds + 4 * self._lift_gap
        if self.saturated and done.busy > 0:
            if abs(done.crowd - self._steady_crowd) > 0.15 * done.crowd:
                self._steady.weight = 0
            self._steady.blend(done.busy, reading.count)
            self._steady_crowd += (done.crowd - self._steady_crowd) * reading.count / self._steady.weight
            self._steady_slowdown += (
                (self.slowdown - self._steady_slowdown) * reading.count / self._steady.weight
            )
            self._lifting = self.rounds >= self._next_lift and done.crowd > 0.9 * self.limit

    def _judge_lift(self, done: Round, overdue: bool) -> bool:
        """False while it is too early to tell."""
        more = log(max(1.1, done.crowd / self._steady_crowd))
        # Counts come in waves and latencies have outliers, so both measures must agree.
        by_count = log(max(0.01, done.busy / self._steady.mean))
        by_latency = more - log(done.reading.slowdown / self._steady_slowdown)
        surplus = min(by_count, by_latency) - WORTHWHILE * more
        noise = error(min(1.0, self._unit.spread), done.reading.count, self._steady.weight, drift=False)
        late = done.reading.lost > max(1, LATE * done.reading.count)
        if surplus > (0 if overdue else noise) and not late:
            self._gain = max(self._gain, self.limit / done.useful)
            self.knee.replace(done.useful, done.reading.count)
            self.slowdown = done.reading.slowdown
            self._lift_gap = 1
        elif overdue or late or surplus < -noise:
            self._lift_gap = (2 if overdue else 8) * max(2, self._lift_gap)
        else:
            return False
        self._lifting = False
        self._next_lift = self.rounds + self._lift_gap
        return True


def _follow(estimate: Estimate, value: float, count: int) -> None:
    if abs(estimate.surprise(value / estimate.mean, count)) > SURE:
        estimate.replace(value, count)
    else:
        estimate.weight = min(estimate.weight, MEMORY * count)
        estimate.blend(value, count)
