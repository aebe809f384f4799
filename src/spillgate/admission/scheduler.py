"""Hands out slots and places in queues.

What must stay true:

- A lane's `in_flight` is the number of unreleased permits whose route is in that lane.
- A ticket leaves its queue exactly once, with one answer or none if it was withdrawn.
- No waiter is left in a queue while there is room for it. A freed slot is handed over at once,
  unless the event loop must first catch up.
"""

from collections.abc import Callable
from dataclasses import replace
from math import inf

from spillgate.admission.events import Event, LookWanted, SheddingStarted
from spillgate.admission.in_force import Basis, Limit
from spillgate.admission.lane import Lane, Permit, Route, Ticket
from spillgate.admission.policy import MOST_IDLE, Policy
from spillgate.admission.queue.hint import quota_hint, retry_hint
from spillgate.admission.queue.ledger import Accounts
from spillgate.admission.queue.order import Queue
from spillgate.admission.queue.wait_policy import LONGEST_WAIT, Lesson
from spillgate.admission.request import IDLE_LANES, QUOTAS, Request
from spillgate.admission.stats.recorder import Recorder
from spillgate.admission.stats.tally import Tally
from spillgate.admission.tenancy.accounting import Accounting
from spillgate.admission.tenancy.plans import plan_of
from spillgate.admission.tenancy.prices import QuotaLines
from spillgate.recent import Recent
from spillgate.terms import Reason, Refusal

OVERLOAD, QUOTA, EXPIRED = Reason.OVERLOAD, Reason.QUOTA, Reason.EXPIRED
UNSURE_HINT = 1.0  # seconds of retry hint, when quota is left but running work may yet use it up


def longest_wait_for_price(lane: Lane) -> float:
    return LONGEST_WAIT if lane.waits.max_wait is None else lane.waits.max_wait


