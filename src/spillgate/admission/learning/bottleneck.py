"""Routes that seem to wait for the same thing, under one shared limit: dip, hold, and dip again."""

from collections.abc import Callable
from math import sqrt
from operator import attrgetter

from spillgate.admission.lane import Lane
from spillgate.admission.learning.cohort import Sample, read
from spillgate.admission.learning.dip import Dip, Verdict
from spillgate.admission.learning.estimate import SAMPLES, Baseline
from spillgate.admission.learning.hold import GAIN, Hold
from spillgate.admission.learning.watch import Watch
from spillgate.admission.limit import HARD_CAP, Basis

CUT = 3  # the first dip divides the concurrency by this
CLEAN = 0.85  # of the knee: a baseline measured with more in flight may itself be congested
DEEP, SHALLOW = 0.55, 0.75  # of the knee: the dips that measure a doubtful baseline, and a trusted one again
PLUNGE = 0.25  # of the last dip: the next, when requests fail and so hide their latency
RECHECK = 400  # service times between measurements of a trusted baseline
CALM = 30  # service times below the limit, after which the routes are let go
SATURATED = 1.15
SURE = 2.5
_started = attrgetter("started")  # standard errors


class Bottleneck:
    def __init__(self, lane: Lane, recruit: Callable[["Bottleneck", float], bool]) -> None:
        self._recruit = recruit
        self.lane = lane
        self.members: list[Watch] = []
        self.evidence = ""  # for the latest change of the limit
        self.allowance: float | None = None  # set when it is over: the room that its routes may have
        self.next_review = 0.0
        self._phase: Dip | Hold | None = None
        self._unit = Baseline()
        self._knee: float | None = None  # the last that was held
        self._first_crowd = 0
        self._tries = 0
        self._calm_crowd = 0.0
        self._next_dip = 0.0

    def add(self, watch: Watch, now: float) -> None:
        self.members.append(watch)
        slow = f"latency is {watch.slowdown:.1f}x its baseline"
        self.evidence = "most callers got no answer" if watch.lossy else slow
        self._weigh()
        if isinstance(self._phase, Hold):
            self._hold(self._phase.knee.mean + watch.busy, now)
        else:  # a new member brings its own backlog, so the experiment starts again
            self._knee, self._tries = None, 0
            self._first_crowd = self.lane.in_flight
            self._calm_crowd = self._unit.crowd - 1
            busy = sum(member.busy for member in self.members)
            self._dip(min(self.lane.in_flight / CUT, GAIN * max(busy, self._unit.crowd)), now)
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

    def review(self, now: float) -> None:
        self.next_review = now + self._unit.service_time / 8
        phase = self._phase
        if isinstance(phase, Hold):
            self._review_hold(phase, now)
        elif phase is not None and (verdict := phase.review(self.lane.in_flight, now)):
            self._conclude(phase, verdict, now)
        self._apply()

    def _review_hold(self, hold: Hold, now: float) -> None:
        hold.note_in_flight(self.lane.in_flight, now)
        hold.last_full = now if self.lane.queue.size else max(hold.last_full, *self.lane.mood.last_loss)
        if hold.review(now):
            self._weigh()
        self.evidence = f"latency is {hold.slowdown:.1f}x its baseline"
        knee = self._knee = hold.knee.mean
        if hold.saturated >= (1 if knee > self._calm_crowd else 3):
            self.lane.limit.basis = Basis.PROVEN
        unclean = hold.saturated and self._unit.crowd > max(1.2, CLEAN * knee)
        if now - hold.last_full > CALM * self._unit.service_time:
            self.allowance, self.evidence = 0, "demand has stayed below the limit"
        elif self.lane.in_flight >= hold.limit and (hold.doubtful or unclean or now > self._next_dip):
            self._first_crowd = self.lane.in_flight
            self.evidence += "; measuring the baseline again"
            if hold.doubtful:
                self.lane.limit.basis = Basis.TESTING
                self._dip(self.lane.in_flight / CUT, now)
            else:
                self._dip(max(knee * (DEEP if unclean else SHALLOW), min(knee, self.lane.patient_use)), now)

    def _apply(self) -> None:
        assert self._phase is not None
        limit = self.lane.limit
        limit.value = min(HARD_CAP, self._phase.limit)
        limit.overdraft = max(0, self._first_crowd - limit.value) if isinstance(self._phase, Dip) else 0

    def _weigh(self) -> None:
        """Take the members' baselines together, each by the share of the slots that it uses."""
        shares = [max(watch.busy, 0.01) for watch in self.members]
        total = sum(shares)
        time = rate = variance = weight = crowd = 0.0
        for share, watch in zip(shares, self.members, strict=True):
            baseline = watch.baseline
            time += share / total * baseline.service_time
            rate += share / total / baseline.service_time
            variance += share / total * baseline.spread**2
            weight += baseline.weight
            crowd += baseline.crowd - 1
        self._unit = Baseline(time / (1 + variance / 4), weight, sqrt(variance), crowd + 1)
        self.lane.service_time = 1 / rate

    def _dip(self, target: float, now: float) -> None:
        self._weigh()
        recent = sorted((sample for watch in self.members for sample in watch.recent), key=_started)
        crowd = self.lane.in_flight
        before = recent[-max(SAMPLES[0], min(2 * self._unit.samples_wanted, crowd // 2)) :]
        self._phase = Dip(target, crowd, before, self._unit, now)

    def _conclude(self, dip: Dip, verdict: Verdict, now: float) -> None:
        reading = dip.reading
        if reading.count:
            self.evidence = f"at {reading.crowd:.0f} in flight, latency is {reading.slowdown:.1f}x its baseline ({verdict.name})"
        if verdict is Verdict.STUCK:
            self.lane.limit.basis = Basis.PROVEN
            self._hold(self.lane.in_flight / 2, now)
        elif verdict is not Verdict.FOLLOWED and reading.slowdown > GAIN and self._recruit(self, now):
            pass
        elif verdict is Verdict.LOSSY and dip.target > 1:
            self._dip(dip.target * PLUNGE, now)
        elif verdict is Verdict.LOSSY:  # a cut that does not help is undone
            self._rebase(dip, now)
            self.allowance = self._first_crowd
            for watch in self.members:
                watch.ignore_losses_until = now + CALM * self._unit.service_time
        elif verdict is Verdict.FOLLOWED or self._knee is not None:
            self._find_knee(dip, verdict, now)
        elif verdict is Verdict.UNCLEAR and dip.target > 1 and not self._tries:
            self._tries += 1
            self._phase = Dip(dip.target / CUT, dip.crowd, dip.before, self._unit, now)
        else:
            self._rebase(dip, now)
            self.allowance = CUT * self._first_crowd

    def _find_knee(self, dip: Dip, verdict: Verdict, now: float) -> None:
        reading, moved = dip.reading, 1.0
        knee = max(self._knee or 0, dip.busy, reading.crowd / reading.slowdown)
        past_the_knee = verdict is Verdict.FOLLOWED and self._knee is None and reading.slowdown > SATURATED
        if past_the_knee and dip.target > dip.busy:
            if dip.busy > self._calm_crowd:  # it is doing more than it did when it was calm
                self.lane.limit.basis = Basis.PROVEN
        else:
            moved = self._rebase(dip, now)
        self._knee = knee * moved
        if verdict is Verdict.FLAT and moved > GAIN:
            self.allowance = GAIN * moved * self._first_crowd
        elif moved < SHALLOW and dip.target > 1:  # the old baseline was congested, and so may this one be
            self._dip(dip.target * DEEP, now)
        else:
            self._hold(self._knee, now)

    def _rebase(self, dip: Dip, now: float) -> float:
        """Let the dip's latency correct the baselines. Returns the factor by which they moved."""
        before, pooled = sum(watch.busy for watch in self.members), dip.reading
        factor = pooled.slowdown
        changed = abs(self._unit.surprise(factor, pooled.count)) > SURE
        for watch in self.members:
            baseline = watch.baseline
            own = read([sample for sample in dip.cohort if sample.baseline is baseline], now)
            if own.count:
                crowd = 1 + (pooled.crowd - 1) / len(self.members)
                baseline.weight = min(
                    baseline.weight, (pooled.count > own.count) if changed else 10 * own.count
                )
                baseline.learn(own.latency, own.spread if own.mature else None, crowd, own.count)
            baseline.crowd = min(baseline.crowd, 1 + (pooled.crowd - 1) / len(self.members))
        self._weigh()
        return sum(watch.busy for watch in self.members) / before if before > 0.01 else factor

    def _hold(self, knee: float, now: float) -> None:
        self._phase = Hold(knee, self._unit, now)
        self._next_dip = now + RECHECK * self._unit.service_time
        for watch in self.members:
            watch.acquit(0, now)
