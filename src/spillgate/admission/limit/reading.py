"""All that the controller is told of a group of routes."""

from dataclasses import dataclass

from spillgate.admission.limit.baseline import SHORTEST
from spillgate.admission.limit.measure import ALARM, LATE, MARGIN, Mark, Measure
from spillgate.admission.limit.route_stats import RouteStats
from spillgate.admission.limit.sight import SeenLine

YOUNG = 12  # service times for which a route is young


@dataclass
class Reading:
    members: dict[RouteStats, Mark]  # with their counts from when they turned late
    now: float
    wall: float  # the same moment, on the clock that all processes share
    queued: int  # at a ramp or at the limit
    shedding: bool
    line: SeenLine
    cohort: Measure  # the oldest that was not yet complete
    dipped: Measure | None  # what a dip has just shown, against the baseline as it was

    def __post_init__(self) -> None:
        now, routes, marks = self.now, self.members.keys(), self.members.items()
        known = [each for stats in routes for each in stats.known]
        self.in_flight = sum(len(stats.running) for stats in routes)  # without stuck work
        self.late = sum(stats.lateness.evidence for stats in routes) > ALARM / 2  # nearly all requests are
        self.young = all(mark.at - stats.known_since < YOUNG * stats.baseline.value for stats, mark in marks)
        self.stalled = all(stats.is_stalled(now) for stats in routes)
        self.busy = sum(stats.busy for stats in routes)
        self.least = max((each.least for each in known), default=0.0)  # as a `Baseline` has these two
        self.pace = min((each.pace for each in known), default=0.0)
        # A pool may be full because its holders are slow, or its database is full. Its size is then no knee.
        seen = self.line.knee
        self.counted = seen if seen is not None and (seen < LATE * self.busy or not self.least) else None
        # The baseline of the work that holds the slots, where long requests weigh more; and of requests.
        self.service_time = self.mean_time = max(SHORTEST, *(stats.service_time(now) for stats in routes))
        if self.busy > SHORTEST:
            self.service_time = sum(each.value**2 * each.rate for each in known) / self.busy
            self.mean_time = self.busy / sum(each.rate for each in known)
        # Since they turned late, in requests: served, expected at the earlier rate, and found stuck.
        self.usual_busy = sum(mark.busy for _, mark in marks)
        self.is_cut = self.busy * MARGIN < self.usual_busy and not self.young  # less is served than then
        work = sum(stats.work - mark.work for stats, mark in marks)
        self.served = work / self.mean_time if known else sum(stats.served for stats in routes)
        self.expected = sum(mark.busy * (now - mark.at) for _, mark in marks) / self.mean_time
        self.passed = sum(stats.passed - mark.passed for stats, mark in marks)
        self.lasted = max(self.mean_time, now - min(mark.at for _, mark in marks))
