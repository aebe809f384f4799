"""Hands out slots and places in queues.

What must stay true:

- A lane's `in_flight` is the number of unreleased permits whose route is in that lane.
- A ticket leaves its queue exactly once, with one answer or none if it was withdrawn.
- No waiter is left in a queue while there is room for it. A freed slot is handed over at once.
"""

from collections.abc import Callable
from math import inf

from spillgate.admission.events import Event, SheddingStarted
from spillgate.admission.hint import quota_hint, retry_hint
from spillgate.admission.lane import CROWD, Lane
from spillgate.admission.limit import Basis
from spillgate.admission.policy import Policy
from spillgate.admission.records.recorder import Recorder
from spillgate.admission.request import EVENT_LOOP, Permit, Request, Ticket
from spillgate.admission.route import Route
from spillgate.admission.tally import Tally
from spillgate.admission.tenancy.books import Books
from spillgate.terms import Reason, Refusal

OVERLOAD, QUOTA = Reason.OVERLOAD, Reason.QUOTA
EXPIRED = Refusal(Reason.EXPIRED)


class Scheduler:
    def __init__(self, policy: Policy, chance: Callable[[], float]) -> None:
        self.max_queue = policy.max_queue
        self.tally = Tally(policy.shadow)
        self.recorder: Recorder | None = None  # until something observes
        self.route_of: Callable[[str, str], Route]
        self.outbox: list[Ticket | Event] = []  # answered tickets and events, for the driver to deliver
        self.held_back_until = -inf  # parked requests were let go just before this
        self.books: Books | None = None  # until a tenant is named
        self._chance = chance

    def place(self, request: Request, route: Route, now: float) -> Permit | Ticket | Refusal:
        lane = route.lane
        full = lane.in_flight >= lane.limit.value
        if not (full or lane.queue.size or lane.mood.strict_below):
            return self.grant(request, route, now)
        lane.contenders += 1
        if full and lane.shuts_out(request, now):
            return self.refuse(request, lane, OVERLOAD, now)
        return self._contend(request, route, now)

    def _contend(self, request: Request, route: Route, now: float) -> Permit | Ticket | Refusal:
        lane = route.lane
        tier = request.criticality
        if lane.limit.ceiling is not None:
            lane.limit.review_ceiling(False, lane.service_time, now)
            self.dispatch(lane, now)
        self.review_mood(lane, now)
        wanted = min(lane.limit.value, lane.running[tier] + lane.queue.ahead_of(request) + 1)
        lane.headroom.note_arrival(tier, wanted, now)
        free, strict = lane.free_slots(tier, now), tier < lane.mood.strict_below
        owed = lane.owes(request, now)
        won = None if owed else lane.draw(request, self._chance, now)
        if strict and won is False and free <= lane.limit.value // 4:
            return self.refuse(request, lane, OVERLOAD, now)
        if free > 0 and not lane.queue.ahead_of(request):
            return self.grant(request, route, now)
        if lane.max_wait == 0 and lane.limit.gives_way(lane.in_flight):
            return self.grant(request, route, now)
        return self.enqueue(request, route, now, owed or request.follow_up or bool(strict and won))

    def enqueue(self, request: Request, route: Route, now: float, favoured: bool) -> Ticket | Refusal:
        lane = route.lane
        brief = request.criticality < lane.mood.strict_below and not favoured
        ticket = Ticket(request, None, now, favoured=favoured, brief=brief)
        if lane.max_wait == 0 or (ticket.brief and lane.queue.ahead_of(request) >= lane.prospects):
            return self.refuse(request, lane, OVERLOAD, now)
        if lane.queue.size >= self.max_queue:
            if (victim := lane.victim_for(ticket, now)) is None:
                return self.refuse(request, lane, OVERLOAD, now)
            self.answer(victim, self.refuse(victim.request, lane, OVERLOAD, now))
        if not lane.queue.size:
            lane.mood.note_empty()
        if lane.limit.basis is not Basis.FIXED:
            waited = lane.longest_wait(now)
            lane.mood.note_backlog(lane.in_flight + lane.queue.size, waited, now, lane.service_time)
        ticket.route = route
        lane.queue.add(ticket)
        return ticket

    def review_mood(self, lane: Lane, now: float) -> None:
        if lane.queue.size:
            oldest = lane.queue.worst()[0]
            tier = oldest.request.criticality
            relapse = (
                lane.queue.size > CROWD + lane.limit.value
                and tier >= lane.mood.strict_below
                and now - lane.mood.last_loss[tier] < lane.memory
            )
            if relapse:
                self._tighten(lane, tier, now)
            else:
                self.expire(oldest, now)
        if lane.mood.strict_below:
            self.credit_slack(lane, now)

    def credit_slack(self, lane: Lane, now: float) -> None:
        """Call before a strict lane's slots change hands."""
        if now < self.held_back_until and lane.name != EVENT_LOOP:
            lane.mood.reviewed = now  # its slots stood empty for want of the loop, not of requests
        lane.relax(now)

    def grant(
        self, request: Request, route: Route, now: float, waited: float = 0.0, excused: bool = False
    ) -> Permit:
        self.tally.admitted[request.criticality] += 1
        permit = Permit(request, None, now)
        if excused:
            permit.excused = True
        elif self.books is not None:
            self.books.count(request, now)
        if self.recorder is not None:
            self.recorder.admitted(permit, route.lane, waited, now)
        self.seat(permit, route, now)
        return permit

    def seat(self, permit: Permit, route: Route, now: float) -> None:
        tier = permit.request.criticality
        permit.route = route
        permit.started = now
        route.running[tier] += 1
        route.lane.running[tier] += 1
        route.lane.in_flight += 1
        if self.books is not None:
            self.books.seat(permit, route, now)
        if route.watch is not None:
            route.watch.begin(permit, now)

    def unseat(self, permit: Permit, route: Route, ended: bool, now: float) -> None:
        if self.books is not None:
            self.books.unseat(permit, route, ended, now)
        tier = permit.request.criticality
        permit.route = None
        route.running[tier] -= 1
        route.lane.running[tier] -= 1
        route.lane.in_flight -= 1

    def dispatch(self, lane: Lane, now: float) -> None:
        """Start waiters for as long as there is room."""
        while lane.queue.size:
            ticket = lane.next_up(now)
            if ticket.resumes is not None:
                if lane.in_flight >= lane.limit.value:
                    return
            elif lane.free_slots(ticket.request.criticality, now) <= 0:
                return
            if not self.expire(ticket, now):
                self.start(ticket, now)

    def start(self, ticket: Ticket, now: float) -> None:
        route, permit = ticket.route, ticket.resumes
        assert route is not None
        if permit is not None:
            if permit.route is not None:  # else it was released while it waited
                self.unseat(permit, permit.route, False, now)
                self.seat(permit, route, now)
            self.answer(ticket, permit)
        elif route.too_late(ticket.request, now):
            self.answer(ticket, self.refuse(ticket.request, route.lane, Reason.EXPIRED, now))
        elif self.books is not None and self.books.over_quota(ticket.request, False, now):
            self.answer(ticket, self.refuse(ticket.request, route.lane, Reason.QUOTA, now))
        else:
            self.answer(ticket, self.grant(ticket.request, route, now, now - ticket.since))

    def expire(self, ticket: Ticket, now: float) -> bool:
        """Answer a waiter whose time is up; false if it has time left."""
        assert ticket.route is not None
        lane, request = ticket.route.lane, ticket.request
        if now < lane.due(ticket):
            return False
        if ticket.resumes is not None or lane.limit.gives_way(lane.in_flight):
            self.start(ticket, now)
            return True
        reason = Reason.EXPIRED if request.deadline <= now else Reason.STALE
        self.answer(ticket, self.refuse(request, lane, reason, now))
        # A caller's own short deadline says nothing about the queue, and must not harden it for others.
        outlasted = now >= ticket.since + lane.patience
        if outlasted and request.criticality >= lane.mood.strict_below:
            self._tighten(lane, request.criticality, now)
        elif not ticket.brief:
            lane.mood.rush(now - ticket.since, now, lane.service_time / 4)
        return True

    def note_hang_up(self, ticket: Ticket, lane: Lane, now: float) -> None:
        """Callers whose timeout is shorter than our patience show an overload only by leaving."""
        waited, tier = now - ticket.since, ticket.request.criticality
        lane.mood.rush(waited, now, lane.service_time / 4)
        if waited < lane.base_patience / 4:  # anyone can hang up at once, and that must not cost others
            return
        lane.mood.hang_ups += 1
        sure = lane.limit.basis in (Basis.FIXED, Basis.PROVEN)
        if sure and lane.deserted and tier >= lane.mood.strict_below:
            self._tighten(lane, tier, now)

    def _tighten(self, lane: Lane, tier: int, now: float) -> None:
        """Turn strict, and refuse the backlog, which newer work would now overtake for ever."""
        lane.mood.tighten(tier, now, lane)
        for ticket in lane.queue.tickets():
            request = ticket.request
            spared = ticket.favoured or ticket.resumes is not None or request.deadline != inf
            if request.criticality <= tier and not spared:
                self.answer(ticket, self.refuse(request, lane, Reason.STALE, now))

    def refuse(self, request: Request, lane: Lane, reason: Reason, now: float) -> Refusal:
        tier, mood = request.criticality, lane.mood
        if self.tally.refuse(request, reason, now):
            load = lane.limit.value, lane.in_flight, lane.queue.size
            self.outbox.append(SheddingStarted(reason, lane.name, request.route, *load))
        if reason is EXPIRED.reason:
            refusal = EXPIRED
        elif reason is QUOTA and self.books is not None:
            wait = self.books.quotas.wait(request.tenant, False, now)
            refusal = Refusal(reason, quota_hint(wait, self._chance()))
        else:
            lasted = 0.0
            if reason is OVERLOAD or tier < mood.strict_below:
                mood.note_loss(tier, now, lane)
                lane.refused += 1
                lasted = now - mood.since
            refusal = Refusal(reason, retry_hint(tier, lane.backlog, lasted, self._chance()))
        if self.recorder is not None:
            self.recorder.refused(request, self.route_of(request.lane, request.route), lane, refusal, now)
        return refusal

    def answer(self, ticket: Ticket, answer: Permit | Refusal) -> None:
        self.remove(ticket)
        ticket.answer = answer
        self.outbox.append(ticket)

    def remove(self, ticket: Ticket) -> None:
        if ticket.route is not None:
            ticket.route.lane.queue.remove(ticket)
            ticket.route = None

    def transfer(self, route: Route, lane: Lane) -> None:
        """Move a route into another lane, with its slots and its waiters."""
        old = route.lane
        for tier, count in enumerate(route.running):
            old.running[tier] -= count
            old.in_flight -= count
            lane.running[tier] += count
            lane.in_flight += count
        for ticket in old.queue.tickets():
            if ticket.route is route:
                old.queue.remove(ticket)
                lane.queue.add(ticket)
        route.lane = lane
