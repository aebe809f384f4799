"""Routes that seem to wait for the same thing, under one shared limit: dip, hold, and dip again."""

from math import sqrt

from spillgate.admission.lane import Lane
from spillgate.admission.learning.cohort import Sample, read
from spillgate.admission.learning.dip import Dip, Verdict
from spillgate.admission.learning.estimate import Estimate
from spillgate.admission.learning.hold import Hold
from spillgate.admission.learning.watch import COHORT, RAMP_GROWTH, Watch
from spillgate.admission.limit import HARD_CAP, Basis

DEPTH = 0.75  # of the supposed knee
DEEP = 0.5  # the same, when the baseline may itself be congested
PLUNGE = 0.25  # the same, when requests fail and their latency is hidden
WELL_KNOWN = 40  # samples behind a baseline
RECHECK = (30, 1000)  # baselines between dips: the first gap, and the longest
CALM = 30  # baselines below the limit, after which the routes are let go


class Bottleneck:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self.members: list[Watch] = []
        self.evidence = ""  # for the latest change of the limit
        self.allowance: float | None = None  # set when it is over: the room that its routes may have
        self.next_review = 0.0
        self._phase: Dip | Hold | None = None
        self._unit = Estimate()
        self._followed = False
        self._best = 0.0  # the most useful slots seen in the present series of dips
        self._first_crowd = 0
        self._gap = RECHECK[0]
        self._next_dip = 0.0

    @property
    def slowdown(self) -> float | None:
        """The steady slowdown of its routes; None while an experiment disturbs it."""
        return self._phase.slowdown if isinstance(self._phase, Hold) else None

    def add(self, watch: Watch, now: float) -> None:
        """A new member brings its own backlog, so the experiment starts again."""
        self.members.append(watch)
        self._gap = RECHECK[0]
        self._investigate(now)
        self.evidence = (
            "most callers got no answer" if watch.lossy else f"latency is {watch.slowdown:.1f}x its baseline"
        )
        self._apply()

    def begin(self, sample: Sample, now: float) -> None:
        if isinstance(self._phase, Dip):
            self._phase.begin(sample, self.lane.in_flight)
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
        self.next_review = now + self._unit.mean / 8
        phase = self._phase
        if isinstance(phase, Dip):
            if verdict := phase.review(now):
                self._conclude(phase, verdict, now)
        elif phase is not None:
            phase.note_in_flight(self.lane.in_flight, now)
            phase.review(now)
            self.evidence = f"latency is {phase.slowdown:.1f}x its baseline"
            if now - phase.last_full > CALM * self._unit.mean:
                self.allowance, self.evidence = 0, "demand has stayed below the limit"
            elif phase.doubtful:
                self._gap = RECHECK[0]
                self._investigate(now)
            elif now > self._next_dip and self.lane.in_flight >= phase.limit:
                self._investigate(now, phase.knee.mean)
                self.evidence = "measuring the baseline again"
        self._apply()

    def _apply(self) -> None:
        assert self._phase is not None
        self.lane.limit.value = min(HARD_CAP, self._phase.limit)

    def _investigate(self, now: float, knee: float | None = None) -> None:
        self._followed = knee is not None
        self._best = knee or 0.0
        self._first_crowd = self.lane.in_flight
        self._weigh()
        depth = DEPTH if self._unit.weight >= WELL_KNOWN else DEEP
        self._dip(depth, knee or sum(watch.busy for watch in self.members), now)

    def _weigh(self) -> None:
        """Take the members' baselines together, each by its share of the requests."""
        rates = [max(watch.busy, 0.01) / watch.baseline.mean for watch in self.members]
        mean = square = weight = 0.0
        for rate, watch in zip(rates, self.members, strict=True):
            baseline, share = watch.baseline, rate / sum(rates)
            mean += share * baseline.mean
            square += share * baseline.mean**2 * (1 + baseline.spread**2)
            weight += baseline.weight
        self._unit = Estimate(mean, weight, sqrt(max(0.0, square / mean**2 - 1)))
        self.lane.service_time = mean

    def _dip(self, depth: float, busy: float, now: float) -> None:
        recent = sorted((s for watch in self.members for s in watch.recent), key=lambda s: s.started)
        self._phase = Dip(depth, busy, self.lane.in_flight, recent[-COHORT:], self._unit, now)

    def _conclude(self, dip: Dip, verdict: Verdict, now: float) -> None:
        slowdown = dip.reading.slowdown
        self.evidence = f"at {dip.concurrency:.0f} in flight, latency is {slowdown:.1f}x its baseline"
        self._best = max(self._best, dip.busy)
        can_cut = dip.target > 1
        if verdict is Verdict.STUCK:
            self._hold(self.lane.in_flight / 2, now)
        elif verdict is Verdict.LOSSY and can_cut:
            self._dip(PLUNGE, dip.target, now)
        elif verdict is Verdict.FOLLOWED and can_cut:
            self._followed = True
            self._dip(DEEP, dip.concurrency, now)
        else:
            self._best *= self._rebase(dip, blend=verdict is Verdict.RESTORED, now=now)
            if verdict is Verdict.FASTER and can_cut:
                self._followed = True
                self._dip(DEEP, dip.concurrency, now)
            elif verdict is Verdict.LOSSY:
                self.allowance = self._first_crowd
                for watch in self.members:
                    watch.ignore_losses_until = now + RECHECK[0] * self._unit.mean
            elif verdict is Verdict.FLAT and not self._followed:
                self.allowance = RAMP_GROWTH * self._first_crowd
            else:
                self._hold(max(self._best, dip.concurrency), now)

    def _rebase(self, dip: Dip, *, blend: bool, now: float) -> float:
        """Take the dip's latency as the baseline. Returns the factor by which that moved."""
        before, pooled = self._unit.mean, dip.reading
        pooled_slowdown, pooled_share = pooled.slowdown, pooled.count / len(self.members)
        for watch in self.members:
            baseline = watch.baseline
            own = read([sample for sample in dip.cohort if sample.baseline is baseline], now)
            enough = own.count >= min(pooled.count, COHORT / 2)
            latency = own.latency if enough else baseline.mean * pooled_slowdown
            count = own.count if enough else pooled_share
            watch.busy *= 1 / baseline.mean
            if blend:
                baseline.weight = min(baseline.weight, 4 * count)
                baseline.blend(latency, count)
            else:
                baseline.replace(latency, count)
            watch.busy *= baseline.mean
        self._weigh()
        return self._unit.mean / before

    def _hold(self, knee: float, now: float) -> None:
        self._phase = Hold(knee, self._unit, now)
        self.lane.limit.basis = Basis.PROVEN
        self._next_dip = now + self._gap * self._unit.mean
        self._gap = min(RECHECK[1], 3 * self._gap)
        for watch in self.members:
            watch.acquit(0, now)
