"""The time to a streamed answer's first piece, which shows a remote queue long before the answer ends.

A queue is served in order. So a request counts as waiting if its first piece is overdue and no later request
has had one. A long prompt, or an answer that is not streamed, is soon overtaken and then counts no more.
"""

from collections.abc import Iterable
from math import expm1, sqrt

from spillgate.admission.limit.timing import CLIP, LEAST_ROOT, Sample

MEMORY = 32  # first pieces
FAR = 6  # times the usual time: a new route does not learn from a crowded request that took longer
RAREST = 4  # requests for each that streams, past which a route's first pieces say too little
AT_ONCE = 0.01  # seconds: a first piece that comes sooner is a greeting, and no work lies before it
LONGEST_SHARE = 0.5  # of the whole answer's time, past which its first piece is no earlier evidence


class FirstPieces:
    def __init__(self) -> None:
        self.usual = 0.0  # seconds, with no queue
        self.gap = 1.0  # requests for each that streams
        self._weight = 0
        self._latest = 0  # the number of the last request to begin that has had its first piece
        self._under_way = 0.0  # requests, averaged over a few service times

    def note(self, sample: Sample, limited: bool, now: float) -> None:
        took = now - sample.started
        young = self._weight < MEMORY and not limited and took < FAR * (self.usual or took)
        if young or sample.crowd + 1 < self._under_way:  # there are slots for that many, so it met no queue
            self._weight = min(MEMORY, self._weight + 1)
            root = sqrt(self.usual or took)
            self.usual = max(LEAST_ROOT, root + (min(sqrt(took), CLIP * root) - root) / self._weight) ** 2
            if self._latest:  # one that was overtaken counts as 0, which makes up for the gap that it left
                self.gap += (max(0, sample.number - self._latest) - self.gap) / max(8, self._weight)
        self._latest = max(self._latest, sample.number)

    def review(self, under_way: int, service_times: float) -> None:
        """`service_times` have passed since the last review."""
        self._under_way -= (under_way - self._under_way) * expm1(-service_times / 4)

    def tell(self, service_time: float) -> bool:
        """Whether they are worth going by."""
        return (
            self._weight >= RAREST
            and self.gap < RAREST
            and AT_ONCE < self.usual < LONGEST_SHARE * service_time
        )

    def has_come(self, sample: Sample) -> bool:
        """Whether the request has had its first piece, or was overtaken."""
        return sample.number <= self._latest

    def overdue(self, newest_first: Iterable[Sample], factor: float, now: float) -> set[Sample]:
        """The running requests that have waited for `factor` times the usual, and are not overtaken."""
        found = set()
        for sample in newest_first:
            if sample.number and self.has_come(sample):
                break
            if sample.number and now - sample.started > factor * self.usual:
                found.add(sample)
        return found