class Scheduler:
    def __init__(self, policy: Policy, chance: Callable[[], float]) -> None:
        self.max_queue = policy.max_queue
        self.tally = Tally(policy.shadow)
        self.recorder: Recorder | None = None  # None until something observes the gate
        self.route_of: Callable[[str, str], Route]
        self.outbox: list[Ticket | Route | Event | LookWanted] = []  # answered tickets, and new routes
        self.held_back_until = -inf  # until then, empty slots are due to a busy event loop, not to low demand
        self.paused_until = -inf  # until then backlogs do not start, so that the event loop can catch up
        self.paused: dict[Lane, None] = {}  # the lanes whose backlogs wait for that pause to end
        self.accounting: Accounting | None = None  # None until there are tenants
        self.enforcing = not (policy.shadow or policy.off)
        self.chance = chance
        self.forget_waiters()

    def forget_waiters(self) -> None:
        self.queued_bytes = 0
        self.accounts: Accounts = Recent(MOST_IDLE)
        self.quota_room = Route("", self.new_lane(QUOTAS, Limit(1), None))
        self.lines: QuotaLines[Ticket] = QuotaLines()  # the waiters of `quota_room`, by tenant and route
        self.outbox.clear()
        if self.accounting is not None:
            self.accounting.quotas.forget_running()

    def new_lane(self, name: str, limit: Limit, max_wait: float | None, lesson: Lesson | None = None) -> Lane:
        return Lane(name, limit, max_wait, Queue(self.accounts, self.weight_of), lesson or Lesson())

    def weight_of(self, tenant: str | None) -> float:
        return 1.0 if self.accounting is None else plan_of(self.accounting.quotas.plans, tenant).weight

    def is_over_quota(self, request: Request, now: float) -> bool:
        accounting = self.accounting
        if accounting is None or not self.enforcing:
            return False
        return accounting.over_quota(request, False, now) or accounting.awaits_price(request, now)

    def place(self, request: Request, route: Route, now: float) -> Permit | Ticket | Refusal:
        lane = route.lane
        full = lane.in_flight >= lane.limit.value
        if not (full or lane.queue.size or lane.waits.shed_below):
            return self.grant(request, route, now)
        if full and lane.shuts_out(request, now):
            return self.refuse(request, lane, OVERLOAD, now)
        if lane.limit.ceiling is not None:
            lane.limit.review_ceiling(lane.waits.service_time, now)
            self.dispatch(lane, now)
        self.review_backlog(lane, now)
        if (verdict := lane.judge(request, route, self.chance, self.max_queue, now)) is None:
            return self.grant(request, route, now)
        return self.enqueue(request, verdict, route, now)

    def enqueue(
        self, request: Request, verdict: Ticket | Reason, route: Route, now: float
    ) -> Ticket | Refusal:
        """Carry out the lane's verdict. In a full queue, a waiter that is worth less makes way."""
        lane = route.lane
        if not isinstance(verdict, Ticket):
            return self.refuse(request, lane, verdict, now)
        if lane.queue.size >= self.max_queue and not request.never_shed:
            lane.waits.note_wasted(now)
            if (victim := lane.victim_for(verdict, now)) is None:
                return self.refuse(request, lane, OVERLOAD, now)
            self.answer(victim, self.refuse(victim.request, lane, OVERLOAD, now), now)
        self.add(verdict, route)
        return verdict

    def add(self, ticket: Ticket, route: Route) -> None:
        lane, ticket.route = route.lane, route
        if not lane.queue.size or ticket.since < lane.waiting_since:
            lane.waiting_since = ticket.since
        lane.queue.add(ticket)
        self.queued_bytes += ticket.size
        if not (ticket.begun or ticket.set_aside or ticket.request.never_shed):
            lane.waits.join(ticket, lane.in_flight - lane.stuck)
            lane.observe(ticket.since)

    def remove(self, ticket: Ticket, served: bool, now: float) -> None:
        if ticket.route is None:
            return
        if ticket.route is self.quota_room:
            self.lines.remove(ticket)
        lane, ticket.route = ticket.route.lane, None
        lane.queue.remove(ticket)
        self.queued_bytes -= ticket.size
        lane.waits.leave(ticket, served)

    def review_backlog(self, lane: Lane, now: float) -> None:
        """Start or stop shedding if need be, and expire the lowest rank's oldest waiter if it is due."""
        if lane.queue.size and lane.limit.basis is not Basis.UNPROVEN:
            lane.observe(now)
            inside = max(0, lane.in_flight - lane.limit.value)
            tier = lane.waits.overloaded_tier(inside, lane.limit.value, lane.limit.rate, now)
            if tier is not None:
                self._shed(lane, tier, now)
        if lane.waits.shed_below:
            # Slots that a busy event loop has kept empty say nothing of the demand.
            has_room = now >= self.held_back_until and lane.in_flight < min(lane.limit.knee, lane.limit.value)
            lane.review_shedding(has_room and lane.free_slots(lane.waits.shed_below - 1, now) > 0, now)
        if lane.queue.size:
            self.expire(lane.queue.oldest_of_worst(), now)

    def _shed(self, lane: Lane, tier: int, now: float) -> None:
        """Start shedding `tier`. Its waiters are set aside and not refused, as the overload may be short."""
        for ticket in lane.queue.tickets():
            if ticket.in_backlog and ticket.request.criticality <= tier:
                lane.waits.leave(ticket, True)
                if not (ticket.favoured or lane.owes(ticket.request, now)):
                    lane.queue.remove(ticket)
                    ticket.set_aside = True
                    lane.queue.add(ticket)
        lane.waits.shed(tier, lane.limit.rate, now)
        for ticket in lane.queue.tickets():
            if ticket.gone:
                self.abandon(ticket, now)
                self.outbox.append(ticket)

    def grant(
        self, request: Request, route: Route, now: float, waited: float = 0.0, excused: bool = False
    ) -> Permit:
        self.seat(permit := self.count_admission(request, route, now, waited, excused), route, now)
        return permit

    def count_admission(
        self, request: Request, route: Route, now: float, waited: float = 0.0, excused: bool = False
    ) -> Permit:
        self.tally.admitted[request.criticality] += 1
        permit = Permit(request, None, now)
        if waited:
            self.tally.delayed += 1
            if waited > route.lane.waits.answer_time > 0:
                permit.watched, permit.overdue = True, waited
        if excused:
            permit.excused = True
        elif self.accounting is not None:
            self.accounting.count(request, now)
        if self.recorder is not None:
            self.recorder.admitted(permit, route, waited, now)
        return permit

    def seat(self, permit: Permit, route: Route, now: float) -> None:
        self.occupy(permit, route, now)
        if route.lane.queue.mixed:
            self.open_share(permit, route.lane, now)
        if self.accounting is not None:
            self.accounting.seat(permit, route, now)
        if route.lane.limit.knee < inf:
            route.lane.follow_line_inside(permit, now)
        if route.watch is not None:
            route.watch.begin(permit, now)

    def occupy(self, permit: Permit, route: Route, now: float) -> None:
        tier = permit.request.criticality
        permit.route = route
        permit.started = now
        route.running[tier] += 1
        route.lane.running[tier] += 1
        route.lane.in_flight += 1

    def unseat(self, permit: Permit, route: Route, now: float) -> None:
        if permit.share is not None or permit.bucket_set is not None:
            self.close_share(permit, route.lane, now)
        tier = permit.request.criticality
        permit.route = None
        route.running[tier] -= 1
        route.lane.running[tier] -= 1
        route.lane.in_flight -= 1
        if route.lane.limit.knee < inf:
            route.lane.follow_line_inside(None, now)

    def open_share(self, permit: Permit, lane: Lane, now: float) -> None:
        """Begin to charge a slot to its tenant and route. Use is free while half of the lane is."""
        if 2 * lane.in_flight >= lane.limit.value and lane.name not in IDLE_LANES:
            permit.share = lane.queue.share_of(permit.request, now)
            for account in permit.share:
                account.ledger.start(account)

    def close_share(self, permit: Permit, lane: Lane, now: float) -> None:
        """Stop charging a slot."""
        share, permit.share, held = permit.share, None, now - permit.started
        waited, permit.waited_inside = min(held, permit.waited_inside), 0.0
        if share is not None:
            for account in share:
                account.ledger.stop(account, held, waited, now)
            lane.queue.reorder(share, now)
        if self.accounting is not None:
            self.accounting.unseat(permit, waited, now)

    def charge_loop(self, parking: Lane, request: Request, seconds: float, now: float) -> None:
        """Charge time on the event loop, which orders the requests that wait for it."""
        for account in parking.queue.share_of(request, now) if parking.queue.mixed else ():
            account.ledger.charge(account, seconds, now)

    def dispatch(self, lane: Lane, now: float) -> None:
        """Start waiters for as long as there is room."""
        while lane.queue.size:
            ticket = lane.next_up(now)
            if ticket.resumes is not None:
                if lane.in_flight >= lane.limit.value:
                    return
            elif lane.free_slots(ticket.request.criticality, now) <= 0:
                return
            elif now < self.paused_until and not ticket.brief:
                self.paused[lane] = None
                return
            if not self.expire(ticket, now):
                self.start(ticket, now)

    def start(self, ticket: Ticket, now: float) -> None:
        route, permit = ticket.route, ticket.resumes
        assert route is not None
        if permit is not None:
            if permit.route is not None:  # else it was released while it waited
                self.unseat(permit, permit.route, now)
                self.seat(permit, route, now)
            self.answer(ticket, permit, now)
        elif self.is_over_quota(ticket.request, now):
            self.hold_for_quota(ticket, route.lane, now)
        else:
            self.answer(ticket, self.grant(ticket.request, route, now, now - ticket.since), now)

    def hold_for_quota(self, ticket: Ticket, lane: Lane, now: float) -> None:
        """Refuse a request whose tenant is, or may prove to be, out of quota, or put it in the quota room.

        A `never_shed` request waits until its deadline. Others wait only to learn what the tenant's
        running work costs.
        """
        assert self.accounting is not None
        request, room = ticket.request, self.quota_room
        has_place = ticket.route is room or room.lane.queue.size < self.max_queue
        hopeful = has_place and now - ticket.since < longest_wait_for_price(lane)
        waits = request.never_shed or (hopeful and not self.accounting.over_quota(request, False, now))
        if not waits or now >= request.deadline:
            self.answer(ticket, self.refuse(request, lane, QUOTA, now), now)
        elif ticket.route is not room:
            self.remove(ticket, True, now)
            ticket.set_aside = ticket.brief = False
            self.add(ticket, room)
            self.lines.add(ticket)

    def review_quota(self, ticket: Ticket, now: float) -> None:
        """Move the waiters of this ticket's quota line back to their lane, oldest first, while quota lasts.

        If the ticket itself is still in the quota room, it waits on or is refused.
        """
        route = self.route_of(ticket.request.lane, ticket.request.route)
        while (first := self.lines.first(ticket.request)) and not self.is_over_quota(first.request, now):
            self.remove(first, True, now)
            self.add(first, route)
            self.dispatch(route.lane, now)
            self.outbox.append(self.lines.first(ticket.request) or first)  # wake it: the first polls faster
        if ticket.route is self.quota_room:
            self.hold_for_quota(ticket, route.lane, now)

    def expire(self, ticket: Ticket, now: float) -> bool:
        """Answer a waiter whose time is up; false if it has time left."""
        assert ticket.route is not None
        route, request = ticket.route, ticket.request
        lane = route.lane
        if now < lane.due(ticket):
            return False
        if ticket.resumes is not None or lane.limit.gives_way(lane.in_flight):
            self.start(ticket, now)
            return True
        if ticket.in_backlog:
            self.note_giving_up(ticket, lane, now)
        reason = Reason.EXPIRED if route.last_start(request) <= now else Reason.STALE
        self.answer(ticket, self.refuse(request, lane, reason, now), now)
        return True

    def note_giving_up(self, ticket: Ticket, lane: Lane, now: float) -> None:
        if ticket.in_backlog or ticket.set_aside:
            lane.waits.note_giving_up(ticket, lane.queue.oldest_of_worst(), now)

    def abandon(self, ticket: Ticket, now: float) -> None:
        """Take out a waiter whose caller has left."""
        self.remove(ticket, False, now)
        if ticket.resumes is None:
            self.tally.abandoned += 1
            if self.recorder is not None:
                route = self.route_of(ticket.request.lane, ticket.request.route)
                self.recorder.of(route).abandoned[ticket.request.criticality] += 1

    def refuse(self, request: Request, lane: Lane, reason: Reason, now: float) -> Refusal:
        tier, waits, luck, hint = request.criticality, lane.waits, self.chance(), None
        why, is_news = self.tally.refuse(request, lane, reason, luck, now)
        if is_news:
            load = why.limit, lane.in_flight, lane.queue.size
            self.outbox.append(SheddingStarted(reason, lane.name, request.route, *load))
            self.outbox += [replace(why.bottleneck, limit=why.limit)] if why.bottleneck else []
        if reason is QUOTA and self.accounting is not None:
            hint = quota_hint(self.accounting.quotas.wait(request.tenant, False, now) or UNSURE_HINT, luck)
        elif reason is not EXPIRED:
            lasted = 0.0
            if reason is OVERLOAD or tier < waits.shed_below:
                piled = lane.running[tier] > lane.limit.value
                waits.note_refusal(request, reason is OVERLOAD, piled, lane.limit.rate, now)
                lane.limit.refused += 1
                lasted = now - waits.overload_began
            hint = retry_hint(tier, request.attempt, lane.backlog, lasted, luck)
        refusal = Refusal(reason, hint, why.id)
        if self.recorder is not None:
            self.recorder.refused(request, self.route_of(request.lane, request.route), lane, refusal, now)
        return refusal

    def answer(self, ticket: Ticket, answer: Permit | Refusal, now: float) -> None:
        self.remove(ticket, isinstance(answer, Permit), now)
        ticket.answer = answer
        self.outbox.append(ticket)

    def transfer(self, route: Route, lane: Lane) -> None:
        """Move a route into another lane, with its slots and its waiters."""
        old = route.lane
        if old is lane:
            return
        for tier, count in enumerate(route.running):
            old.running[tier] -= count
            old.in_flight -= count
            lane.running[tier] += count
            lane.in_flight += count
        waiters = [ticket for ticket in old.queue.tickets() if ticket.route is route]
        for ticket in waiters:
            self.remove(ticket, True, ticket.since)
        route.lane = lane
        for ticket in waiters:
            ticket.set_aside = ticket.brief = False
            self.add(ticket, route)
