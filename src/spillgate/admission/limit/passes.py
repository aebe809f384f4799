"""Lets most requests of a calm route through with no decision, no lock and no timing.

A busy route of short requests shows its health in a small sample of them. While it is calm, each request that
the gate admits earns a few *passes*, on which an adapter waves the next ones through. They are counted later,
many at a time, which costs a fraction of counting each as it comes.

What must stay true:

- A holder is in `running` until it is taken out, exactly once: by its own `finish`, or by `seat`.
- `seat` makes it an ordinary admitted request. That happens when anything is unusual about it, when someone
  asks what is in flight, and at the first sign of trouble on its route. So the controller misses no work.
- Only `admits`, `take`, `finish` and `void` may be called without the lock. Each of their steps is atomic.
"""

from collections import deque
from math import inf
from typing import Protocol

from spillgate.admission.lane import Permit, Route
from spillgate.admission.limit.route_stats import RouteStats, kind_of
from spillgate.admission.request import Request
from spillgate.admission.scheduler import Scheduler


class Holder(Protocol):
    """A request that runs on a pass."""

    request: Request
    started: float
    answered: float | None  # as a permit's
    seated: Permit | None


class Passes:
    def __init__(self, route: Route, stats: RouteStats, scheduler: Scheduler) -> None:
        self.running: dict[Holder, int] = {}  # with their places in the route's order
        self.recorded = False  # whether a recorder needs the time at which each holder ends
        self._route = route
        self._stats = stats
        self._scheduler = scheduler
        self._left = self._room = 0
        self._until = -inf
        self._done: deque[tuple[Request, float, float]] = deque()  # with its start and its end

    def admits(self, request: Request, now: float) -> bool:
        return (
            self._left > 0
            and now < self._until
            and len(self.running) < self._room
            and now < request.deadline
            and not (request.age or request.tenant)
        )

    def take(self, holder: Holder) -> None:
        self._left -= 1
        self.running[holder] = self._stats.begun = self._stats.begun + 1

    def finish(self, holder: Holder, now: float) -> bool:
        """Note that the holder was served. False if it has been seated, and so has a permit to release."""
        if self.running.pop(holder, 0):
            self._done.append((holder.request, holder.started, now))
            return True
        return False

    def issue(self, count: int, room: int, until: float) -> None:
        """Replace any unused passes with `count` new ones, good until `until`. `room` may run at once."""
        self._left, self._room, self._until = count, room, until
        self.recorded = self._scheduler.recorder is not None

    def void(self) -> None:
        self._left = 0

    def count_finished(self) -> None:
        done = [self._done.popleft() for _ in range(len(self._done))]
        self._stats.offered += len(done)
        self._stats.served += len(done)
        admitted = self._scheduler.tally.admitted
        for request, _, _ in done:
            admitted[request.criticality] += 1
        if done and self._scheduler.recorder is not None:
            self._scheduler.recorder.served_on_passes(self._route, done)

    def seat(self, holders: list[Holder]) -> None:
        """Turn these holders into ordinary admitted requests, each with a permit and a sample."""
        route, scheduler, stats = self._route, self._scheduler, self._stats
        for holder in holders:
            if number := self.running.pop(holder, 0):
                request, started = holder.request, holder.started
                stats.offered += 1
                if scheduler.recorder is not None:
                    scheduler.recorder.offered(request, route, started)
                permit = holder.seated = scheduler.count_admission(request, route, started)
                permit.answered = holder.answered
                scheduler.occupy(permit, route, started)
                permit.sample = stats.begin_late(started, kind_of(request), number, len(self.running))
        if holders:
            stats.sort_running()

    def report(self) -> None:
        """Bring the gate's counts up to date: seat the running holders, and count the finished ones."""
        self.seat(list(self.running))
        self.count_finished()

    def withdraw(self) -> None:
        self.void()
        self.report()
