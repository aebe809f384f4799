"""The one entrance to the admission core: offer a request, release its permit.

`offer` gives a permit, a ticket or a refusal. From then on, `running` has the calls for a permit, and
`waiting` those for a ticket. The driver must call `waiting.expire` for each ticket, at `waiting.next_check`.

A call may answer other waiters, or raise events. Those are left in `outbox` for the driver to deliver.
"""

from collections.abc import Callable
from math import inf

from spillgate.admission import loans
from spillgate.admission.lane import Lane, Permit, Route, Ticket
from spillgate.admission.limit.sight import Sighting
from spillgate.admission.limit.watch import RouteWatch
from spillgate.admission.loop.parking import Parking
from spillgate.admission.metering import Metering
from spillgate.admission.passes import Passes
from spillgate.admission.policy import Policy
from spillgate.admission.request import IDLE_LANES, SUBSCRIPTIONS, Request
from spillgate.admission.routes import RouteTable
from spillgate.admission.running import RunningWork
from spillgate.admission.scheduler import OVERLOAD, Scheduler
from spillgate.admission.shadow import Shadow
from spillgate.admission.stats.recorder import Recorder
from spillgate.admission.tenancy.accounting import Accounting
from spillgate.admission.waiting import WaitingWork
from spillgate.terms import Reason, Refusal

# The pressure, from 0 to 1, at which each tier is refused, from SHEDDABLE up.
PRESSURE_THRESHOLDS = (0.8, 0.85, 0.9, 0.95)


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
        self.is_over_quota = self._scheduler.is_over_quota
        self.tally = self._scheduler.tally
        self.outbox = self._scheduler.outbox
        self.recorder: Recorder | None = None
        self.passes: dict[tuple[str, str], Passes] = {}  # by lane and route, for routes that have been calm
        self._wall = wall
        if policy.tenants:
            self.open_accounting()
        self.start_over()

    def start_over(self) -> None:
        """Forget all work that is running or waiting, as a forked child must."""
        policy, scheduler = self.policy, self._scheduler
        scheduler.forget_waiters()
        self.passes.clear()
        self._route_table = RouteTable(policy, scheduler, self._wall)
        self._routes, self._route = self._route_table.routes, self._route_table.find
        scheduler.route_of = self._route
        self.parking = Parking(scheduler, policy.max_wait)
        self.waiting_rooms = self.parking.lane, scheduler.quota_room.lane  # lanes in which nothing runs
        self.running = RunningWork(scheduler, self.parking.lane)
        self.waiting = WaitingWork(scheduler, self.parking, self.running)
        self.release = self.running.release
        self.running.shadow = Shadow(scheduler, policy) if policy.shadow else None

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
        if self.draining and not (request.inner or request.never_shed or again):
            return self._scheduler.refuse(request, route.lane, Reason.DRAINING, now)
        park = park and not self.parking.lets_pass(route, now)
        if route.watch is not None and not park and route.watch.offered(now):
            self._issue_passes(route, now)
        reason = None
        if request.deadline != inf or request.age or self.pressure:
            reason = self._objection(request, route, now)
        if reason is None and (request.tenant is not None or self._scheduler.accounting is not None):
            reason = self._tenancy_objection(request, route.lane, now)
        if self.running.shadow is not None:
            return self.running.shadow.admit(request, route, reason, now)
        if reason is Reason.QUOTA:
            self._scheduler.hold_for_quota(ticket := Ticket(request, now), route.lane, now)
            return ticket.answer or ticket
        if reason is not None:
            return self._scheduler.refuse(request, route.lane, reason, now)
        if park:
            self.running.last_offer = now
            return self.parking.park(request, route.lane, now)
        return self._scheduler.place(request, route, now)

    def _issue_passes(self, route: Route, now: float) -> None:
        assert isinstance(route.watch, RouteWatch)
        is_easy = self.pressure < PRESSURE_THRESHOLDS[0] and not self.draining
        if is_easy and self._scheduler.accounting is None:
            self.passes[route.lane.name, route.name] = route.watch.passes.issue(now)
        elif (passes := self.passes.get((route.lane.name, route.name))) is not None:
            passes.withdraw()

    def offer_inner(self, request: Request, parent: Permit, now: float) -> Permit | Ticket | Refusal:
        """Offer work done on behalf of `parent`. If their lane is full, it may borrow the parent's slot."""
        route = self._route(request.lane, request.route)
        shares_lane = parent.route is not None and parent.route.lane is route.lane and not self.policy.shadow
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
        if request.never_shed:
            return None
        if request.deadline == inf and route.lane.waits.is_stale(request, now):
            return Reason.STALE
        if self.pressure >= PRESSURE_THRESHOLDS[request.criticality]:
            return Reason.PRESSURE
        return None

    def open_accounting(self) -> Accounting:
        self._scheduler.accounting = self._scheduler.accounting or Accounting(self.policy.tenants)
        return self._scheduler.accounting

    def _tenancy_objection(self, request: Request, lane: Lane, now: float) -> Reason | None:
        accounting = self.open_accounting()
        if accounting.over_quota(request, True, now):
            return Reason.QUOTA
        behind = request.never_shed and self._scheduler.lines.first(request) is not None
        if self.running.shadow is None and (behind or accounting.awaits_price(request, now)):
            return Reason.QUOTA
        if lane.name in IDLE_LANES:
            return None
        queueless = lane.waits.max_wait == 0 and not (request.never_shed or lane.limit.gives_way(0))
        return OVERLOAD if queueless and lane.must_yield(request, now) else None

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
        return route is not None and route.quick

    def see(self, sightings: list[Sighting], now: float) -> None:
        """Take in what a look has found, after a `LookWanted`."""
        for learner in self._route_table.learners():
            learner.see(sightings, now)

    def tick(self, now: float) -> None:
        """Do what falls due with time, without waiting for another request."""
        if now >= self.tally.spell_ends:
            self.outbox.append(self.tally.end_spell())
        elif now >= self.tally.summary_due:
            self.outbox.append(self.tally.summarise(now))
        if self.recorder is not None and now >= self.recorder.due:
            lanes = [lane for lane in self.lanes() if lane.name not in IDLE_LANES]
            limit = sum(lane.limit.named or 0 for lane in lanes)
            loop_is_full = now - max(self.parking.lane.waits.last_loss) < 1
            self.recorder.sample(limit, sum(lane.in_flight for lane in lanes), loop_is_full, now)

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
        if self.tally.shadow != policy.shadow and self.tally.spell_ends < inf:
            self.outbox.append(self.tally.end_spell())
        self.tally.shadow = policy.shadow
        if self.running.shadow is not None:
            self.running.shadow.end(now)
        self.running.shadow = Shadow(scheduler, policy) if policy.shadow else None
        if self.recorder is not None:
            self.recorder.switch(policy.shadow)
        if policy.tenants or scheduler.accounting is not None:
            self.open_accounting().quotas.plans = policy.tenants
        self._route_table.follow(policy, now)
        for ticket in scheduler.quota_room.lane.queue.tickets():
            self.waiting.expire(ticket, now)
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
            passes.report()
        lanes: dict[Lane, list[str]] = {}
        for route in self._routes.values():
            lanes.setdefault(route.lane, []).append(route.name)
        return lanes
