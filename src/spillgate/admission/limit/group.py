"""Routes that seem to wait for the same thing. It takes the readings for their controller."""

from collections.abc import Callable, Iterable
from itertools import islice
from math import inf

from spillgate.admission.events import QueueSeen
from spillgate.admission.lane import Lane
from spillgate.admission.limit.controller import Controller, Decision, State
from spillgate.admission.limit.held import GAIN, SPARE
from spillgate.admission.limit.readings import ALREADY_LATE, Reading, Sight, Usual, beyond_chance
from spillgate.admission.limit.route_stats import CHANCE_EVIDENCE, FEW, LATE, OVERDUE, SURGE, RouteStats
from spillgate.admission.limit.sight import Sightings, Waiters, count_of
from spillgate.admission.limit.timing import UNSURE, Baseline, Mark, Measure, Sample, measure
from spillgate.terms import SERVED

RISE = 1.15  # demand has risen if it is this many times the earlier long-run throughput
UNSERVED = 0.3  # the share of a surge that must be piling up; with less, throughput has followed it
# The least share of very quick requests that counts as cache hits, and not a tail's quick end.
FEWEST_HITS = 0.3
FAILING = 0.4  # the share of requests that, if they fail in a surge, show a full pool as lateness would
LARGEST_COHORT = 128
RECENT = 8  # service times over which throughput is measured


