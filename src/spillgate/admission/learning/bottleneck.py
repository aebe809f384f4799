"""Routes that seem to wait for the same thing, under one shared limit: what follows each dip and hold."""

from __future__ import annotations

from collections.abc import Callable
from operator import attrgetter

from spillgate.admission.lane import Lane
from spillgate.admission.learning.baseline import Baseline, pool
from spillgate.admission.learning.cohort import Sample
from spillgate.admission.learning.dip import Dip, Verdict
from spillgate.admission.learning.estimate import FEWEST_SAMPLES
from spillgate.admission.learning.flood import Flood
from spillgate.admission.learning.hold import GAIN, Hold
from spillgate.admission.learning.mix import Turnover
from spillgate.admission.learning.watch import Watch
from spillgate.admission.limit import HARD_CAP, Basis
from spillgate.terms import SERVED

CUT = 3  # a dip that tests for congestion divides the concurrency by this
CLEAN = 0.85  # of the knee: a baseline measured with more in flight may itself be congested
DEEP, SHALLOW = 0.55, 0.75  # of the knee: the dips that measure such a baseline, and a clean one again
RECHECK = 400  # service times between measurements of a clean baseline
LEAST_RECHECK = 2.0  # seconds
SETTLING = 20  # turnovers of tenants: until then, what a dip did to their mix can look like a bad baseline
CALM = 30  # service times below the limit, after which the routes are let go
SATURATED = 1.15  # a slowdown that shows work waiting inside the service
SURE = 2.5  # standard errors


