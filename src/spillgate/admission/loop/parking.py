"""The queue of requests that wait for the event loop to catch up, before they are offered to their own lane.

`pacing` says when to park a request and how many to clear; this keeps them in order of worth meanwhile.
"""

from math import inf

from spillgate.admission.in_force import Basis, Limit
from spillgate.admission.lane import BRIEF, Lane, Route, Ticket
from spillgate.admission.loop.pacing import LONGEST_DRAIN
from spillgate.admission.request import EVENT_LOOP, Request
from spillgate.admission.scheduler import OVERLOAD, Scheduler
from spillgate.terms import Refusal

DEAR = 0.002  # seconds of loop time: while parked requests cost more than this, quick routes skip parking


class Parking:
    def __init__(self, scheduler: Scheduler, max_wait: float | None) -> None:
        self.lane = scheduler.new_lane(EVENT_LOOP, Limit(1, Basis.PROVEN), max_wait)
        self.lane.waits.service_time = BRIEF
        self._route = Route("", self.lane)
        self._scheduler = scheduler
        self._dear_until = -inf

    def lets_pass(self, route: Route, now: float) -> bool:
        return now < self._dear_until and route.quick

    def park(self, request: Request, bound_for: Lane, now: float) -> Ticket | Refusal:
        lane, scheduler = self.lane, self._scheduler
        if lane.shuts_out(request, now):
            return scheduler.refuse(request, lane, OVERLOAD, now)
        if bound_for.in_flight >= bound_for.limit.value and bound_for.shuts_out(request, now):
            return scheduler.refuse(request, bound_for, OVERLOAD, now)
        scheduler.review_backlog(lane, now)
        verdict = lane.ticket_for(request, self._route, request.follow_up or lane.owes(request, now), now)
        return scheduler.enqueue(request, verdict, self._route, now)

    def pause_backlogs(self, now: float) -> None:
        """Stop starting the lanes' waiters, which would keep the loop too busy to accept new connections."""
        self._scheduler.paused_until = self._scheduler.held_back_until = now + LONGEST_DRAIN

    def resume_backlogs(self, now: float) -> None:
        scheduler = self._scheduler
        lanes, scheduler.paused, scheduler.paused_until = scheduler.paused, {}, -inf
        for lane in lanes:
            scheduler.dispatch(lane, now)

    def clear(self, count: int, cost: float, drain: float, roomy: bool, now: float) -> int:
        """Clear up to `count` parked requests to be offered again, and return how many that was.

        Each takes the loop `cost` seconds, and catching up takes `drain`. `roomy` says that the loop
        has time for all that arrive.
        """
        lane, scheduler = self.lane, self._scheduler
        lane.waits.service_time = max(BRIEF, count * cost + drain)
        lane.limit.rate = 1 / cost
        lane.limit.set(2 * (count + 1))  # so that it keeps the next batch, and one more
        self._dear_until = now + 2 * lane.waits.service_time if cost > DEAR else -inf
        if roomy:
            lane.waits.forgive()
        scheduler.held_back_until = now + BRIEF
        lane.observe(now)
        cleared = 0
        while cleared < count and lane.queue.size:
            # Brief waiters (newcomers of a shed tier) are few, and all get a turn if the oldest go first.
            ticket = oldest if (oldest := lane.queue.best(BRIEF)[0]).brief else lane.next_up(now)
            if not scheduler.expire(ticket, now):
                self.let_go(ticket, now)
                scheduler.charge_loop(lane, ticket.request, cost, now)
                cleared += 1
        return cleared

    def let_go(self, ticket: Ticket, now: float) -> None:
        scheduler = self._scheduler
        scheduler.remove(ticket, True, now)
        ticket.cleared = True
        scheduler.tally.parked += 1
        if scheduler.recorder is not None:
            scheduler.recorder.of(self._route).wait.add(now - ticket.since)
        scheduler.outbox.append(ticket)
