"""What one route's own requests show: its baseline, whether they are late, and how many may safely run.

A queue delays everybody, so one is suspected only when most recent requests are late. Each request that is
old enough to tell adds to the evidence or takes from it, by how much likelier its fate is with a queue than
without (Page's CUSUM test). So a late request says little on a route where a quarter always are.
"""

from collections import deque
from collections.abc import Hashable
from itertools import islice
from math import exp, inf, log, sqrt
from operator import attrgetter

from spillgate.admission.limit.first_baseline import first_guess, first_real_request
from spillgate.admission.limit.first_pieces import FirstPieces
from spillgate.admission.limit.timing import CLIP, MEMORY, STUCK, UNSURE, Baseline, Mark, Sample
from spillgate.admission.request import Request
from spillgate.terms import SERVED, Outcome

LATE = 2.0  # a request is late past this many times the baseline
LATE_IN_A_QUEUE = 0.8  # the share of requests that are late when there is a queue
LATE_BY_CHANCE = 0.1, 0.3  # the same when there is none: it is measured, within these
SURE_EVIDENCE = 16.0  # the evidence, as a log likelihood ratio, at which a route counts as late
CHANCE_EVIDENCE = SURE_EVIDENCE / 4  # the evidence that a healthy route often reaches by chance
MANY = 16  # requests: so many that fare alike are no chance
FEW = 4  # requests that make a first baseline, or show that a tenant's work is of another length
SURGE = 1.7  # demand has surged if it is this many times the earlier throughput
OVERDUE = 3  # service times after which a running request is overdue
PILE_TOP = 24  # how many of the newest requests are kept, to measure the slowdown just before a limit
RAMP_FLOOR = 10  # requests that the ramp always lets run at once
MOST_PENDING = 100_000  # samples, which pile up behind a request that has not ended
# Kinds remembered (see `kind_of`): with their own baseline, and of the usual length.
MOST_KINDS, MOST_USUAL_KINDS = 16, 256


