"""A simulated bottleneck: the jobs that run in it, and those that wait for it.

All running jobs advance at the same speed, which depends on how many there are. So one counter, `_progress`,
tracks the work done for all of them. A job that starts when the counter is at 5.0 and needs 0.2 s of work
ends when it reaches 5.2, however the speed changes meanwhile.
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
    running: bool = False  # it has left the station's queue and begun its work
    over: bool = False  # the service is done with it
    settled: bool = False  # the caller is done with it


class Station:
    def __init__(self, bottleneck: Bottleneck | None) -> None:
        self.next_end = inf
        self.give_up = bottleneck.give_up if bottleneck else None
        self._spec = bottleneck
        self._kind = bottleneck.kind if bottleneck else None
        self._size = bottleneck.size if bottleneck else inf
        self._queue: deque[Job] = deque()
        self._finishes: list[tuple[float, int, Job]] = []  # a heap, by the `_progress` at which each job ends
        self._running = 0
        self._progress = 0.0
        self._speed = 1.0
        self._stalls = 0  # how many stalls are under way
        self._updated = 0.0

    def add(self, job: Job, now: float) -> None:
        self._queue.append(job)
        self._update(now)

    def waiters_in_sight(self) -> set[Permit]:
        """The permits of the jobs that wait here, if this is a local pool. Others cannot be seen."""
        queue = self._queue if self._spec is not None and self._spec.local else ()
        return {job.permit for job in queue if job.permit is not None and not job.over}

    def finish(self, now: float) -> Job:
        """End the job that is due."""
        job = heappop(self._finishes)[2]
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
        """Begin a stall if `change` is 1, or end one if it is -1. Stalls may overlap."""
        self._stalls += change
        self._update(now)

    def _update(self, now: float) -> None:
        self._progress += (now - self._updated) * self._speed
        self._updated = now
        queue, finishes, spec = self._queue, self._finishes, self._spec
        while queue and (self._running < self._size or self._kind == "cpu"):
            if not (job := queue.popleft()).over:
                job.running = True
                self._running += 1
                heappush(finishes, (self._progress + job.work, job.index, job))
        while finishes and finishes[0][2].over:
            heappop(finishes)
        self._speed = 1.0
        if self._stalls:
            self._speed, self.next_end = 0.0, inf
            return
        if spec is not None and self._kind == "cpu":
            crowding = max(1.0, self._running / self._size)
            self._speed = 1 / (crowding * (1 + spec.thrash * (crowding - 1)))
        elif spec is not None and self._kind == "batch":
            self._speed = 1 / (1 + (spec.slowdown - 1) * max(0, self._running - 1) / max(1, self._size - 1))
        self.next_end = now + max(0.0, finishes[0][0] - self._progress) / self._speed if finishes else inf
