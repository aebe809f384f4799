"""A bottleneck at work.

Every running job advances at the same speed, which depends on how many there are. So one running total of
progress serves for all of them, and each ends when that total reaches its mark.
"""

from collections import deque
from dataclasses import dataclass
from heapq import heappop, heappush
from math import inf

from spillgate.admission.lane import Permit, Ticket
from spillgate.lab.sim.replicas import Replica
from spillgate.lab.sim.scenario import Bottleneck


@dataclass(slots=True, eq=False)
class Job:
    """One request, and its caller."""

    index: int
    stream: int
    sent: float
    work: float
    replica: Replica
    permit: Permit | None = None
    ticket: Ticket | None = None
    admitted: bool = False
    running: bool = False  # in a station, and not in its line
    over: bool = False  # the service is done with it
    settled: bool = False  # the caller is done with it


class Station:
    def __init__(self, bottleneck: Bottleneck | None) -> None:
        self.next_end = inf
        self.give_up = bottleneck.give_up if bottleneck else None
        self._spec = bottleneck
        self._kind = bottleneck.kind if bottleneck else None
        self._size = bottleneck.size if bottleneck else inf
        self._line: deque[Job] = deque()
        self._marks: list[tuple[float, int, Job]] = []
        self._running = 0
        self._progress = 0.0
        self._speed = 1.0
        self._stalls = 0  # under way
        self._updated = 0.0

    def add(self, job: Job, now: float) -> None:
        self._line.append(job)
        self._update(now)

    def waiters_in_sight(self) -> set[Permit]:
        line = self._line if self._spec is not None and self._spec.local else ()
        return {job.permit for job in line if job.permit is not None and not job.over}

    def finish(self, now: float) -> Job:
        """End the job that is due."""
        job = heappop(self._marks)[2]
        self.remove(job, now)
        return job

    def remove(self, job: Job, now: float) -> None:
        job.over = True
        self._running -= job.running
        self._update(now)

    def resize(self, size: int, now: float) -> None:
        self._size = size
        self._update(now)

    def stall(self, change: int, now: float) -> None:
        """One stall more, or with -1 one fewer."""
        self._stalls += change
        self._update(now)

    def _update(self, now: float) -> None:
        self._progress += (now - self._updated) * self._speed
        self._updated = now
        line, marks, spec = self._line, self._marks, self._spec
        while line and (self._running < self._size or self._kind == "cpu"):
            if not (job := line.popleft()).over:
                job.running = True
                self._running += 1
                heappush(marks, (self._progress + job.work, job.index, job))
        while marks and marks[0][2].over:
            heappop(marks)
        self._speed = 1.0
        if self._stalls:
            self._speed, self.next_end = 0.0, inf
            return
        if spec is not None and self._kind == "cpu":
            crowding = max(1.0, self._running / self._size)
            self._speed = 1 / (crowding * (1 + spec.thrash * (crowding - 1)))
        elif spec is not None and self._kind == "batch":
            self._speed = 1 / (1 + (spec.slowdown - 1) * max(0, self._running - 1) / max(1, self._size - 1))
        self.next_end = now + max(0.0, marks[0][0] - self._progress) / self._speed if marks else inf
