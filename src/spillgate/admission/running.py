"""What can happen to admitted work: it ends, changes lanes, begins to stream, or meets a refusal."""

from math import inf

from spillgate.admission import loans
from spillgate.admission.events import LimitChanged
from spillgate.admission.lane import Lane, Permit, Route, Ticket
from spillgate.admission.request import IDLE_LANES, STALLED
from spillgate.admission.scheduler import Scheduler
from spillgate.admission.shadow import Shadow
from spillgate.terms import SERVED, Outcome


class RunningWork:
    def __init__(self, scheduler: Scheduler, parked: Lane) -> None:
        """`parked` is the lane of the requests that wait for the event loop."""
        self._scheduler, self._parked = scheduler, parked
        self.shadow: Shadow | None = None  # set in shadow mode
        self.last_offer = -inf  # when a request last came in

    def release(self, permit: Permit, now: float, is_used: bool = True) -> None:
        """Give back the slot, with `permit.outcome` if work has used it. A second release does nothing."""
        if permit.route is not None:
            outcome = permit.outcome if is_used else None
            if self._scheduler.recorder is not None and is_used:
                self._scheduler.recorder.ended(permit, permit.route, now)
            if permit.loan is not None and permit.lender is None:
                loans.hand_slot_to_child(self._scheduler, permit, now)
            if permit.reservation is not None:
                assert self._scheduler.accounting is not None  # it gave the permit its reservation
                self._scheduler.accounting.close_reservation(permit, outcome is SERVED, now)
            self._leave(permit, permit.route, outcome, now)

    def _leave(self, permit: Permit, route: Route, outcome: Outcome | None, now: float) -> None:
        if permit.lender is not None:
            loans.end_loan(self._scheduler, permit, now)
            return
        lane = route.lane
        if self._parked.queue.mixed and self._parked.queue.size and self.last_offer <= permit.started:
            # Requests are waiting, yet none came in while this one ran: it held the loop all that time.
            self._scheduler.charge_loop(self._parked, permit.request, now - permit.started, now)
        self._scheduler.unseat(permit, route, now)
        if outcome is SERVED:
            if now - permit.started < route.least:
                route.least = now - permit.started
            if permit.request.deadline != inf:
                route.note_answer(max(0.0, (permit.answered or now) - permit.started))
            if route.watch is None or lane.queue.size or lane.waits.shed_below:
                crowd = 0 if permit.sample is None else permit.sample.crowd
                lane.note_release(permit.request.criticality, now - permit.started, crowd)
        if permit.overdue and 2 * permit.overdue > now - permit.started and outcome is not None:
            too_late = (permit.answered or now) > permit.request.deadline and not permit.request.detached
            if too_late or permit.hung_up or outcome is Outcome.ABANDONED:
                lane.waits.note_wasted(now)
        if lane.lotteries and (lottery := lane.lotteries.get(permit.request.criticality)):
            lottery.released += 1
        if lane.limit.ceiling is not None:
            if outcome is SERVED:
                lane.limit.ceiling.note_served(permit.started, permit.pushed_back)
            lane.limit.review_ceiling(lane.waits.service_time, now)
        if route.watch is not None:
            route.watch.end(permit, outcome, now)
        if self.shadow is not None:
            self.shadow.leave(route, outcome in (Outcome.FAILED, Outcome.ABANDONED), now)
        elif route.lane.queue.size:
            route.lane.observe(now)
            self._scheduler.dispatch(route.lane, now)

    def move(self, permit: Permit, lane: str, now: float) -> bool:
        """Move running work to another lane; false if that is full or the permit is released.

        The time in the lane that it leaves is not taken as a latency sample.
        """
        route = self._scheduler.route_of(lane, permit.request.route)
        if permit.route is None or route.lane.in_flight >= route.lane.limit.value:
            return False
        if permit.route.lane.name not in IDLE_LANES:
            permit.worked += now - permit.started
        self._leave(permit, permit.route, None, now)
        self._scheduler.seat(permit, route, now)
        return True

    def reenter(self, permit: Permit, now: float) -> Permit | Ticket:
        """Like `resume`, for admitted work that gave its slot back. This work never passes the limit."""
        self._scheduler.seat(permit, self._scheduler.route_of(STALLED, ""), now)
        answer = self.resume(permit, now)
        if isinstance(answer, Ticket):
            answer.keeps_to_limit = True
        return answer

    def resume(self, permit: Permit, now: float) -> Permit | Ticket:
        """Bring moved work back to its own lane, ahead of all other waiters.

        The work is never refused. If no slot frees up within the lane's `patience`, it runs beyond the limit.
        """
        if permit.route is None:
            return permit
        route = self._scheduler.route_of(permit.request.lane, permit.request.route)
        if self.shadow is None and route.lane.in_flight >= route.lane.limit.value:
            ticket = Ticket(permit.request, now, begun=True, resumes=permit)
            self._scheduler.add(ticket, route)
            return ticket
        self._leave(permit, permit.route, None, now)
        self._scheduler.seat(permit, route, now)
        return permit

    def first_piece(self, permit: Permit, now: float) -> None:
        """A streamed answer has sent its first content."""
        permit.streaming = True
        if permit.route is not None and permit.route.watch is not None:
            permit.route.watch.first_piece(permit, now)

    def back_off(self, permit: Permit, now: float) -> None:
        """The work sleeps before it retries a call. That is no queue, so its time is no latency sample."""
        if permit.sample is not None:
            permit.sample.timed = False

    def push_back(self, permit: Permit, now: float) -> None:
        """A shared upstream refused a call that this work made, so its lane should run less at once."""
        if (route := permit.route) is None or self.shadow is not None or route.lane.name in IDLE_LANES:
            return
        if route.watch is not None:
            route.watch.end_calm()
        permit.pushed_back = True
        limit = route.lane.limit
        before = limit.value
        limit.push_back(permit.started, route.lane.in_flight, now)
        if limit.value != before:
            self._scheduler.outbox.append(
                LimitChanged((route.name,), before, limit.value, "a shared upstream refused")
            )
