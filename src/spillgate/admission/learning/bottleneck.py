"""Routes that seem to wait for the same thing, under one shared limit: dip, hold, and dip again."""

from math import sqrt

from spillgate.admission.lane import Lane
from spillgate.admission.learning.cohort import Sample, read
from spillgate.admission.learning.dip import Dip, Verdict
from spillgate.admission.learning.estimate import Baseline
from spillgate.admission.learning.hold import GAIN, Hold
from spillgate.admission.learning.watch import RAMP_GROWTH, Watch
from spillgate.admission.limit import HARD_CAP, Basis

CLEAN = 0.85  # of the knee: a baseline measured with more in flight may itself be congested
DEEP, SHALLOW = 0.55, 0.75  # of the knee: the dips that measure a doubtful baseline, and a trusted one again
PLUNGE = 0.25  # of the last dip: the next, when requests fail and so hide their latency
RECHECK = 400  # service times between measurements of a trusted baseline
CALM = 30  # service times below the limit, after which the routes are let go
SURE = 2.5  # standard errors


class Bottleneck:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.members: list[Watch] = []
        self.evidence = ""  # for the latest change of the limit
        self.allowance: float | None = None  # set when it is over: the room that its routes may have
        self.next_review = 0.0
        self._phase: Dip | Hold | None = None
        self._unit = Baseline()
        self._knee: float | None = None  # the last that was held
        self._first_crowd = 0
        self._next_dip = 0.0

    def add(self, watch: Watch, now: float) -> None:
        """A new member brings its own backlog, so the experiment starts again."""
        self.members.append(watch)
        self._knee = None
        self._first_crowd = self.lane.in_flight
        self._dip(GAIN, sum(member.busy for member in self.members), now)
        slow = f"latency is {watch.slowdown:.1f}x its baseline"
        self.evidence = "most callers got no answer" if watch.lossy else slow
        self._apply()

    def begin(self, sample: Sample, now: float) -> None:
        if isinstance(self._phase, Dip):
            self._phase.begin(sample)
        elif self._phase is not None:
            self._phase.note_in_flight(self.lane.in_flight - 1, now)

    def end(self, sample: Sample, now: float) -> None:
        assert self._phase is not None
        self._phase.end(sample, now)
        if isinstance(self._phase, Hold):
            self._phase.note_in_flight(self.lane.in_flight + 1, now)
        else:
            self._apply()

    def review(self, now: float) -> None:
        self.next_review = now + self._unit.service_time / 8
        phase = self._phase
        if isinstance(phase, Hold):
            self._review_hold(phase, now)
        elif phase is not None and (verdict := phase.review(now)):
            self._conclude(phase, verdict, now)
        self._apply()

    def _review_hold(self, hold: Hold, now: float) -> None:
        hold.note_in_flight(self.lane.in_flight, now)
        hold.review(now)
        self.evidence = f"latency is {hold.slowdown:.1f}x its baseline"
        knee = self._knee = hold.knee.mean
        doubtful = hold.doubtful or (hold.rounds and self._unit.crowd > max(1.2, CLEAN * knee))
        if now - hold.last_full > CALM * self._unit.service_time:
            self.allowance, self.evidence = 0, "demand has stayed below the limit"
        elif self.lane.in_flight >= hold.limit and (doubtful or now > self._next_dip):
            self._first_crowd = self.lane.in_flight
            self._dip(DEEP if doubtful and not hold.doubtful else SHALLOW, knee, now)
            self.evidence += "; measuring the baseline again"

    def _apply(self) -> None:
        assert self._phase is not None
        self.lane.limit.value = min(HARD_CAP, self._phase.limit)

    def _weigh(self) -> None:
        """Take the members' baselines together, each by its share of the requests."""
        rates = [max(watch.throughput, 0.01 / watch.baseline.service_time) for watch in self.members]
        total = sum(rates)
        time = variance = weight = crowd = 0.0
        for rate, watch in zip(rates, self.members, strict=True):
            time += rate / total * watch.baseline.service_time
            variance += rate / total * watch.baseline.spread**2
            weight += watch.baseline.weight
            crowd += watch.baseline.crowd - 1
        self._unit = Baseline(time / (1 + variance / 4), weight, sqrt(variance), crowd + 1)
        self.lane.service_time = time

    def _dip(self, aim: float, busy: float, now: float) -> None:
        self._weigh()
        recent = sorted((sample for watch in self.members for sample in watch.recent), key=lambda s: s.started)
        before = recent[-self._unit.samples_wanted :]
        self._phase = Dip(aim, busy, self.lane.in_flight, before, self._unit, now)

    def _conclude(self, dip: Dip, verdict: Verdict, now: float) -> None:
        reading = dip.reading
        if reading.count:
            self.evidence = f"at {reading.crowd:.0f} in flight, latency is {reading.slowdown:.1f}x its baseline"
        if verdict is Verdict.STUCK:
            self._hold(self.lane.in_flight / 2, now)
        elif verdict is Verdict.LOSSY and dip.target > 1:
            self._dip(PLUNGE, dip.target, now)
        elif verdict is Verdict.LOSSY:  # a cut that does not help is undone
            self._rebase(dip, now)
            self.allowance = self._first_crowd
            for watch in self.members:
                watch.ignore_losses_until = now + CALM * self._unit.service_time
        elif verdict is Verdict.FLAT and self._knee is None:
            self._rebase(dip, now)
            self.allowance = RAMP_GROWTH * self._first_crowd
        elif self._knee is None and dip.target > dip.busy and reading.slowdown > 1:
            self._hold(dip.busy, now)  # this dip stayed past the knee, and tells nothing of the baseline
        else:
            self._hold(max(self._knee or 0, dip.busy) * self._rebase(dip, now), now)

    def _rebase(self, dip: Dip, now: float) -> float:
        """Let the dip's latency correct the baselines. Returns the factor by which they moved."""
        before, pooled = self._unit.service_time, dip.reading
        slowdown, share = pooled.slowdown, 1 / len(self.members)
        changed = abs(self._unit.surprise(slowdown, pooled.count)) > SURE
        for watch in self.members:
            baseline = watch.baseline
            own = read([sample for sample in dip.cohort if sample.baseline is baseline], now)
            crowd = 1 + (pooled.crowd - 1) * share
            baseline.weight = 0 if changed else min(baseline.weight, 10 * pooled.count * share)
            if own.count >= min(pooled.count, baseline.samples_wanted / 2):
                baseline.learn(own.latency, own.spread if own.mature else None, crowd, own.count)
            else:
                baseline.learn(baseline.mean * slowdown, None, crowd, pooled.count * share)
            baseline.crowd = min(baseline.crowd, crowd)
        self._weigh()
        return self._unit.service_time / before

    def _hold(self, knee: float, now: float) -> None:
        self._phase = Hold(knee, self._unit, now)
        self.lane.limit.basis = Basis.PROVEN
        self._next_dip = now + RECHECK * self._unit.service_time
        for watch in self.members:
            watch.acquit(0, now)
