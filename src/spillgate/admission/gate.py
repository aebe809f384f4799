"""The one entrance to the admission core: offer a request, release its permit.

A call may answer other waiters, or raise events. Those are left in `outbox` for the driver to deliver.
The driver also calls `expire` for each ticket, at `next_look`.
"""

from collections.abc import Callable
from math import inf

from spillgate.admission.directory import Directory
from spillgate.admission.events import LimitChanged
from spillgate.admission.lane import Lane
from spillgate.admission.limit import Basis
from spillgate.admission.parking import Parking
from spillgate.admission.policy import Policy
from spillgate.admission.records.recorder import Recorder
from spillgate.admission.request import (
    IDLE_LANES,
    STALLED,
    SUBSCRIPTIONS,
    Permit,
    Request,
    Ticket,
)
from spillgate.admission.route import Route
from spillgate.admission.scheduler import OVERLOAD, Scheduler
from spillgate.admission.shadow import Shadow
from spillgate.admission.tenancy.books import Books
from spillgate.terms import SERVED, Outcome, Reason, Refusal

# The pressure, from 0 to 1, at which each tier is refused, from SHEDDABLE up.
PRESSURE_THRESHOLDS = (0.8, 0.85, 0.9, 0.95)


class Gate:
    def __init__(self, policy: Policy, chance: Callable[[], float]) -> None:
        self.policy = policy
        self.pressure = 0.0  # the driver keeps this up to date
        self.draining = False
        self._scheduler = Scheduler(policy, chance)
        self.tally = self._scheduler.tally
        self.outbox = self._scheduler.outbox
        self.recorder: Recorder | None = None
        self._shadow = Shadow(self._scheduler) if policy.shadow else None
        self._directory = Directory(policy, self._scheduler)
        self._routes, self._route = self._directory.routes, self._directory.find
        self._scheduler.route_of = self._route
        self._last_offer = -inf
        if policy.tenants:
            self.open_books()
        self.parking = Parking(self._scheduler, policy.max_wait)

    def offer(
        self, request: Request, now: float, park: bool = False, again: bool = False
    ) -> Permit | Ticket | Refusal:
        """`again` says that the request has been offered before, and was parked."""
        route = self._routes.get((request.lane, request.route)) or self._route(request.lane, request.route)
        if now >= self.tally.spell_ends or now >= self.tally.summary_due:
            self.tick(now)
        if self.recorder is not None and not again:
            if now >= self.recorder.due:
                self.tick(now)
            self.recorder.offered(request, route, now)
        if self.draining and not (request.inner or again):
            return self._scheduler.refuse(request, route.lane, Reason.DRAINING, now)
        if route.watch is not None and now >= route.watch.next_review:
            route.watch.learner.review(route.watch, now)
        reason = None
        if request.deadline != inf or request.age or self.pressure:
            reason = self._objection(request, route, now)
        if reason is None and (request.tenant is not None or self._scheduler.books is not None):
            reason = self._tenancy_objection(request, route.lane, now)
        if self._shadow is not None:
            return self._shadow.admit(request, route, reason, now)
        if reason is not None:
            return self._scheduler.refuse(request, route.lane, reason, now)
        if park and not self.parking.lets_pass(route, now):
            return self.parking.park(request, route.lane, now)
        return self._scheduler.place(request, route, now)

    def _objection(self, request: Request, route: Route, now: float) -> Reason | None:
        if route.too_late(request, now):
            return Reason.EXPIRED
        if request.deadline == inf and request.age > route.lane.base_patience:
            return Reason.STALE
        if self.pressure >= PRESSURE_THRESHOLDS[request.criticality]:
            return Reason.PRESSURE
        return None

    def open_books(self) -> Books:
        books = self._scheduler.books = self._scheduler.books or Books(self.policy.tenants)
        return books

    def _tenancy_objection(self, request: Request, lane: Lane, now: float) -> Reason | None:
        books, self._last_offer = self.open_books(), now
        if books.over_quota(request, True, now):
            return Reason.QUOTA
        if lane.name in IDLE_LANES:
            return None
        books.queue_of(lane, now)
        books.queue_of(self.parking.lane, now)
        queueless = lane.max_wait == 0 and lane.limit.basis is not Basis.RAMP
        return OVERLOAD if queueless and books.must_yield(request, lane, now) else None

    def charge(self, permit: Permit, resource: str, amount: float, now: float) -> None:
        if self._scheduler.books is not None:
            self._scheduler.books.quotas.bill(
                permit.request.tenant, resource, amount, permit.reserved or {}, now
            )

    def release(self, permit: Permit, now: float) -> None:
        """Give back the slot, ending with `permit.outcome`. A second release does nothing."""
        if permit.route is not None:
            if self.recorder is not None:
                self.recorder.ended(permit, permit.route, now)
            self._leave(permit, permit.route, permit.outcome, now)

    def _leave(self, permit: Permit, route: Route, outcome: Outcome | None, now: float) -> None:
        lane = route.lane
        if self._shadow is not None:
            self._shadow.leave(permit, lane, now)
        if lane.mood.strict_below:
            self._scheduler.credit_slack(lane, now)
        if permit.account is not None and self.parking.lane.queue.size and self._last_offer <= permit.started:
            # Requests are waiting, yet none came in while this one ran: it held the loop all that time.
            self.open_books().charge_loop(self.parking.lane, permit.request, now - permit.started, now)
        self._scheduler.unseat(permit, route, outcome is not None, now)
        if outcome is SERVED:
            route.note_served(now - permit.started, now)
            if route.watch is None or lane.queue.size or lane.mood.strict_below:
                crowd = 0 if permit.sample is None else permit.sample.crowd
                lane.note_release(permit.request.criticality, now - permit.started, crowd)
        if lane.lotteries and (lottery := lane.lotteries.get(permit.request.criticality)):
            lottery.released += 1
        if lane.limit.ceiling is not None:
            lane.limit.review_ceiling(outcome is SERVED, lane.service_time, now)
        if route.watch is not None:
            route.watch.end(permit, outcome, now)
        if route.lane.queue.size:
            self._scheduler.dispatch(route.lane, now)

    def move(self, permit: Permit, lane: str, now: float) -> bool:
        """Carry running work over to another lane, if that has room. The time so far is no latency sample."""
        route = self._route(lane, permit.request.route)
        if permit.route is None or route.lane.in_flight >= route.lane.limit.value:
            return False
        self._leave(permit, permit.route, None, now)
        self._scheduler.seat(permit, route, now)
        return True

    def vacate(self, permit: Permit, now: float) -> None:
        """Give back a slot that no work has used, and so is no latency sample."""
        if permit.route is not None:
            self._leave(permit, permit.route, None, now)

    def reenter(self, permit: Permit, now: float) -> Permit | Ticket:
        """Like `resume`, for admitted work that gave its slot back. It never passes the limit."""
        self._scheduler.seat(permit, self._route(STALLED, ""), now)
        answer = self.resume(permit, now)
        if isinstance(answer, Ticket):
            answer.firm = True
        return answer

    def resume(self, permit: Permit, now: float) -> Permit | Ticket:
        """Bring moved work back to its own lane. It goes before all other waiters, and is never refused."""
        if permit.route is None:
            return permit
        route = self._route(permit.request.lane, permit.request.route)
        if self._shadow is None and route.lane.in_flight >= route.lane.limit.value:
            ticket = Ticket(permit.request, route, now, resumes=permit)
            route.lane.queue.add(ticket)
            return ticket
        self._leave(permit, permit.route, None, now)
        self._scheduler.seat(permit, route, now)
        return permit

    def moves_quickly(self, ticket: Ticket) -> bool:
        """Whether the wait is likely to be so short that a timer and a listener would cost more."""
        route = ticket.route
        return route is not None and (
            route.lane is self.parking.lane or bool(route.watch and route.watch.quick)
        )

    def next_look(self, ticket: Ticket, now: float) -> float:
        """When to call `expire`: when the ticket is due, or sooner, as its lane's patience may change."""
        assert ticket.route is not None
        lane = ticket.route.lane
        return min(lane.due(ticket), now + 2 * lane.base_patience)

    def expire(self, ticket: Ticket, now: float) -> None:
        route = ticket.route
        if route is not None and route.watch is not None and now >= route.watch.next_review:
            route.watch.learner.review(route.watch, now)
        if ticket.route is not None:
            lane = ticket.route.lane
            if self._scheduler.expire(ticket, now) and lane is not self.parking.lane:
                self._scheduler.dispatch(lane, now)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """The waiter has gone. If it had just been given a slot, that is passed on."""
        if ticket.route is not None:
            lane = ticket.route.lane
            self._scheduler.remove(ticket)
            self._scheduler.note_hang_up(ticket, lane, now)
            if self.recorder is not None and ticket.resumes is None:
                self.recorder.abandoned(
                    ticket.request, self._route(ticket.request.lane, ticket.request.route)
                )
        elif isinstance(permit := ticket.answer, Permit) and permit.route and ticket.resumes is None:
            self._leave(permit, permit.route, None, now)

    def hung_up(self, permit: Permit, now: float) -> None:
        """The caller of running work has gone. The work goes on, and keeps its slot."""
        permit.hung_up = True
        if permit.sample is not None and permit.route is not None and permit.route.watch is not None:
            permit.route.watch.hung_up(permit.sample, now)

    def push_back(self, permit: Permit, now: float) -> None:
        """A shared upstream refused a call that this work made, so its lane should run less at once."""
        if (route := permit.route) is None or self._shadow is not None or route.lane.name in IDLE_LANES:
            return
        limit = route.lane.limit
        before = limit.value
        limit.push_back(permit.started, route.lane.in_flight, now)
        if limit.value != before:
            self.outbox.append(LimitChanged((route.name,), before, limit.value, "a shared upstream refused"))

    def tick(self, now: float) -> None:
        """Do what falls due with time, without waiting for another request."""
        if now >= self.tally.spell_ends:
            self.outbox.append(self.tally.end_spell())
        elif now >= self.tally.summary_due:
            self.outbox.append(self.tally.summarise(now))
        if self.recorder is not None and now >= self.recorder.due:
            lanes = [lane for lane in self.lanes() if lane.name not in IDLE_LANES]
            limits = [lane.limit.value for lane in lanes if lane.limit.basis is not Basis.RAMP]
            loop_is_full = now - max(self.parking.lane.mood.last_loss) < 1
            self.recorder.sample(
                sum(limits) or None, sum(lane.in_flight for lane in lanes), loop_is_full, now
            )

    def observe(self, now: float) -> Recorder:
        self.recorder = self._scheduler.recorder = self.recorder or Recorder(self.policy.shadow, now)
        return self.recorder

    def follow(self, policy: Policy, now: float) -> None:
        """Take on new settings. Work in flight runs on, and a lower limit is reached by draining."""
        scheduler, self.policy = self._scheduler, policy
        scheduler.max_queue, self.parking.lane.max_wait = policy.max_queue, policy.max_wait
        self.tally.shadow = policy.shadow
        self._shadow = (self._shadow or Shadow(scheduler)) if policy.shadow else None
        if self.recorder is not None:
            self.recorder.switch(policy.shadow)
        if policy.tenants or scheduler.books is not None:
            self.open_books().quotas.plans = policy.tenants
        self._directory.follow(policy, now)
        for lane in self.lanes():
            for ticket in lane.queue.tickets() if policy.shadow else ():
                scheduler.start(ticket, now)
            scheduler.dispatch(lane, now)

    def busy(self, now: float) -> bool:
        """Whether any work is running or waiting. Subscriptions may stay open for ever, and do not count."""
        lanes = [self.parking.lane, *self.lanes()]
        return any(lane.in_flight or lane.queue.size for lane in lanes if lane.name != SUBSCRIPTIONS)

    def under_pressure(self, permit: Permit, now: float) -> bool:
        lanes = [self.parking.lane] if permit.route is None else [self.parking.lane, permit.route.lane]
        return self.pressure >= PRESSURE_THRESHOLDS[0] or any(lane.under_pressure(now) for lane in lanes)

    def lanes(self) -> dict[Lane, list[str]]:
        """Every lane in use, with the names of its routes."""
        lanes: dict[Lane, list[str]] = {}
        for route in self._routes.values():
            lanes.setdefault(route.lane, []).append(route.name)
        return lanes
