"""Shadow mode: admit everything at once, and count what enforcing would have refused.

Under a fixed limit, the work over the limit is what would have queued. It adds up to a backlog, and once
that backlog would outlast a waiter's patience, newcomers count as refused. Their work is then left out of
the reckoning, as it would not have run.

A learned limit needs experiments, which shadow mode may not run. There a request counts as refused when
its route is slower than its baseline by more than a waiter's patience, and the work in flight is still
piling up: the service is taking in more than it finishes.
"""

from dataclasses import dataclass

from spillgate.admission.lane import Lane
from spillgate.admission.request import Permit, Request
from spillgate.admission.route import Route
from spillgate.admission.scheduler import Scheduler
from spillgate.terms import Reason


@dataclass(slots=True)
class _Ledger:
    updated: float
    excused: int = 0  # in flight, but would not be
    backlog: float = 0.0  # slot-seconds
    high_water: int = 0


class Shadow:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._ledgers: dict[Lane, _Ledger] = {}

    def admit(self, request: Request, route: Route, reason: Reason | None, now: float) -> Permit:
        lane = route.lane
        ledger = self._ledger(lane, now)
        if route.watch is None:
            full = lane.in_flight - ledger.excused >= lane.limit.value
            overloaded = full and ledger.backlog >= lane.patience * lane.limit.value
        else:
            slow = route.watch.excess > (lane.max_wait if lane.max_wait is not None else lane.base_patience)
            overloaded = slow and route.watch.suspect and lane.in_flight > ledger.high_water
            ledger.high_water = max(ledger.high_water, lane.in_flight) if slow else lane.in_flight
        permit = self._scheduler.grant(request, route, now, excused=reason is not None or overloaded)
        if permit.excused:
            self._scheduler.refuse(request, lane, reason or Reason.OVERLOAD, now)
            ledger.excused += 1
        return permit

    def leave(self, permit: Permit, lane: Lane, now: float) -> None:
        ledger = self._ledger(lane, now)
        ledger.excused = max(0, ledger.excused - permit.excused)  # its lane may have changed since
        permit.excused = False

    def _ledger(self, lane: Lane, now: float) -> _Ledger:
        ledger = self._ledgers.get(lane) or self._ledgers.setdefault(lane, _Ledger(now))
        over = lane.in_flight - ledger.excused - lane.limit.value
        ledger.backlog = max(0.0, ledger.backlog + over * (now - ledger.updated))
        ledger.updated = now
        return ledger
