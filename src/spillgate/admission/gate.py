"""The one entrance to the admission core: offer a request, release its permit.

A call may answer other waiters, or raise events. Those are left in `outbox` for the driver to deliver.
The driver also calls `expire` for each ticket, at `next_check`.
"""

from collections.abc import Callable
from math import inf

from spillgate.admission import loans
from spillgate.admission.events import LimitChanged
from spillgate.admission.lane import Lane, Permit, Route, Ticket
from spillgate.admission.limit.in_force import Basis
from spillgate.admission.limit.passes import Passes
from spillgate.admission.limit.route_watch import RouteWatch
from spillgate.admission.limit.seeing import see
from spillgate.admission.limit.sight import EVENT, Sighting
from spillgate.admission.loop.parking import Parking
from spillgate.admission.metering import Metering
from spillgate.admission.policy import Policy
from spillgate.admission.request import IDLE_LANES, STALLED, SUBSCRIPTIONS, Request
from spillgate.admission.routes import RouteTable
from spillgate.admission.scheduler import OVERLOAD, Scheduler
from spillgate.admission.shadow import Shadow
from spillgate.admission.stats.recorder import Recorder
from spillgate.admission.tenancy.accounting import Accounting
from spillgate.admission.tenancy.prices import next_price_check
from spillgate.terms import SERVED, Outcome, Reason, Refusal

# The pressure, from 0 to 1, at which each tier is refused, from SHEDDABLE up.
PRESSURE_THRESHOLDS = (0.8, 0.85, 0.9, 0.95)
MOST_QUEUED_BYTES = 64 * 1024 * 1024  # of request bodies, in all queues together