class Bottleneck:
    def __init__(self, lane: Lane, recruit: Callable[[Bottleneck, float], bool]) -> None:
        """`recruit` adds other routes that may be the cause, and tells whether it found any."""
        self.lane = lane
        self.members: list[Watch] = []
        self.evidence = ""  # for the latest change of the limit
        self.allowance: float | None = None  # set when it is over: the room that its routes may have
        self.next_review = 0.0
        self._recruit = recruit
        self._phase: Dip | Hold | None = None
        self._unit = Baseline()  # the members' baselines taken together
        self._knee: float | None = None  # None until latency has followed a dip
        self._crowd = 0  # in flight before the present series of dips
        self._calm_crowd = 0.0
        self._flood = Flood(lane)
        self._turnover = Turnover()
        self._retried = False
        self._next_dip = 0.0
        self._served = 0  # by its members, when the last experiment ended

    def add(self, watch: Watch, now: float) -> None:
        self.members.append(watch)
        self._served += watch.route.served
        slow = f"latency is {watch.slowdown:.1f}x its baseline"
        self.evidence = "most callers got no answer" if watch.lossy else slow
        self._weigh()
        if isinstance(self._phase, Hold):
            self._hold(self._phase.knee.mean + watch.busy, now)
        else:  # a new member brings its own backlog, so the experiment starts again
            self._knee, self._retried = None, False
            self._crowd, self._calm_crowd = self.lane.in_flight, self._unit.crowd - 1
            self._dip(min(self._crowd / CUT, GAIN * max(self._busy(), self._unit.crowd)), now)
        self._apply()

    def begin(self, sample: Sample, now: float) -> None:
        if isinstance(self._phase, Dip):
            self._phase.begin(sample)
        elif self._phase is not None:
            self._phase.note_in_flight(self.lane.in_flight - 1, now)

    def end(self, sample: Sample, now: float) -> None:
        assert self._phase is not None
        self._phase.end(sample, now)
        if sample.outcome is SERVED:
            self._turnover.note(sample.tenant, now - sample.started)
        if isinstance(self._phase, Hold):
            self._phase.note_in_flight(self.lane.in_flight + 1, now)

    def review(self, now: float) -> None:
        self.next_review = now + self._unit.service_time / 8
        self._flood.update(sum(watch.ramp.best_throughput for watch in self.members), now)
        phase = self._phase
        if isinstance(phase, Hold):
            self._review_hold(phase, now)
        elif phase is not None and (verdict := phase.review(self.lane.in_flight, now)):
            self._conclude(phase, verdict, now)
        if self._flood.is_on and self._shows_a_knee():
            self.lane.limit.set(basis=Basis.PROVEN)
        self._apply()

    def _shows_a_knee(self) -> bool:
        """Slowness under a flood needs one more sign, and no further proof."""
        young = not (self._unit.known or any(watch.tried for watch in self.members))
        return self._has_saturated or (not young and (self._knee is not None or self.lane.deserted))

    @property
    def _has_saturated(self) -> bool:
        return any(watch.ramp.saturated_at for watch in self.members)

    def take_needless_refusals(self) -> int:
        """When an experiment has just ended: the refusals since the last that it shows to have been false."""
        hold, served = self._phase, sum(watch.route.served for watch in self.members)
        if self.allowance:  # the routes were only slow
            needless = self.lane.refused
        elif isinstance(hold, Hold) and hold.gained is not None:
            needless = min(self.lane.refused, round(hold.gained * max(0, served - self._served)))
            hold.gained = None
        else:
            return 0
        self.lane.refused, self._served = 0, served
        return needless

    def _review_hold(self, hold: Hold, now: float) -> None:
        lane = self.lane
        hold.note_in_flight(lane.in_flight, now)
        hold.last_full = now if lane.queue.size else max(hold.last_full, *lane.mood.last_loss)
        turnover = self._turnover.length(self._unit.service_time)
        if hold.review(turnover, now):
            self._weigh()
            self.evidence = f"latency is {hold.slowdown:.1f}x its baseline"
        knee = self._knee = hold.knee.mean
        # Doing less than in calm times could be a slowdown that comes and goes, so that takes more proof.
        if hold.saturated >= (1 if knee > self._calm_crowd else 3):
            lane.limit.set(basis=Basis.PROVEN)
            for watch in self.members:
                watch.ramp.note_saturated(now)
        unclean = hold.saturated and (self._unit.crowd > max(1.2, CLEAN * knee) or not self._unit.known)
        unclean = unclean and now - hold.began >= SETTLING * (turnover - self._unit.service_time)
        protected = lane.patient_use  # an experiment should not cost the tiers that are being served
        due = now > self._next_dip and protected < SHALLOW * knee
        if now - hold.last_full > CALM * self._unit.service_time:
            self.allowance, self.evidence = 0, "demand has stayed below the limit"
        elif lane.in_flight >= hold.limit and (hold.doubtful or unclean or due):
            self._crowd = lane.in_flight
            self.evidence = "measuring the baseline again"
            target = self._crowd / CUT if hold.doubtful else knee * (DEEP if unclean else SHALLOW)
            self._dip(max(target, min(protected, self._crowd / GAIN)), now)
            if hold.doubtful:
                lane.limit.set(basis=Basis.TESTING)

    def _conclude(self, dip: Dip, verdict: Verdict, now: float) -> None:
        self.evidence = f"with {dip.target} in flight instead of {dip.crowd}, {verdict.value}"
        if verdict is Verdict.STUCK:
            self.lane.limit.set(basis=Basis.PROVEN)
            self._hold(self.lane.in_flight / 2, now)
        elif verdict is not Verdict.FOLLOWED and dip.reading.slowdown > GAIN and self._recruit(self, now):
            return
        elif verdict is Verdict.LOSSY and dip.target > 1:  # timeouts hide how far past the knee it is
            self._dip(dip.target / (CUT + 1), now)
        elif verdict is Verdict.LOSSY:  # a cut that does not help is undone
            self._rebase(dip, now)
            self.allowance = self._crowd
            for watch in self.members:
                watch.ignore_losses_until = now + CALM * self._unit.service_time
        elif verdict is Verdict.FOLLOWED or self._knee is not None:
            self._find_knee(dip, verdict, now)
        elif verdict is Verdict.UNCLEAR and dip.target > 1 and not self._retried:
            self._retried = True
            self._phase = Dip(dip.target / CUT, dip.crowd, dip.before, self._unit, now)
        else:
            self._rebase(dip, now)
            self.allowance = CUT * self._crowd

    def _find_knee(self, dip: Dip, verdict: Verdict, now: float) -> None:
        reading, moved = dip.reading, 1.0
        knee = max(self._knee or 0, dip.busy, reading.crowd / reading.slowdown)
        if self._knee is not None or reading.slowdown < SATURATED or dip.target <= dip.busy:
            if (
                verdict is Verdict.FOLLOWED
                and dip.still_past_knee
                and reading.slowdown > SATURATED
                and dip.target > 1
            ):
                self._knee = min(knee, dip.target)
                self._dip(dip.target * DEEP, now)  # a baseline taken here would ratchet the limit up
                return
            moved = self._rebase(dip, now)  # the dip went below the knee, so it measured the baseline
        elif dip.busy > self._calm_crowd:
            self.lane.limit.set(basis=Basis.PROVEN)
        # A baseline that is too high makes any throughput look like many slots, more than were ever in use.
        self._knee = min(knee * moved, dip.crowd if verdict is Verdict.FOLLOWED else self._crowd)
        if verdict is Verdict.FLAT and moved > GAIN and not (self._flood.is_on or self._has_saturated):
            # It has only become slower, and there may never have been a knee.
            self.allowance = GAIN * moved * self._crowd
        elif moved < SHALLOW and dip.target > 1:  # the old baseline was congested, and so may this one be
            self._dip(dip.target * DEEP, now)
        else:
            self._hold(self._knee, now)

    def _rebase(self, dip: Dip, now: float) -> float:
        """Let the dip's latency correct the baselines. Returns the factor by which they moved."""
        before, pooled = self._busy(), dip.reading
        changed = abs(self._unit.surprise(pooled.slowdown, pooled.count)) > SURE
        crowd = 1 + (pooled.crowd - 1) / len(self.members)
        for watch in self.members:
            baseline = watch.baseline
            own = dip.reading_of(baseline, now)
            if own.count:
                # One route's few samples of a shared cohort do not wipe out all that was known of it.
                kept = min(1, pooled.count - own.count) if changed else 10 * own.count
                baseline.weight = min(baseline.weight, kept)
                baseline.learn(own, own.count, crowd)
            baseline.crowd = min(baseline.crowd, crowd)
        self._weigh()
        return self._busy() / before if before > 0.01 else pooled.slowdown

    def _dip(self, target: float, now: float) -> None:
        crowd = self.lane.in_flight
        recent = sorted((each for watch in self.members for each in watch.recent), key=attrgetter("started"))
        count = max(FEWEST_SAMPLES, min(2 * self._unit.samples_wanted, crowd // 2))
        self._phase = Dip(target, crowd, recent[-count:], self._unit, now)

    def _hold(self, knee: float, now: float) -> None:
        self._phase = Hold(knee, self._unit, now)
        self._next_dip = now + max(LEAST_RECHECK, RECHECK * self._unit.service_time)
        for watch in self.members:
            watch.acquit(0, now)

    def _apply(self) -> None:
        assert self._phase is not None
        limit = self.lane.limit
        limit.set(min(HARD_CAP, self._phase.limit))
        limit.overdraft = max(0, self._crowd - self._phase.limit) if isinstance(self._phase, Dip) else 0

    def _busy(self) -> float:
        return sum(watch.busy for watch in self.members)

    def _weigh(self) -> None:
        slots = [max(watch.busy, 0.01) for watch in self.members]
        total = sum(slots)
        baselines, shares = [watch.baseline for watch in self.members], [each / total for each in slots]
        self._unit = pool(baselines, shares)
        rate = sum(share / baseline.service_time for baseline, share in zip(baselines, shares, strict=True))
        self.lane.service_time = 1 / rate
