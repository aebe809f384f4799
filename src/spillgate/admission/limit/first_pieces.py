"""The time to a streamed answer's first piece, which shows a remote queue long before the answer ends.

A queue is served in order. So a request counts as waiting if its first piece is overdue and no later request
has had one. A long prompt, or an answer that is not streamed, is soon overtaken and then counts no more.

Late first pieces alone prove nothing. What marks a model whose slots are full is that the number of streams
stays flat while the line grows: in a stall, or when all prompts turn long, it falls, and on a model that is
merely slower under load it rises.
"""

from collections import deque
from collections.abc import Collection, Reversible
from math import expm1, inf, sqrt
from typing import NamedTuple

from spillgate.admission.limit.readings import beyond_chance
from spillgate.admission.limit.timing import CLIP, LEAST_ROOT, Sample

MEMORY = 32  # first pieces over which the usual time is averaged
FAR = 6  # times the usual time: a new route does not learn from a crowded request that took longer
FEWEST = 4  # first pieces, or waiting streams, that are enough to go by
RAREST = 4  # requests for each that streams, past which a route's first pieces say too little
AT_ONCE = 0.01  # seconds: a first piece that comes sooner is a greeting, and no work lies before it
LONGEST_SHARE = 0.5  # of the whole answer's time, past which its first piece is no earlier evidence
FLAT = 0.1  # the number of streams counts as flat while it moves by at most this share, plus 2
SHORTEST_LINE = 0.3  # the fewest waiters, as a share of the streams: fewer could gather before those move
STILL_LATE = 0.7  # the share of first pieces that, if they are late under a limit, show it to be useless


class Census(NamedTuple):
    """A route's counts at one review."""

    at: float
    streams: int
    pieces: int  # first pieces so far


class FirstPieces:
    def __init__(self) -> None:
        self.usual = 0.0  # seconds, with no queue
        self.gap = 1.0  # requests for each that streams
        self._weight = self._pieces = 0
        self._latest = 0  # the number of the last request to begin that has had its first piece
        self._under_way = 0.0  # streams, averaged over a few service times
        self._history: deque[Census] = deque(maxlen=512)
        self._bound = self._bound_since = inf  # what a limit should keep the time under
        self._late_share, self._late_time = 0.0, 0.0

    def note(self, sample: Sample, limited: bool, now: float) -> None:
        took, self._pieces = now - sample.started, self._pieces + 1
        young = self._weight < MEMORY and not limited and took < FAR * (self.usual or took)
        # A request that found fewer in flight than usually stream at once met no queue. A new route has no
        # good average yet, so it also goes by the latest count.
        is_new = self._pieces <= 2 * MEMORY and self._history
        uncrowded = sample.crowd + 1 < (
            max(self._under_way, self._history[-1].streams + 1) if is_new else self._under_way
        )
        if young or uncrowded:
            self._weight = min(MEMORY, self._weight + 1)
            root = sqrt(self.usual or took)
            self.usual = max(LEAST_ROOT, root + (min(sqrt(took), CLIP * root) - root) / self._weight) ** 2
        # `gap` averages the step in request numbers between first pieces. An overtaken request counts as 0,
        # to offset the step that skipped it. Callers who leave a long line would inflate the steps, so those
        # of crowded requests count only under a limit or on a young route.
        # long line would leave gaps too.
        if self._latest and (young or uncrowded or limited):
            self.gap += (max(0, sample.number - self._latest) - self.gap) / (MEMORY / 2)
        self._latest = max(self._latest, sample.number)
        if sample.started >= self._bound_since:
            self._late_share += ((took > self._bound) - self._late_share) / 8
            self._late_time += (took - self._late_time) / 4

    def review(self, running: Collection[Sample], unanswered: int, service_time: float, now: float) -> None:
        last, streams = self._history[-1].at if self._history else now, len(running) - unanswered
        self._under_way -= (streams - self._under_way) * expm1((last - now) / (service_time or inf) / 4)
        self._history.append(Census(now, streams, self._pieces))

    def are_usable(self, service_time: float) -> bool:
        """Whether first pieces are usable evidence: common, and early in the answer but not instant."""
        is_early = AT_ONCE < self.usual < LONGEST_SHARE * service_time
        return is_early and self._weight >= FEWEST and self.gap < RAREST

    def has_come(self, sample: Sample) -> bool:
        """Whether the request has had its first piece, or was overtaken."""
        return sample.number <= self._latest

    def overdue(self, running: Reversible[Sample], factor: float, now: float) -> set[Sample]:
        """The requests that have waited for `factor` times the usual, and are not overtaken."""
        found = set()
        for sample in reversed(running):
            if sample.number and self.has_come(sample):
                break
            if sample.number and now - sample.started >= factor * self.usual:
                found.add(sample)
        return found

    def show_full_slots(self, waiting: Collection[Sample], held_back: float) -> bool:
        """Whether, since the oldest of these began, the streams have stayed flat and the line has grown.

        `held_back` more wait before a limit; infinitely many, if it is refusing them.
        """
        if len(waiting) < FEWEST * self.gap or not self._history:
            return False
        began = min(each.started for each in waiting)
        since = [each for each in self._history if each.at >= began] or [self._history[-1]]
        streams, let_through = since[-1].streams, self._pieces - since[0].pieces
        is_flat = all(abs(each.streams - streams) <= 2 + FLAT * streams for each in since)
        grows = beyond_chance((len(waiting) + held_back) / self.gap, let_through)
        return is_flat and grows and let_through >= FEWEST and len(waiting) >= SHORTEST_LINE * streams

    def expect(self, bound: float, now: float) -> bool:
        """Check that the limit helps: returns False if most first pieces still take over `bound` seconds.

        The time that they take then becomes the usual time. Call it while a limit keeps the line short.
        """
        self._bound, self._bound_since = bound, min(self._bound_since, now)
        if refuted := self._late_share > STILL_LATE:
            self.usual = max(self.usual, self._late_time)
            self.expect_nothing()
        return not refuted

    def expect_nothing(self) -> None:
        self._bound_since, self._late_share = inf, 0.0