class Gate:
    def __init__(
        self, policy: Policy, chance: Callable[[], float], wall: Callable[[float], float] = float
    ) -> None:
        """`wall` gives the time that all processes agree on, for a time on the gate's own clock."""
        self.policy = policy
        self.pressure = 0.0  # the driver keeps this up to date
        self.draining = False
        self._scheduler = Scheduler(policy, chance)
        self.metering = Metering(self._scheduler)
        self.tally = self._scheduler.tally
        self.outbox = self._scheduler.outbox
        self.recorder: Recorder | None = None
        self.passes: dict[tuple[str, str], Passes] = {}  # by lane and route, for routes that have been calm
        self._wall = wall
        self._last_offer = -inf
        if policy.tenants:
            self.open_accounting()
        self.start_over()

    def start_over(self) -> None:
        """Forget all work that is running or waiting, as a forked child must."""
        policy, scheduler = self.policy, self._scheduler
        scheduler.forget_waiters()
        self.passes.clear()
        self._shadow = Shadow(scheduler) if policy.shadow else None
        self._route_table = RouteTable(policy, scheduler, self._wall)
        self._routes, self._route = self._route_table.routes, self._route_table.find
        scheduler.route_of = self._route
        self.parking = Parking(scheduler, policy.max_wait)
        self.waiting_rooms = self.parking.lane, scheduler.quota_room.lane  # lanes in which nothing runs

    def offer(
        self, request: Request, now: float, park: bool = False, again: bool = False
    ) -> Permit | Ticket | Refusal:
        """Admit, queue or refuse a request.

        `park` says that the event loop is behind, so the request should wait for it. `again` says that the
        request has been offered before, and was parked.
        """
        route = self._routes.get((request.lane, request.route)) or self._route(request.lane, request.route)
        if now >= self.tally.spell_ends or now >= self.tally.summary_due:
            self.tick(now)
        if self.recorder is not None and not again:
            if now >= self.recorder.due:
                self.tick(now)
            self.recorder.offered(request, route, now)
        if again and self.policy.off:
            return self._scheduler.grant(request, route, now)
        if self.draining and not (request.inner or request.firm or again):
            return self._scheduler.refuse(request, route.lane, Reason.DRAINING, now)
        park = park and not self.parking.lets_pass(route, now)
        if route.watch is not None and not park and route.watch.offered(now):
            self._issue_passes(route, now)
        reason = None
        if request.deadline != inf or request.age or self.pressure:
            reason = self._objection(request, route, now)
        if reason is None and (request.tenant is not None or self._scheduler.accounting is not None):
            reason = self._tenancy_objection(request, route.lane, now)
        if self._shadow is not None:
            return self._shadow.admit(request, route, reason, now)
        if reason is Reason.QUOTA:
            self._scheduler.hold_for_quota(ticket := Ticket(request, now), route.lane, now)
            return ticket.answer or ticket
        if reason is not None:
            return self._scheduler.refuse(request, route.lane, reason, now)
        if park:
            return self.parking.park(request, route.lane, now)
        return self._scheduler.place(request, route, now)

    def _issue_passes(self, route: Route, now: float) -> None:
        assert isinstance(route.watch, RouteWatch)
        if (
            self._scheduler.accounting is None
            and self.pressure < PRESSURE_THRESHOLDS[0]
            and not self.draining
        ):
            self.passes[route.lane.name, route.name] = route.watch.issue_passes(now)
        elif (passes := self.passes.get((route.lane.name, route.name))) is not None:
            passes.withdraw()

    def offer_inner(self, request: Request, parent: Permit, now: float) -> Permit | Ticket | Refusal:
        """Offer work done on behalf of `parent`. If their lane is full, it may borrow the parent's slot."""
        route = self._route(request.lane, request.route)
        shares_lane = parent.route is not None and parent.route.lane is route.lane and self._shadow is None
        accounting = self._scheduler.accounting
        shares_lane &= accounting is None or not accounting.over_quota(request, False, now)
        full = route.lane.in_flight >= route.lane.limit.value
        if shares_lane and full and parent.loan is None and request.deadline > now:
            if self.recorder is not None:
                self.recorder.offered(request, route, now)
            return loans.lend(self._scheduler, parent, request, route, now)
        answer = self.offer(request, now)
        if shares_lane and isinstance(answer, Ticket):
            loans.add_waiting_child(parent, answer)
        return answer

    def _objection(self, request: Request, route: Route, now: float) -> Reason | None:
        if request.deadline <= now:
            return Reason.EXPIRED
        if request.firm:
            return None
        if request.deadline == inf and request.age > route.lane.waits.bound:
            return Reason.STALE
        if self.pressure >= PRESSURE_THRESHOLDS[request.criticality]:
            return Reason.PRESSURE
        return None

    def open_accounting(self) -> Accounting:
        accounting = self._scheduler.accounting = self._scheduler.accounting or Accounting(
            self.policy.tenants
        )
        return accounting

    def _tenancy_objection(self, request: Request, lane: Lane, now: float) -> Reason | None:
        accounting, self._last_offer = self.open_accounting(), now
        if accounting.over_quota(request, True, now):
            return Reason.QUOTA
        behind = request.firm and self._scheduler.lines.first(request) is not None
        if self._shadow is None and (behind or accounting.awaits_price(request, now)):
            return Reason.QUOTA
        if lane.name in IDLE_LANES:
            return None
        accounting.queue_of(lane, now)
        accounting.queue_of(self.parking.lane, now)
        queueless = lane.waits.max_wait == 0 and not request.firm and lane.limit.basis is not Basis.UNPROVEN
        return OVERLOAD if queueless and accounting.must_yield(request, lane, now) else None

    def release(self, permit: Permit, now: float) -> None:
        """Give back the slot, ending with `permit.outcome`. A second release does nothing."""
        if permit.route is not None:
            if self.recorder is not None:
                self.recorder.ended(permit, permit.route, now)
            if permit.loan is not None and permit.lender is None:
                loans.hand_slot_to_child(self._scheduler, permit, now)
            if permit.reservation is not None:
                self.open_accounting().close_reservation(permit, permit.outcome is SERVED, now)
            self._leave(permit, permit.route, permit.outcome, now)

    def _leave(self, permit: Permit, route: Route, outcome: Outcome | None, now: float) -> None:
        if permit.lender is not None:
            loans.end_loan(self._scheduler, permit, now)
            return
        lane = route.lane
        if self._shadow is not None:
            self._shadow.leave(permit, lane, now)
        if lane.waits.shed_below:
            self._scheduler.credit_slack(lane, now)
        if permit.account is not None and self.parking.lane.queue.size and self._last_offer <= permit.started:
            # Requests are waiting, yet none came in while this one ran: it held the loop all that time.
            self.open_accounting().charge_loop(self.parking.lane, permit.request, now - permit.started, now)
        self._scheduler.unseat(permit, route, outcome is not None, now)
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
                lane.waits.note_wasted()
        if lane.lotteries and (lottery := lane.lotteries.get(permit.request.criticality)):
            lottery.released += 1
        if lane.limit.ceiling is not None:
            lane.limit.review_ceiling(outcome is SERVED, lane.service_time, now)
        if route.watch is not None:
            route.watch.end(permit, outcome, now)
        if route.lane.queue.size:
            route.lane.observe(now)
            self._scheduler.dispatch(route.lane, now)

    def move(self, permit: Permit, lane: str, now: float) -> bool:
        """Move running work to another lane; false if that is full or the permit is released.

        The time in the lane that it leaves is not taken as a latency sample.
        """
        route = self._route(lane, permit.request.route)
        if permit.route is None or route.lane.in_flight >= route.lane.limit.value:
            return False
        if permit.route.lane.name not in IDLE_LANES:
            permit.worked += now - permit.started
        self._leave(permit, permit.route, None, now)
        self._scheduler.seat(permit, route, now)
        return True

    def vacate(self, permit: Permit, now: float) -> None:
        """Give back a slot that no work has used, and so is no latency sample."""
        if permit.route is not None:
            if permit.reservation is not None:
                self.open_accounting().close_reservation(permit, False, now)
            self._leave(permit, permit.route, None, now)

    def reenter(self, permit: Permit, now: float) -> Permit | Ticket:
        """Like `resume`, for admitted work that gave its slot back. This work never passes the limit."""
        self._scheduler.seat(permit, self._route(STALLED, ""), now)
        answer = self.resume(permit, now)
        if isinstance(answer, Ticket):
            answer.firm = True
        return answer

    def resume(self, permit: Permit, now: float) -> Permit | Ticket:
        """Bring moved work back to its own lane, ahead of all other waiters.

        The work is never refused. If no slot frees up within the lane's `patience`, it runs beyond the limit.
        """
        if permit.route is None:
            return permit
        route = self._route(permit.request.lane, permit.request.route)
        if self._shadow is None and route.lane.in_flight >= route.lane.limit.value:
            ticket = Ticket(permit.request, now, begun=True, resumes=permit)
            self._scheduler.add(ticket, route)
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

    def is_shedding(self, request: Request, now: float) -> bool:
        """Whether the lane, the loop or the process that this request is bound for refuses on arrival."""
        if (route := self._routes.get((request.lane, request.route))) is None:
            return False
        lane = route.lane
        if lane.waits.shed_below or (lane.waits.max_wait == 0 and lane.in_flight >= lane.limit.value):
            return True
        if self.parking.lane.waits.shed_below and not self.parking.lets_pass(route, now):
            return True
        return self.draining or self.pressure >= PRESSURE_THRESHOLDS[request.criticality]

    def is_quick(self, request: Request) -> bool:
        """Whether work like this is known to end within a millisecond."""
        route = self._routes.get((request.lane, request.route))
        return route is not None and route.watch is not None and route.watch.quick

    def next_check(self, ticket: Ticket, now: float) -> float:
        """When to call `expire`: when the ticket is due, or sooner, as its lane may begin to shed."""
        assert ticket.route is not None
        lane = ticket.route.lane
        if ticket.route is self._scheduler.quota_room:
            is_first = self._scheduler.lines.first(ticket.request) is ticket
            return now + next_price_check(0.0 if is_first else now - ticket.since)
        return min(lane.due(ticket), now + max(1.0, lane.service_time / 2))

    def expire(self, ticket: Ticket, now: float) -> None:
        route, room = ticket.route, self._scheduler.quota_room
        if route is room:
            self._scheduler.review_quota(ticket, now)
        elif route is not None and route.watch is not None:
            route.watch.review(now)
        if ticket.route is not None and ticket.route is not room:
            lane = ticket.route.lane
            lane.observe(now)
            if self._scheduler.expire(ticket, now) and lane is not self.parking.lane:
                self._scheduler.dispatch(lane, now)

    def withdraw(self, ticket: Ticket, now: float) -> None:
        """The waiter has gone. If it had just been given a slot, that is passed on."""
        if ticket.route is not None:
            if not ticket.gone:
                self._scheduler.note_giving_up(ticket, ticket.route.lane, now)
            self._scheduler.abandon(ticket, now)
        elif isinstance(permit := ticket.answer, Permit) and permit.route and ticket.resumes is None:
            self.vacate(permit, now)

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
            self.outbox.append(ticket)
        elif isinstance(ticket.answer, Permit):
            self.left_before_start(ticket.answer, now)

    def left_before_start(self, permit: Permit, now: float) -> bool:
        """Like `caller_left`, for a request that already has its permit. True if the work is dropped."""
        dropped = permit.route is not None and self._drops_the_gone(permit.route.lane)
        if dropped:
            self.vacate(permit, now)
            self.tally.abandoned += 1
        return dropped

    def _drops_the_gone(self, lane: Lane) -> bool:
        """Whether this lane drops the waiters whose callers have hung up."""
        return bool(lane.waits.shed_below) if lane is self.parking.lane else not lane.limit.gives_way(0)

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
        elif route.lane is self.parking.lane:
            self.parking.let_go(ticket, now)
        elif route.lane.limit.gives_way(route.lane.in_flight):
            scheduler.start(ticket, now)
        else:
            scheduler.answer(ticket, scheduler.refuse(ticket.request, route.lane, OVERLOAD, now), now)

    def hung_up(self, permit: Permit, now: float) -> None:
        """The caller of running work has gone. The work goes on, and keeps its slot."""
        permit.hung_up = True
        if permit.route is not None and permit.route.watch is not None:
            permit.route.watch.hung_up(permit, now)

    def first_piece(self, permit: Permit, now: float) -> None:
        """A streamed answer has sent its first content."""
        permit.streaming = True
        if permit.route is not None and permit.route.watch is not None:
            permit.route.watch.first_piece(permit, now)

    def see(self, sightings: list[Sighting], now: float) -> None:
        """Take in what a look has found, after a `LookWanted`."""
        if self._scheduler.accounting is not None:
            waiting = {permit for each in sightings if each.kind != EVENT for permit in each.permits}
            self._scheduler.accounting.refund_waiting(waiting, now)
        for learner in self._route_table.learners():
            see(learner, sightings, now)

    def push_back(self, permit: Permit, now: float) -> None:
        """A shared upstream refused a call that this work made, so its lane should run less at once."""
        if (route := permit.route) is None or self._shadow is not None or route.lane.name in IDLE_LANES:
            return
        if route.watch is not None:
            route.watch.end_calm()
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
            limits = [lane.limit.value for lane in lanes if lane.limit.basis is not Basis.UNPROVEN]
            loop_is_full = now - max(self.parking.lane.waits.last_loss) < 1
            self.recorder.sample(
                sum(limits) or None, sum(lane.in_flight for lane in lanes), loop_is_full, now
            )

    def observe(self, now: float) -> Recorder:
        for passes in self.passes.values():
            passes.withdraw()  # their holders may not be noting when they end
        self.recorder = self._scheduler.recorder = self.recorder or Recorder(self.policy.shadow, now)
        return self.recorder

    def follow(self, policy: Policy, now: float) -> None:
        """Take on new settings. Work in flight runs on, and a lower limit is reached by draining."""
        scheduler, self.policy = self._scheduler, policy
        for passes in self.passes.values():
            passes.withdraw()
        scheduler.enforcing = not (policy.shadow or policy.off)
        scheduler.max_queue, self.parking.lane.waits.max_wait = policy.max_queue, policy.max_wait
        self.tally.shadow = policy.shadow
        self._shadow = (self._shadow or Shadow(scheduler)) if policy.shadow else None
        if self.recorder is not None:
            self.recorder.switch(policy.shadow)
        if policy.tenants or scheduler.accounting is not None:
            self.open_accounting().quotas.plans = policy.tenants
        self._route_table.follow(policy, now)
        for ticket in scheduler.quota_room.lane.queue.tickets():
            self.expire(ticket, now)
        for lane in self.lanes():
            for ticket in lane.queue.tickets() if policy.shadow or policy.off else ():
                scheduler.start(ticket, now)
            scheduler.dispatch(lane, now)
        for ticket in self.parking.lane.queue.tickets() if policy.shadow or policy.off else ():
            self.parking.let_go(ticket, now)

    def busy(self, now: float) -> bool:
        """Whether any work is running or waiting. Subscriptions may stay open for ever, and do not count."""
        lanes = [*self.waiting_rooms, *self.lanes()]
        return any(lane.in_flight or lane.queue.size for lane in lanes if lane.name != SUBSCRIPTIONS)

    def under_pressure(self, permit: Permit, now: float) -> bool:
        lanes = [self.parking.lane] if permit.route is None else [self.parking.lane, permit.route.lane]
        return self.pressure >= PRESSURE_THRESHOLDS[0] or any(lane.under_pressure(now) for lane in lanes)

    def lanes(self) -> dict[Lane, list[str]]:
        """Every lane in use, with the names of its routes."""
        for passes in self.passes.values():
            passes.settle()
        lanes: dict[Lane, list[str]] = {}
        for route in self._routes.values():
            lanes.setdefault(route.lane, []).append(route.name)
        return lanes