class Group:
    def __init__(self, lane: Lane, now: float, *, enforcing: bool) -> None:
        self.lane = lane  # the members share this lane only while there is a limit
        self.members: dict[RouteStats, Mark] = {}  # with their counts from when they turned late
        self.controller = Controller(enforcing=enforcing)
        self.sightings = Sightings()
        # Usual seconds to a stream's first piece; 0 unless the limit goes by first pieces.
        self.first_piece = 0.0
        self.seen: QueueSeen | None = None  # the longest line that was found last
        self.logged = False  # whether the log has named that queue
        self.next_review = -inf
        self.late_since = now
        # When the oldest waiter began, if a queue in sight set the limit.
        self.queue_began: float | None = None
        self.service_time = 0.0  # of its members' requests, in their recent mix
        self.surged = False
        # The group keeps to its limit and is still slow, so others may fill the pool.
        self.crowded_out = False
        self.announced: int | None = None  # the limit, as the log last gave it
        self.overrun = True  # far more is in flight than its limit allows, or latency is far too high
        self._waits_later = False  # most waiters for a pool have already had their first piece
        self._last_start = self._last_end = now
        self._last_on_time = -inf  # when the last request that was served on time had begun
        self._served, self._last_served = 0, -inf
        self._longest = 0.0
        self._pile = 0  # requests in flight when the limit began
        self._pile_top: list[Sample] = []  # the last of them to begin, which waited longest
        self._overtaking = 0.0  # the share of recent requests that were prompt, among overdue ones
        # Seconds of useful work: the sum of served requests' baselines.
        self._work, self._work_since = 0.0, now
        self._mix: dict[Baseline, float] = {}  # about how many of each kind were served lately
        self._window = self.controller.window
        self._cohort: list[Sample] = []
        self._measured, self._next_measure = Measure(), -inf

    @property
    def limited(self) -> bool:
        return self.controller.decision.limit is not None

    @property
    def in_sight(self) -> bool:
        return self.limited and self.controller.held.in_sight

    @property
    def usual_rate(self) -> float:
        return sum(mark.throughput for mark in self.members.values())

    def add(self, stats: RouteStats, now: float) -> None:
        mark, mean = stats.late_since if stats.evidence else stats.mark, stats.baseline.mean
        if not self.members:
            self.late_since = self._work_since = min(mark.at, now - mean)
        self.members[stats] = mark
        throughput = (stats.served - mark.served) / max(now - mark.at, mean, 1e-6)
        self._work += throughput * mean * (now - self._work_since)
        self._mix[stats.baseline] = 0.1 + stats.served - mark.served

    def remove(self, stats: RouteStats) -> None:
        del self.members[stats]
        self.sightings.forget(stats)
        self._mix.pop(stats.baseline, None)
        self._cohort = [each for each in self._cohort if each.baseline is not stats.baseline]

    def begin(self, sample: Sample) -> bool:
        """Note that a request has begun. Returns whether it is chosen for the cohort."""
        (start, end, fewest), size = self._window, len(self._cohort)
        at = self._last_start = sample.started
        if at < start or self._window is ALREADY_LATE or not sample.baseline.weight:
            return False
        # Where many begin in the window, the cohort is spread over it.
        chosen = size < fewest or (at < end and size < LARGEST_COHORT * (at - start) / (end - start))
        if chosen:
            self._cohort.append(sample)
        return chosen

    def end(self, stats: RouteStats, sample: Sample, now: float) -> None:
        if sample.outcome is not None:
            self._last_end = now
        if sample.outcome is not SERVED:
            return
        baseline, latency = sample.baseline, sample.time(now)
        self._served, self._last_served = self._served + 1, now
        self._work += baseline.mean
        self.sightings.note_served(stats, sample, now)
        self._mix[baseline] = self._mix.get(baseline, 0.0) + 1
        overdue = OVERDUE * max(1.0, self.controller.unloaded)
        if latency < overdue * baseline.latency:
            self._last_on_time = max(self._last_on_time, sample.started)
        if self.limited and baseline.shortest < latency < baseline.range * baseline.latency:
            # While the pile drains, only a prompt request shows that it passed the older ones. After that,
            # any that is not late does.
            drained = self.lane.in_flight <= 2 * self.lane.limit.value
            prompt = sample.prompt or (drained and latency < LATE * baseline.mean)
            passed = prompt and _most_are_older(stats, sample.started, overdue)
            self._overtaking += (passed - self._overtaking) / 4

    def review(self, now: float, wall: float) -> Decision:
        """Take a reading of the members, and return the controller's decision on it."""
        usual = self._usual(now)
        self.service_time = usual.service_time
        self.next_review = now + usual.service_time / (4 + 4 * usual.spread**2)
        if now - self._work_since > RECENT * usual.service_time:
            self._work, self._work_since = self._work / 2, (self._work_since + now) / 2
            self._mix = {baseline: count * 0.9 + 0.001 for baseline, count in self._mix.items()}
        for stats in self.members if self.limited else ():
            stats.leave_behind(self._last_on_time, max(1.0, self.controller.unloaded))
        in_flight = sum(len(stats.running) for stats in self.members)
        busy = self._work / max(now - self._work_since, 1e-9)
        reading = Reading(
            now,
            wall,
            usual,
            self._measure(now),
            in_flight,
            busy,
            self._last_start,
            self._last_end,
            self._last_served,
        )
        reading.sight = self._sight(reading)
        if self.first_piece:
            self.next_review = min(self.next_review, now + self.first_piece / 2)
        if self.limited:
            self._read_under_limit(reading)
        else:
            self._read_lateness(reading)
        reading.hits_outweigh = self._hits_outweigh(now)
        limited, decision = self.limited, self.controller.review(reading)
        if self.limited and not limited:
            self._pile = in_flight
            self._pile_top = [
                each
                for stats, mark in self.members.items()
                for each in stats.latest
                if each.started >= mark.at and each.baseline.weight
            ]
        if self.limited and not 0.5 < self.controller.unloaded < 2:
            self._rescale(self.controller.unloaded)
        if self.controller.window is not self._window:
            self._new_cohort()
        return decision

    def _rescale(self, factor: float) -> None:
        """Multiply the members' baselines by `factor`, so the tests for late, stuck and cache hit follow."""
        for stats in self.members:
            stats.rescale(factor)
        self._work *= factor
        self.service_time *= factor
        self.controller.rescale()

    def flooded_since(self, waiters: Waiters) -> None:
        """These waiters are reason enough for a limit, which the next review sets."""
        self.sightings.flooded, self.next_review = True, -inf
        self.queue_began = min(each.started for samples in waiters.values() for each in samples)

    def note_look(self, waiters: Waiters, now: float) -> None:
        if waiters:
            answered = (
                stats.first_pieces and stats.first_pieces.has_come(each)
                for stats in waiters
                for each in waiters[stats]
            )
            self._waits_later = 2 * sum(map(bool, answered)) > count_of(waiters)
        self.sightings.note_look(waiters, self.members, self.controller.decision.state is State.DIP, now)

    def _sight(self, reading: Reading) -> Sight | None:
        """Return the direct evidence of a queue, if any: from first pieces, or else from the last look.

        First pieces tell more than a look, as they include the wait at any pool that comes before them.
        """
        flooded, now = self.sightings.flooded, reading.now
        sight = self.sightings.take(self.in_sight)
        streams = [(stats, pieces) for stats in self.members if (pieces := stats.streams(now))]
        if len(streams) < len(self.members) or self._waits_later or not (flooded or self.in_sight):
            is_lost, self.first_piece = self.first_piece and self.in_sight and not self.sightings.keys, 0.0
            return Sight(0, False, refuted=True) if is_lost else sight
        self.first_piece = max(pieces.usual for _, pieces in streams)
        waiting = sum(len(pieces.overdue(stats.running, 1, now)) for stats, pieces in streams)
        not_streamed = sum(max(0.0, pieces.gap - 1) for _, pieces in streams)
        turn = reading.usual.service_time / max(1, reading.in_flight - waiting)  # between two admissions
        room = (GAIN - 1) * self.first_piece / turn + SPARE / 2 + not_streamed
        refuted = False
        for _, pieces in streams:
            if flooded:
                pieces.expect_nothing()
            elif self.controller.held.drained:
                refuted |= not pieces.expect(OVERDUE * pieces.usual + GAIN * turn * pieces.gap, now)
        return Sight(waiting, flooded, room, RECENT * max(self.first_piece, turn), refuted)

    def _usual(self, now: float) -> Usual:
        """Average the members' baselines, weighted by how many requests of each were served lately."""
        mix = [(baseline, count) for baseline, count in self._mix.items() if baseline.weight]
        total = sum(count for _, count in mix)
        if not total:
            so_far = max(stats.time_so_far(now) for stats in self.members)
            return Usual(so_far or self.service_time or 1.0, 1.0, 1.0, 0.0, 0.0, 0.0)
        service_time = sum(each.mean * count for each, count in mix) / total
        return Usual(
            service_time,
            spread=sum(each.spread * count for each, count in mix) / total,
            # The errors of several baselines average out.
            weight=1 / sum((count / total) ** 2 / each.weight for each, count in mix),
            age=max(self.late_since - (stats.born or 0.0) for stats in self.members) / service_time,
            loss=sum(each.loss * count for each, count in mix) / total,
            busy=sum(mark.throughput * stats.baseline.mean for stats, mark in self.members.items()),
        )

    def _hits_outweigh(self, now: float) -> bool:
        """Whether a limit would refuse more cache hits than it would save of the other requests.

        Hits wait for nothing, so they are served even in a flood, but a limit cannot tell them apart.
        """
        marks = [stats.mark for stats in self.members]
        demand, hits = (
            sum(mark.demand for mark in marks),
            sum(each.hit_share * each.mark.demand for each in self.members),
        )
        if hits < FEWEST_HITS * demand or not demand:
            return False
        throughput = sum(mark.throughput for mark in marks)
        others = throughput * (1 - hits / demand) if self.limited else throughput - hits
        return hits > 1.1 * others * demand / max(demand - hits, 1e-9)

    def _read_lateness(self, reading: Reading) -> None:
        """Fill in the fields of the reading that apply while there is no limit."""
        members, now = self.members, reading.now
        self._overtaking, self.overrun = 0.0, True
        reading.served = self._served
        reading.late = sum(stats.evidence for stats in members) > CHANCE_EVIDENCE
        reading.leaving = sum(each.leaving * each.evidence for each in members) / (
            sum(each.evidence for each in members) or 1.0
        )
        reading.demand_rose = _exceeds(members, lambda each: RISE * each.late_since.long_run, now)
        self.surged = reading.surged = _surged(members, now)
        stopped = [each for each in members if each.missing > 1 or each.failing > FAILING]
        evident = sum(each.missing + 2 * FEW * (each.failing > FAILING) - 0.5 for each in stopped) > FEW
        offered = sum(each.offered - each.late_since.offered for each in stopped)
        unserved = offered - sum(each.served - each.late_since.served for each in stopped)
        reading.all_late = evident and unserved > UNSERVED * offered and _surged(stopped, now)

    def _read_under_limit(self, reading: Reading) -> None:
        """Fill in the fields of the reading that apply under a limit."""
        lane, controller = self.lane, self.controller
        lane.observe(reading.now)
        reading.routes = len(self.members)
        reading.queued, reading.pressed = lane.queue.size, lane.waits.pressed
        reading.shedding = bool(lane.waits.shed_below)
        reading.most_wait = bool(self.sightings.do_wait(self.members))
        crowded = lane.in_flight > 2 * GAIN * controller.held.knee + 2
        self.overrun = (
            reading.in_flight > 2 * GAIN * controller.held.knee + 2
            or reading.cohort.quick_end > 2 * GAIN * controller.unloaded
        )
        self.crowded_out = not crowded and reading.cohort.quick_end > GAIN**2 * controller.unloaded
        # Under a long tail some requests are prompt even behind a queue, so it takes more of them.
        clogged = reading.in_flight > 2 * GAIN * reading.busy * controller.unloaded + 2
        # The pile has halved, so it was a queue; its longest work remains.
        if lane.in_flight < self._pile / 2:
            clogged &= lane.in_flight <= lane.limit.value + 1
        else:
            clogged |= crowded
        reading.overtaken = clogged and self._overtaking > (0.4 if reading.usual.spread < 0.8 else 0.7)
        if reading.cohort.complete and self._pile_top and reading.usual.weight < UNSURE:
            top = measure(self._pile_top, reading.now)
            reading.pile_slowdown = inf if top.loss > 0.2 else top.slowdown
        oldest = [each.baseline.mean for stats in self.members for each in islice(stats.running, FEW)]
        reading.longest = self._longest = max(oldest, default=0.0)

    def _new_cohort(self) -> None:
        self._window, self._cohort = self.controller.window, []
        self._measured, self._next_measure = Measure(), -inf
        for stats, mark in self.members.items() if self._window is ALREADY_LATE else ():
            running = islice(stats.running, LARGEST_COHORT)
            self._cohort += [each for each in running if each.started >= mark.at and each.baseline.weight]

    def _measure(self, now: float) -> Measure:
        """Return what the cohort shows so far. It is measured at most three times in a service time."""
        (_, end, fewest), cohort = self._window, self._cohort
        if now < end or now < self._next_measure:
            return self._measured
        self._next_measure = now + self.service_time / 3
        if len(cohort) >= fewest or self._window is ALREADY_LATE:
            self._measured = measure(cohort, now, self._longest)
        # A far too low limit fills the cohort slowly, so report part of it early.
        elif self.limited and len(cohort) > FEW + 1:
            early = measure(cohort, now, self._longest)
            self._measured = Measure(quick_end=early.quick_end, left_out=early.left_out)
        return self._measured


def _most_are_older(stats: RouteStats, started: float, service_times: float) -> bool:
    """Whether most of the route's requests are stuck, or began `service_times` before `started`."""
    middle = next(islice(stats.running, len(stats.running) // 2, None), None)
    overdue = middle is not None and started - middle.started > service_times * middle.baseline.mean
    return overdue or stats.stuck > len(stats.running) + 1


def _surged(routes: Iterable[RouteStats], now: float) -> bool:
    """Whether demand has jumped to `SURGE` times its earlier level, or much new long work has appeared."""
    routes = list(routes)
    newcomers = sum(each.newcomers for each in routes)
    return newcomers >= 2 * FEW or _exceeds(
        routes, lambda each: SURGE * max(each.late_since.throughput, each.carried), now
    )


def _exceeds(routes: Iterable[RouteStats], rate: Callable[[RouteStats], float], now: float) -> bool:
    """Whether requests have come faster than `rate` a second since the routes turned late, beyond chance."""
    offered = expected = 0.0
    for each in routes:
        offered += each.offered - each.late_since.offered
        expected += rate(each) * (now - each.late_since.at)
    return beyond_chance(offered, expected)
