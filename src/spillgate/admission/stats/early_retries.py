"""Notices retries that come before their hint.

Nothing links a retry to its refusal but its route, tenant, job and attempt number. So a retry counts as early
only when no refusal that it could follow is due yet, which makes the count a lower bound.
"""

from heapq import heappop, heappush

from spillgate.admission.request import Request
from spillgate.recent import Recent

MOST_KINDS, MOST_HINTS = 512, 128
GIVEN_UP = 10.0  # seconds past a hint, after which its caller is not expected back


class EarlyRetries:
    def __init__(self) -> None:
        self._due = Recent[list[float]](MOST_KINDS)

    def refused(self, request: Request, due: float, now: float) -> None:
        """Remember that the next attempt of this request should not come before `due`."""
        key = request.route, request.tenant, request.job, request.attempt + 1
        if (hints := self._due.find(key)) is None:
            self._due.note(key, hints := [])
        elif hints and hints[0] < now - GIVEN_UP:
            heappop(hints)
        if len(hints) < MOST_HINTS:
            heappush(hints, due)

    def is_early(self, request: Request, now: float) -> bool:
        hints = self._due.find((request.route, request.tenant, request.job, request.attempt))
        if not hints or len(hints) == MOST_HINTS:  # too many to tell
            return False
        while len(hints) > 1 and hints[0] < now - GIVEN_UP:
            heappop(hints)
        return heappop(hints) > now
