"""What can happen to a request in a queue: its time runs out, its caller leaves, or its body is too big."""

from spillgate.admission.lane import Lane, Permit, Ticket
from spillgate.admission.loop.parking import Parking
from spillgate.admission.queue.wait_policy import BURST
from spillgate.admission.running import RunningWork
from spillgate.admission.scheduler import OVERLOAD, Scheduler
from spillgate.admission.tenancy.prices import next_price_check

MOST_QUEUED_BYTES = 64 * 1024 * 1024  # of request bodies, in all queues together


class WaitingWork:
    def __init__(self, scheduler: Scheduler, parking: Parking, running: RunningWork) -> None:
        self._scheduler, self._parking, self._running = scheduler, parking, running

    def moves_quickly(self, ticket: Ticket) -> bool:
        """Whether the wait is likely to be so short that a timer and a listener would cost more."""
        route = ticket.route
        return route is not None and (route.lane is self._parking.lane or route.quick)

    def next_check(self, ticket: Ticket, now: float) -> float:
        """When to call `expire`: when the ticket is due, or sooner, as its lane may begin to shed."""
        assert ticket.route is not None
        lane = ticket.route.lane
        if ticket.route is self._scheduler.quota_room:
            is_first = self._scheduler.lines.first(ticket.request) is ticket
            return now + next_price_check(0.0 if is_first else now - ticket.since)
        return min(lane.due(ticket), now + max(1.0, lane.waits.service_time / 2))

    def expire(self, ticket: Ticket, now: float) -> None:
        route, room = ticket.route, self._scheduler.quota_room
        if route is room:
            self._scheduler.review_quota(ticket, now)
        elif route is not None and route.watch is not None:
            route.watch.review(now)
        if ticket.route is not None and ticket.route is not room:
            lane = ticket.route.lane
            lane.observe(now)
            lane.waits.review(False, now)  # with no newcomers, nothing else would end the shedding
            if self._scheduler.expire(ticket, now) and lane is not self._parking.lane:
                self._scheduler.dispatch(lane, now)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """The waiter has gone. If it had just been given a slot, that is passed on."""
        if ticket.route is not None:
            if not ticket.gone:
                self._scheduler.note_giving_up(ticket, ticket.route.lane, now)
            self._scheduler.abandon(ticket, now)
        elif isinstance(permit := ticket.answer, Permit) and permit.route and ticket.resumes is None:
            self._running.release(permit, now, is_used=False)

    def caller_left(self, ticket: Ticket, now: float) -> None:
        """Handle a waiter whose caller has hung up. A dropped ticket gets no answer.

        Without a shedder the work would still run, and a webhook's sender may rely on that. So the waiter is
        dropped only where there is evidence of a bottleneck.
        """
        if ticket.route is not None and not self._drops_the_gone(ticket.route.lane):
            self._scheduler.note_giving_up(ticket, ticket.route.lane, now)
            ticket.gone = True
        elif ticket.route is not None:
            self.withdraw(ticket, now)
            self._scheduler.outbox.append(ticket)
        elif isinstance(ticket.answer, Permit):
            self.left_before_start(ticket.answer, now)

    def left_before_start(self, permit: Permit, now: float) -> bool:
        """Like `caller_left`, for a request that already has its permit. True if the work is dropped."""
        if permit.route is not None and permit.request.age > BURST:
            permit.route.lane.waits.front_overran = now
        dropped = permit.route is not None and self._drops_the_gone(permit.route.lane)
        if dropped:
            self._running.release(permit, now, is_used=False)
            self._scheduler.tally.abandoned += 1
        return dropped

    def _drops_the_gone(self, lane: Lane) -> bool:
        """Whether this lane drops the waiters whose callers have hung up."""
        return bool(lane.waits.shed_below) if lane is self._parking.lane else not lane.limit.gives_way(0)

    def weigh(self, ticket: Ticket, size: int, now: float) -> None:
        """Count the `size` bytes of body that a waiter keeps in memory.

        If the total would pass MOST_QUEUED_BYTES, the wait ends now: the request moves on, or is refused.
        """
        scheduler, route = self._scheduler, ticket.route
        if route is None:
            return
        if scheduler.queued_bytes + size <= MOST_QUEUED_BYTES:
            ticket.size = size
            scheduler.queued_bytes += size
        elif route.lane is self._parking.lane:
            self._parking.let_go(ticket, now)
        elif route.lane.limit.gives_way(route.lane.in_flight):
            scheduler.start(ticket, now)
        else:
            scheduler.answer(ticket, scheduler.refuse(ticket.request, route.lane, OVERLOAD, now), now)