class RouteStats:
    def __init__(self) -> None:
        self.baseline = Baseline()
        self.learning = True  # false while its latency may be a queue's
        self.born: float | None = None
        self.running: dict[Sample, None] = {}  # oldest first, without the stuck ones
        self.latest: deque[Sample] = deque(maxlen=PILE_TOP)  # the last requests to begin, ended or not
        self.earliest: list[Sample] | None = []  # its first few, while they may prove to have been trials
        self.stuck = 0
        self.offered = self.begun = self.served = 0
        self.first_pieces: FirstPieces | None = None  # once it has streamed an answer
        self.misjudged = False  # a queue in sight has proved to delay only some of its requests
        self.mark = Mark()  # as of the last review
        self.ramp = float(RAMP_FLOOR)  # twice the most that have been in flight when one was served on time
        self.evidence = 0.0  # the log likelihood ratio that its requests wait in a queue; see `SURE_EVIDENCE`
        self.late_since = self.mark  # when the first of the late requests began
        self.last_late = self.last_on_time = -1e18  # when the last such request began
        self.on_time = 0  # how many requests in a row were on time
        self.failing = self.leaving = 0.0  # shares of the latest requests: errors; any kind of loss
        self.carried = 0.0  # requests offered a second when the last prompt request began
        self.hit_share = 0.0  # of its requests, those too quick to have done the usual work
        self._late_share = 0.0
        self._excess = 0.0  # how long the last request of the usual kind seems to have waited
        self._crowd = 0.0  # how many requests a newcomer usually finds in flight
        self._last_prompt = -1e18  # when the last prompt request began
        self._since_prompt = 0  # late requests since the last prompt one
        self._prompt_gap = 1.0  # the usual number of requests from one prompt request to the next
        self._unjudged: deque[Sample] = deque(maxlen=MOST_PENDING)
        self._unlearned: deque[Sample] = deque(maxlen=MOST_PENDING)
        self._kinds: dict[Hashable, Baseline] = {}  # tenants and tiers whose work is far longer
        self._usual_kinds: set[Hashable] = set()

    @property
    def missing(self) -> float:
        """How many prompt requests are missing: the late ones since the last, over the usual gap.

        Long polls keep this low, as prompt requests keep coming between them. On a route of two speeds, long
        runs of slow requests come by chance, so the usual gap counts about threefold.
        """
        return self._since_prompt / max(2.0, 3 * self._prompt_gap - 2)

    @property
    def newcomers(self) -> int:
        """Running requests of a tenant or tier whose work is far longer, and has only just appeared."""
        new = [baseline for baseline in self._kinds.values() if baseline.weight < FEW]
        return sum(each.baseline in new for each in self.running) if new else 0

    def time_so_far(self, now: float) -> float:
        """The route's service time. Until there is a baseline, an estimate from its requests' ages."""
        if self.baseline.mean or not self.running:
            return self.baseline.mean
        oldest, middle = next(iter(self.running)), next(islice(self.running, len(self.running) // 2, None))
        return min(now - oldest.started, 1.5 * (now - middle.started) if self.served else inf)

    def streams(self, now: float) -> FirstPieces | None:
        """The route's first pieces, if they are usable as evidence of a queue."""
        pieces = self.first_pieces
        return pieces if pieces is not None and pieces.are_usable(self.time_so_far(now)) else None

    def present_latency(self, now: float) -> float:
        """The latency of the last request served, or the age of the oldest running if that is more."""
        oldest = next(iter(self.running), None)
        return max(self.baseline.mean + self._excess, 0.0 if oldest is None else now - oldest.started)

    def is_overdue(self, now: float) -> bool:
        """Whether more requests are running than recent arrivals explain: a quarter are past their time."""
        sample = next(islice(self.running, len(self.running) // 4, None), None)
        return sample is not None and now - sample.started > sample.baseline.mean

    def begin(self, started: float, kind: Hashable, fresh: bool, on_passes: int) -> Sample:
        """Start timing a request. `on_passes` is how many others are running on passes.

        A request that is not `fresh` has run before, so it gets no place in the route's order and is not
        judged late or on time.
        """
        baseline = self._kinds.get(kind, self.baseline) if self._kinds else self.baseline
        sample = Sample(started, baseline, kind, len(self.running) + on_passes, self.mark)
        self.running[sample] = None
        if fresh:
            sample.number = self.begun = self.begun + 1
            self.latest.append(sample)
            if self.earliest is not None and len(self.earliest) < UNSURE:
                self.earliest.append(sample)
            self._unjudged.append(sample)
        return sample

    def begin_late(self, started: float, kind: Hashable, number: int, on_passes: int) -> Sample:
        """For a request that has been running on a pass. Call `sort_running` after the last.

        It is not judged: the quick ones among such requests have ended, and only the slow are left.
        """
        sample = self.begin(started, kind, False, on_passes)
        sample.number = number
        return sample

    def sort_running(self) -> None:
        self.running = dict.fromkeys(sorted(self.running, key=attrgetter("started")))

    def miss(self, sample: Sample, at: float) -> None:
        """Note that the caller gave up. That counts only after a reasonable wait, as any caller may leave."""
        pieces = self.streams(at)
        reasonable = (
            sample.baseline.latency if pieces is None or pieces.has_come(sample) else OVERDUE * pieces.usual
        )
        if not sample.missed and at - sample.started > reasonable:
            sample.missed = True
            self.leaving += (1 - self.leaving) / 16

    def end(self, sample: Sample, outcome: Outcome | None, now: float) -> None:
        latency = sample.latency = now - sample.started if now > sample.started else 0.0
        sample.outcome, baseline = outcome, sample.baseline
        if self.running.pop(sample, False) is False:
            self.stuck -= 1
        if outcome is not SERVED:
            return self._end_unserved(sample)
        self.served += 1
        if self.leaving and not sample.missed:
            self.leaving *= 15 / 16
        if baseline is not self.baseline:
            return _learn_kind(
                baseline, max(latency - self._excess, min(latency, STUCK * self.baseline.mean))
            )
        self._excess = max(0.0, latency - baseline.mean)
        if not baseline.weight:
            self._find_first_baseline(now)
            return None if baseline.weight else self._skip_hung_start(sample, now)
        if self.learning and self.evidence < CHANCE_EVIDENCE and sample.crowd <= self._crowd:
            baseline.learn_mean(latency)
        if latency < 1.25 * baseline.latency and 2 * sample.crowd > self.ramp:
            self.ramp = 2 * sample.crowd
        if baseline.shortest < latency < baseline.quick:  # `prompt`, without a call on every request
            self._usual_kinds.add(sample.kind)
            self._prompt_gap += (min(20, self._since_prompt + 1) - self._prompt_gap) / 6
            self.carried = sample.mark.demand
            self._last_prompt, self._since_prompt = sample.started, 0
        return None

    def _end_unserved(self, sample: Sample) -> None:
        if sample.outcome is not None and not sample.missed:
            self.leaving += (sample.lost - self.leaving) / 16

    def _find_first_baseline(self, now: float) -> None:
        """Start the baseline from the route's first `FEW` requests, if enough is known of them yet."""
        waiting = self._unjudged
        while waiting and not (waiting[0].timed and waiting[0].baseline is self.baseline):
            waiting.popleft()
        if (guess := first_guess(list(islice(waiting, FEW)), self.leaving, now)) is not None:
            self.baseline.start(guess.latency)
            self._prompt_gap = guess.prompt_gap or self._prompt_gap

    def outgrow_trials(self, others_are_late: bool, now: float) -> bool:
        """Start the baseline again if it rests on trial requests. Returns whether it did.

        If other routes are late too, this one may be waiting behind theirs, and keeps its baseline.
        """
        earliest = [] if others_are_late else self.earliest or []
        first = first_real_request(earliest, self.baseline, FEW, LATE, now)
        if first is not None or others_are_late or self.served > 2 * UNSURE:
            self.earliest = None
        if first is None:
            return False
        self._since_prompt, self._late_share, self._excess = 0, 0.0, 0.0
        self.baseline.forget_spread()
        self.baseline.start(sum(each.time(now) for each in earliest[first : first + FEW]) / FEW)
        self.baseline.review(0.0, 0.0)
        self.forget_lateness()
        self._unjudged.extend(earliest[first:])
        return True

    def _skip_hung_start(self, ended: Sample, now: float) -> None:
        """Keep requests that began far before `ended` out of the first baseline, as they may be hung."""
        waiting = self._unjudged
        while waiting and waiting[0].started < ended.started - max(1.0, STUCK * (now - ended.started)):
            waiting.popleft()

    def leave_behind(self, started: float, slowdown: float) -> None:
        """Count as stuck the requests far older than one that began at `started` and was served on time.

        It did not wait for them, so they are in no queue. They move from `running` to `stuck`.
        """
        running = self.running
        while running:
            oldest = next(iter(running))
            if not 0 < STUCK * slowdown * oldest.baseline.mean < started - oldest.started:
                break
            del running[oldest]
            self.stuck += 1

    def review(self, now: float, waiting: int) -> None:
        """Judge recent requests, learn from them, and take a new mark.

        `waiting` requests are held at the ramp. They do not count as offered until they reach the service.
        """
        if self.born is None:
            self.born, self.mark = now, Mark(now)
        if not self.baseline.weight and (self.served or self.leaving):
            self._find_first_baseline(now)
        if (pieces := self.first_pieces) is not None:
            pieces.review(self.running, len(pieces.overdue(self.running, 0, now)), self.baseline.mean, now)
        baseline, last, age = self.baseline, self.mark, now - self.born
        if not baseline.weight or (elapsed := now - last.at) <= 0:
            return
        if len(self.running) >= FEW:
            self._find_long_kind(now)
        self._judge(now)
        self._learn(now)
        baseline.review(elapsed, last.throughput)
        if len(self._usual_kinds) > MOST_USUAL_KINDS:
            self._usual_kinds.clear()
        self.ramp = max(RAMP_FLOOR, self.ramp * exp(-elapsed / baseline.mean / MEMORY))
        self.mark = last.next(now, self.offered - waiting, self.served, baseline.mean, age)

    def _find_long_kind(self, now: float) -> None:
        """One tenant's or tier's far longer work gets a baseline of its own, or it would look stuck."""
        oldest = list(islice((each for each in self.running if each.baseline is self.baseline), FEW))
        if len(oldest) < FEW or now - oldest[-1].started < OVERDUE * self.baseline.mean:
            return
        kind = oldest[0].kind
        overtaken = self._last_prompt > oldest[-1].started and kind not in self._usual_kinds
        if overtaken and len(self._kinds) < MOST_KINDS and all(each.kind == kind for each in oldest):
            own = self._kinds[kind] = Baseline()
            own.mean = STUCK * self.baseline.mean
            for each in self.running:
                each.baseline = own if each.kind == kind else each.baseline

    def _judge(self, now: float) -> None:
        """Judge requests late or on time, in the order in which they began, and update `evidence`."""
        waiting, baseline = self._unjudged, self.baseline
        share = max(LATE_BY_CHANCE[0], min(self._late_share, LATE_BY_CHANCE[1]))
        threshold = LATE * baseline.latency * exp(baseline.spread / sqrt(baseline.weight))
        while waiting:
            sample = waiting[0]
            if sample.latency is None and now - sample.started <= threshold:
                break
            waiting.popleft()
            if sample.baseline is not baseline:
                continue
            if self.learning:
                self._unlearned.append(sample)
            hit = sample.outcome is SERVED and (sample.latency or 0.0) < baseline.shortest
            self.hit_share += (hit - self.hit_share) / 64
            if self.failing or sample.outcome is Outcome.FAILED:
                self.failing += ((sample.outcome is Outcome.FAILED) - self.failing) / 16
            if late := sample.latency is None or sample.latency > threshold or sample.lost:
                self.late_since = self.late_since if self.evidence else sample.mark
                self.evidence = min(self.evidence + log(LATE_IN_A_QUEUE / share), 1.5 * SURE_EVIDENCE)
                self.last_late, self.on_time = sample.started, 0
                self._since_prompt += sample.started > self._last_prompt
            elif sample.timed and sample.time(now) >= baseline.shortest:
                if self.evidence:
                    self.evidence = max(self.evidence + log((1 - LATE_IN_A_QUEUE) / (1 - share)), 0.0)
                self.last_on_time, self.on_time = sample.started, self.on_time + 1
            if self.learning:
                self._late_share += (late - self._late_share) / MEMORY

    def _learn(self, now: float) -> None:
        """Update the baseline from judged requests that began with no more in flight than usual."""
        waiting, baseline = self._unlearned, self.baseline
        while waiting and self.learning:
            sample = waiting[0]
            if (latency := sample.latency) is None:
                latency = now - sample.started
                if latency < CLIP * CLIP * baseline.latency:
                    break
            waiting.popleft()
            if sample.baseline is baseline:
                baseline.loss += (sample.lost - baseline.loss) / MEMORY
                # Those that found the route emptier than usual are the least likely to have waited.
                self._crowd += (sample.crowd - self._crowd) / (8 + self._crowd)
                if sample.timed and (sample.crowd <= self._crowd or baseline.weight < FEW):
                    baseline.learn(latency)

    def rescale(self, factor: float) -> None:
        if self.baseline.weight:
            self.baseline.scale(factor)
            self.hit_share = 0.0

    def forget_lateness(self) -> None:
        self.evidence = 0.0
        self._unjudged.clear()
        self._unlearned.clear()


def kind_of(request: Request) -> Hashable:
    return request.tenant, request.criticality


def _learn_kind(baseline: Baseline, latency: float) -> None:
    """Learn the baseline of one tenant's or tier's long work, from its first 20 requests only.

    It learns under any load, so the caller first subtracts the wait that the route's other work shows.
    """
    if not baseline.weight:
        baseline.start(latency)
    elif baseline.weight < MEMORY // 10:
        baseline.learn(latency)
        baseline.learn_mean(latency)
        baseline.review(0.0, 0.0)
