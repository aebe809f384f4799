"""What one route's own requests show: their baseline and throughput, and which of them are late or stuck."""

from collections import deque
from collections.abc import Hashable
from itertools import islice
from math import inf, sqrt

from spillgate.admission.limit.baseline import MEMORY, OUTLIER, SHORTEST, SURE, Baseline
from spillgate.admission.limit.first_pieces import FirstPieces
from spillgate.admission.limit.measure import ALARM, FELT, LATE, SPAN, Lateness, Mark, Sample, blend, measure
from spillgate.admission.request import FEW
from spillgate.terms import SERVED, Outcome

STUCK = 6  # a request is stuck once one that began this many latencies later has been served
ENOUGH = 12  # requests over which the present throughput is averaged
LONG_RUN = 16  # service times over which the usual throughput is averaged


class RouteStats:
    def __init__(self) -> None:
        self.baseline = Baseline()
        self.lateness = Lateness()
        self.first_pieces: FirstPieces | None = None  # once it has streamed an answer
        self.streams: FirstPieces | None = None  # the same, while they are usable as evidence of a queue
        self.running: dict[Sample, None] = {}  # oldest first, without the stuck ones
        self.stuck = self.begun = self.served = self.passed = 0
        self.tier = 0  # of its latest request
        self.work = 0.0  # as a `Mark` has it
        self.baselines = [self.baseline]  # and those of `_kinds`
        self.dips_until = -inf  # its throughput is cut for a moment, which the rates must not follow
        self.mark = Mark()
        self.known_since = inf  # when its first requests ended
        self.learning = True  # false while it is in a group, as its latency may then be a queue's
        self.crowded_until = -inf  # until then, another process is taken to be holding back its requests
        self.front = -inf  # requests that began before this have been overtaken
        self._last_served = inf
        self._crowd = 0.0  # how many requests a newcomer usually finds in flight
        self._first: dict[Baseline, list[Sample]] = {self.baseline: []}  # the cohorts of unknown baselines
        self._kinds: dict[Hashable, Baseline] = {}  # tenants and tiers whose work is far longer
        self._unlearned: deque[Sample] = deque(maxlen=SURE * MEMORY)
        self._usual_kinds: set[Hashable] = set()  # those that have been served on time
        self.borrowed = False  # its baseline is its group's

    @property
    def known(self) -> list[Baseline]:
        return [each for each in self.baselines if each.value]

    @property
    def busy(self) -> float:
        return sum(each.value * each.rate for each in self.baselines)

    @property
    def throughput(self) -> float:
        return sum(each.rate for each in self.baselines)

    def age(self, share: float, now: float) -> float:
        """How long the oldest `share` of the running requests have taken so far."""
        sample = next(islice(self.running, int(share * len(self.running)), None), None)
        return 0.0 if sample is None else now - sample.started

    def service_time(self, now: float) -> float:
        """The baseline. Until there is one, how long the older requests have taken so far."""
        return self.baseline.value or self.age(1 / FEW, now)

    def is_stalled(self, now: float) -> bool:
        """Whether nothing has been served for several times the usual gap, and several service times."""
        return (now - self._last_served) * min(1.0, self.mark.busy + 1 / 2) > STUCK * self.baseline.value > 0

    def begin(self, started: float, kind: Hashable, number: int, on_passes: int, judged: bool) -> Sample:
        """Start timing a request. `on_passes` is how many others are running on passes."""
        baseline = self._kinds.get(kind, self.baseline) if self._kinds else self.baseline
        sample = Sample(started, baseline, kind, len(self.running) + on_passes, self.mark, number)
        self.running[sample] = None
        if judged and (baseline.value or baseline is self.baseline):
            self.lateness.untold.append(sample)
            if sample.crowd <= self._crowd + 1:  # with no unusual crowd, it is unlikely to wait
                self._unlearned.append(sample)
            self._crowd += (sample.crowd - self._crowd) / (FEW + self._crowd)
        if judged and not baseline.value and len(first := self._first[baseline]) < MEMORY:
            first.append(sample)
        return sample

    def end(self, sample: Sample, outcome: Outcome | None, deserted: bool, now: float) -> None:
        took = sample.took = now - sample.started if now > sample.started else 0.0
        baseline = sample.baseline
        if self.running.pop(sample, False) is False:
            self.stuck -= baseline in self.baselines  # else it began before the limit was last fixed
        elif outcome is SERVED:
            self.served, self._last_served = self.served + 1, now
            self.work += baseline.value
            baseline.done += 1
            sample.lost = deserted and took > FELT + LATE * baseline.value > FELT
            baseline.note(took if sample.timed else baseline.latency, self.served)
            if took * OUTLIER > baseline.value and self.served > FEW:  # a cache hit passes a queue too
                self.front = max(self.front, sample.started - STUCK / 2 * took)
                if took < LATE * self.baseline.value and len(self._usual_kinds) < MEMORY:
                    self._usual_kinds.add(sample.kind)
        else:  # a caller's patience is a lower bound of the time, but an error may come at any moment
            sample.timed = outcome is Outcome.ABANDONED and took > baseline.value
            sample.lost = sample.timed or outcome is Outcome.FAILED or outcome is Outcome.UPSTREAM_OVERLOADED

    def _leave_behind(self, now: float) -> None:
        """Stop counting the requests that later ones passed long ago, as those are in no queue.

        The slots that they have held until now count as busy, so that a limit leaves room for the next such.
        """
        running, base = self.running, self.baseline
        while running:
            own = (oldest := next(iter(running))).baseline
            latency = max(base.latency, own.value or (own is not base) * SURE * base.latency)
            if oldest.started >= self.front or now - oldest.started <= (STUCK + 1) * latency:
                break
            if own is not base or not self._set_apart(oldest.kind):
                del running[oldest]
                oldest.timed = False
                self.stuck, self.passed = self.stuck + 1, self.passed + 1
                own.done += STUCK

    def _set_apart(self, kind: Hashable) -> bool:
        """Give a tenant's or tier's work a baseline of its own, if it is all far longer than the others'."""
        usual = self._usual_kinds
        if not usual or kind in usual or kind in self._kinds or len(self._kinds) >= SURE:
            return False
        own = [each for each in islice(self.running, MEMORY) if each.kind == kind]
        if is_many := 2 * len(own) >= FEW:
            baseline = self._kinds[kind] = Baseline()
            self._first[baseline], self.baselines = own, [*self.baselines, baseline]
            for each in own:
                each.baseline = baseline
        return is_many

    def review(self, now: float) -> None:
        """Judge recent requests, bring the rates up to date, and take a new mark."""
        for baseline in list(self._first):
            self._start(baseline, now)
        self._leave_behind(now)
        last, usual, pieces = self.mark, self.mark.busy, self.first_pieces
        if self.baseline.value and (elapsed := now - last.at) > 0:
            self.lateness.review(now)
            self._learn()
            self._follow_rates(elapsed)
            span = min(LONG_RUN * max(each.value for each in self.baselines), now - self.known_since)
            usual = blend(usual, (self.work - last.work) / elapsed, elapsed, span)
        self.streams = pieces if pieces is not None and pieces.are_usable(self.service_time(now)) else None
        streams = (0, 0) if pieces is None else (pieces.in_turn, pieces.streams(self.running))
        self.mark = Mark(now, self.served, self.passed, self.work, usual, *streams)

    def _follow_rates(self, elapsed: float) -> None:
        """Average each over `ENOUGH` requests, where those take from half a latency to `SPAN` of them."""
        for each in self.baselines:
            if each.value and self.mark.at + elapsed >= self.dips_until:
                latency = each.value + each.wait / 2
                in_flight = max(1, len(self.running) * (each is self.baseline), each.rate * latency)
                span = latency * min(SPAN, max(1 / 2, ENOUGH / in_flight))
                each.rate = blend(each.rate, each.done / elapsed, elapsed, span)
            each.done = 0.0

    def _learn(self) -> None:
        """Teach the baselines, in the order in which requests began."""
        unlearned, throughput = self._unlearned, self.throughput
        is_healthy = self.learning and self.lateness.evidence < ALARM / 2
        while unlearned and not (is_healthy and unlearned[0].timed and unlearned[0].took is None):
            sample = unlearned.popleft()
            if is_healthy and sample.timed and sample.baseline.value:
                sample.baseline.learn(sample.took or 0.0, throughput)

    def _start(self, baseline: Baseline, now: float) -> None:
        """Start a baseline from its first `FEW` requests, once enough of them have ended."""
        cohort = self._first[baseline]
        cohort[:] = [each for each in cohort if each.timed and each.baseline is baseline]
        if len(first := cohort[:FEW]) < FEW:
            return
        found, times = measure(first, now), [each.took for each in first if each.took is not None]
        # Long polls would hold it up, and so would a thrashing CPU, on which the last ones never end.
        lingers = 2 * len(times) > FEW and self.begun > SURE and now - found.began > LATE * max(times)
        if not (found.complete or lingers):
            return
        if OUTLIER * (first[0].took or inf) < found.slowdown - 2 * SHORTEST:
            del cohort[0]  # such as the "hello" of a deploy's check: no sample of the real work
            return
        # Callers would not give up before a usual latency, so where most do, it must be far shorter.
        mean = found.slowdown / (STUCK if found.loss > 1 / 2 else 1)
        baseline.start(max(mean - self.baseline.wait, mean / 2), min(times), found.size)
        del self._first[baseline]
        self._unlearned = deque((each for each in self._unlearned if each not in first), SURE * MEMORY)
        if baseline is self.baseline:  # the rates begin with what has been served so far
            self.known_since = min(found.began + mean / 2, now - baseline.value / 2)
            self.mark, self.work = Mark(self.known_since), self.served * baseline.value
            baseline.rate = self.served / (now - self.known_since)

    def borrow(self, seconds: float, latency: float, now: float) -> None:
        """Go by a limited group's baseline while in it, or this route's work would count for nothing."""
        seconds = max(seconds, self.service_time(now) - latency)  # the group's wait explains no more
        self.baseline.start(seconds, seconds / 2, 1)
        self._first.pop(self.baseline, None)
        self.known_since, self.borrowed = now - seconds, True
        self.mark = Mark(self.known_since, self.served, self.passed, self.work)

    def leave_group(self) -> None:
        self.lateness = Lateness()
        if self.borrowed:
            self.baseline.value, self.borrowed = 0.0, False
            self._first[self.baseline] = list(islice(self.running, MEMORY))


def by_chance(busy: float) -> float:
    """How far the number in flight strays from its mean, `busy`, when nothing delays it."""
    return 2 * sqrt(busy)
