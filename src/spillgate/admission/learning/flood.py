"""Notices that far more requests arrive than their routes have lately been able to serve.

An experiment keeps its waiters until the verdict, in case the service is only slow. But a service that is
only slow gets no more requests than before, and under a flood that patience piles up callers who will time
out.
"""

from spillgate.admission.lane import CROWD, Lane

FACTOR = 2  # times the best recent throughput


class Flood:
    def __init__(self, lane: Lane) -> None:
        self.is_on = False
        self._lane = lane
        self._surplus = 0.0  # arrivals beyond that rate, since they were last within it
        self._counted = 0
        self._updated: float | None = None

    def update(self, throughput: float, now: float) -> None:
        lane, elapsed = self._lane, 0.0 if self._updated is None else now - self._updated
        surplus = self._surplus + lane.contenders - self._counted - FACTOR * throughput * elapsed
        enough = CROWD + lane.limit.value
        self._surplus, self.is_on = min(2 * enough, max(0.0, surplus)), surplus > enough
        self._counted, self._updated = lane.contenders, now
