"""A lane, which is a limit with a queue, and what points into one: routes, permits and tickets."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import Protocol

from spillgate.admission.in_force import HARD_CAP, Basis, Limit
from spillgate.admission.limit.measure import Sample
from spillgate.admission.queue.headroom import Headroom
from spillgate.admission.queue.ledger import Share
from spillgate.admission.queue.lottery import WINDOW, Lottery
from spillgate.admission.queue.order import Queue
from spillgate.admission.queue.wait_policy import SMOOTHING, Lesson, WaitPolicy
from spillgate.admission.request import EVENT_LOOP, FEW, Request, Waiter
from spillgate.admission.tenancy.prices import Reservation
from spillgate.admission.tenancy.quotas import BucketSet
from spillgate.terms import Criticality, Outcome, Reason, Refusal

BRIEF = 0.04  # seconds that a newcomer of a shed tier may wait, in a lane whose slots free up quickly
LINE = 1 / 4  # of the limit: the line that a shed tier keeps; and of a deadline: what a ramp may take
UNHEARD_DELAY = 10.0  # seconds that the ramp may delay work whose caller has left
SPARED = 0.3  # of a limit with no queue: what is kept for tenants below their share, while they need it
LAST_CALL = 0.9  # of its time left, after which a waiter is refused, while its caller still listens

_UNPROVEN, _PROVEN = Basis.UNPROVEN, Basis.PROVEN


@dataclass(slots=True, eq=False)
class Permit:
    """The right to run. `route` is where it holds a slot, and None once it is released."""

    request: Request
    route: Route | None
    started: float
    sample: Sample | None = None  # set under a learned limit
    watched: bool = False  # the gate asks to hear if the caller hangs up
    excused: bool = False  # in shadow mode: it would have been refused
    arrived: float | None = None  # before any wait; set only while the gate is observed
    answered: float | None = None  # when its answer began; set only if it has a deadline
    worked: float = 0.0  # seconds that it held a slot before it stalled on its caller
    overdue: float = 0.0  # how long it had waited, if that was longer than an answer usually takes
    waited_inside: float = 0.0  # of its time in the slot; that is no use, so its tenant is refunded
    hung_up: bool = False  # its caller has gone, as the holder tells; the work goes on, and keeps its slot
    streaming: bool = False  # its answer has had a first piece
    share: Share | None = None  # the accounts that it is charged to, while it holds a slot
    bucket_set: BucketSet | None = None  # its tenant's quotas, while it holds a slot
    reservation: Reservation | None = None  # its claim on those quotas; inner work shares its parent's
    lender: Permit | None = None  # it runs in the slot of this outer work, and has none of its own
    loan: Permit | None = None  # the inner work that runs in its slot
    waiting_children: deque[Ticket] | None = None  # inner work that waits, and may have the slot next
    sharers: int = 0  # holders beyond the first: detached work that shares this permit
    met_refusal: bool = False  # a call that it made ended in a refusal, or used up its retries
    origin: str | None = None  # where the last such refusal began
    pushed_back: bool = False  # a shared upstream refused an attempt that it made
    outcome: Outcome = Outcome.SERVED  # the holder may change this before the release

    def hang_up(self) -> None:
        self.hung_up = True


@dataclass(slots=True, eq=False)
class Ticket(Waiter):
    """A place in a queue. It gets exactly one answer, unless its holder withdraws it."""

    route: Route | None = None  # where it waits; None once it has left
    resumes: Permit | None = None  # work that has begun and needs its slot back
    keeps_to_limit: bool = False  # resuming work that never passes the limit, however long it has to wait
    brief: bool = False  # it came while its tier was being shed, so it may wait only for `Lane.brief`
    cleared: bool = False  # it was parked, and may now be offered again
    gone: bool = False  # its caller has hung up, but it stays in the queue
    size: int = 0  # the bytes of its body that wait with it
    answer: Permit | Refusal | None = None
    wake: Callable[[], None] | None = None  # for whoever waits; the core never calls it


class Watch(Protocol):
    """What learns a route's limit."""

    end_calm: Callable[[], None]

    def offered(self, now: float) -> bool: ...

    def begin(self, permit: Permit, now: float) -> None: ...

    def end(self, permit: Permit, outcome: Outcome | None, now: float) -> None: ...

    def first_piece(self, permit: Permit, now: float) -> None: ...

    def review(self, now: float) -> None: ...


class Route:
    """One kind of request. The learner moves a route, with its slots and waiters, between lanes."""

    def __init__(self, name: str, lane: Lane) -> None:
        self.name = name
        self.lane = lane
        self.running = [0] * len(Criticality)
        self.service_time = 0.0  # under a learned limit; 0 until known
        self.quick = False  # under a learned limit: its requests take under a millisecond
        self.fastest = inf  # tracks the low end of the times to an answer, of requests with deadlines
        self.least = inf  # the shortest time for which a slot was held
        self.watch: Watch | None = None

    def note_answer(self, took: float) -> None:
        gap = took - self.fastest
        self.fastest = took if gap < 0 else self.fastest + gap * SMOOTHING

    def last_start(self, request: Request) -> float:
        """The latest time at which the request can start and, if it is fast, still meet its deadline."""
        fastest = self.least if self.fastest == inf else self.fastest
        return request.deadline - (0 if request.detached or fastest == inf else fastest)


class Lane:
    """A limit and its queue. Decides who has room, who goes next and how long each may wait."""

    def __init__(
        self, name: str, limit: Limit, max_wait: float | None, queue: Queue[Ticket], lesson: Lesson
    ) -> None:
        self.name = name
        self.limit = limit
        self.in_flight = 0
        self.running = [0] * len(Criticality)
        self.stuck = 0  # requests in flight that later ones overtook long ago; the limit is raised by as many
        self.delay = self.lesser_delay = 0.0  # the longest that the ramp holds back a request; a lesser one
        self.top_tier = 0  # the highest that the process has seen lately
        self.shared = False  # whether it has seen several tenants lately
        self.waiting_since = 0.0  # when its queue was last empty
        self.queue = queue
        self.waits = WaitPolicy(max_wait, lesson)
        self.headroom = Headroom()
        self.lotteries: dict[int, Lottery] = {}  # by tier, while its requests name jobs
        self.line = 1  # how many waiters a shed tier keeps
        self._spare = 0.0  # newcomers that have lately found the bottleneck with room, while a tier was shed
        self._inside: deque[Permit] = deque()

    def note_release(self, tier: int, held: float, crowd: int) -> None:
        """Learn from a request that held a slot for `held` seconds, and began with `crowd` in flight.

        A crowd beyond the present limit made it slow. With 40 in flight and a limit of 10, the headroom
        counts a quarter of `held`.
        """
        waits = self.waits
        if self.limit.basis is Basis.FIXED:  # under a learned limit, the learner knows better
            known = waits.service_time
            waits.service_time = known + (held - known) * SMOOTHING if known else held
            self.limit.rate = self.limit.value / (waits.service_time or BRIEF)
        if waits.shed_below or self.queue.size:
            self.headroom.note_release(tier, held / max(1.0, crowd / self.limit.value))

    def follow_line_inside(self, newcomer: Permit | None, now: float) -> None:
        """Work in flight past the knee is taken to wait at the bottleneck, and to move up in order."""
        inside = self._inside
        if newcomer is not None:
            inside.append(newcomer)
        while inside and len(inside) > self.in_flight - self.stuck - self.limit.knee + 1 / 2:
            first = inside.popleft()
            first.waited_inside = now - first.started

    @property
    def patience(self) -> float:
        """Seconds of waiting that callers are assumed not to mind."""
        return self.waits.max_wait or max(1.0, 2 * self.waits.service_time)

    @property
    def brief(self) -> float:
        """Seconds that a newcomer of a shed tier may wait: time enough for the line to move up."""
        if self.name == EVENT_LOOP:
            return self.waits.service_time
        return self.waits.first_piece or max(
            BRIEF, self.waits.service_time * (1 + self._spare / self.limit.value)
        )

    def review_shedding(self, has_room: bool, now: float) -> None:
        """Call for each newcomer while a tier is shed. `has_room` says that the bottleneck has.

        Demand that is uneven, or only a little too high, leaves gaps that a longer line would have filled. So
        the line grows with each such gap, and otherwise slowly shrinks. Once it is long, shedding stops.
        """
        limit, waits = self.limit.value, self.waits
        has_room &= not waits.first_piece  # a stream's caller feels any line, so gaps are the lesser evil
        self._spare = self._spare + 1 if has_room else max(0.0, self._spare - SMOOTHING / 2)
        if is_over := self._spare > limit + 2:
            self._spare /= 2
        waits.review(is_over, now)
        least = limit * (1 / 2 if self.name == EVENT_LOOP else LINE)
        self.line = 0 if waits.first_piece else max(1, round(least + self._spare * waits.is_patient(now)))

    @property
    def backlog(self) -> float:
        """Seconds of work in hand, for the retry hint.

        What piled up before shedding began is left out. A hint multiplies this, and would then keep callers
        away long after the pile had gone.
        """
        waits, limit = self.waits, self.limit.value
        waiting = waits.waiting if waits.shed_below else self.queue.size
        return waits.service_time * ((self.in_flight if self.in_flight < limit else limit) + waiting) / limit

    def shuts_out(self, request: Request, now: float) -> bool:
        """Whether a full lane can refuse this request at once. If not, the full decision follows."""
        waits, tier = self.waits, request.criticality
        if request.never_shed:
            return False
        if waits.max_wait == 0:
            return self.limit.basis is Basis.FIXED
        if tier >= waits.shed_below or now >= waits.shed_until[waits.shed_below - 1]:
            return False
        if request.follow_up or request.luck is not None or self.lotteries:
            return False
        return self._line_is_full(request, now) and not self.queue.owes(request, self.limit.value, now)

    def _line_is_full(self, request: Request, now: float) -> bool:
        """For a newcomer of a shed tier. A tenant or route with no waiter yet may lengthen it a little."""
        ahead, queue = self.queue.ahead_of(request), self.queue
        if ahead < self.line or ahead >= self.line + FEW:
            return ahead >= self.line
        route = queue.share_of(request, now)[1]
        return route.holds > route.running or not queue.mixed

    def judge(
        self, request: Request, route: Route, chance: Callable[[], float], max_queue: int, now: float
    ) -> Ticket | Reason | None:
        """The full decision on a newcomer: a ticket to wait with, a reason to refuse it, or None to run."""
        tier, limit, ahead = request.criticality, self.limit, self.queue.ahead_of(request)
        owed = self.queue.owes(request, limit.value, now)
        self.headroom.note_arrival(tier, min(limit.value, self.running[tier] + ahead + 1), now)
        free, shed = self.free_slots(tier, now), tier < self.waits.shed_below
        won = None if owed else self._draw(request, chance, now)
        if shed and won is False and not request.never_shed and free <= limit.value // 4:
            return Reason.OVERLOAD
        if (free > 0 and not ahead) or (owed and self._lends_to(request, now)):
            return None
        if (self.waits.max_wait == 0 or self.queue.size >= max_queue) and limit.gives_way(self.in_flight):
            return None
        return self.ticket_for(request, route, owed or request.follow_up or bool(shed and won), now)

    def ticket_for(self, request: Request, route: Route, favoured: bool, now: float) -> Ticket | Reason:
        """A `favoured` request is not held to the brief wait of a shed tier."""
        if request.never_shed:
            return Ticket(request, now)
        brief = request.criticality < self.waits.shed_below and not favoured
        if self.waits.max_wait == 0 or (brief and self._line_is_full(request, now)):
            return Reason.OVERLOAD
        if route.last_start(request) <= now and not self.limit.gives_way(self.in_flight):
            return Reason.EXPIRED
        return Ticket(request, now, favoured=favoured, brief=brief)

    def owes(self, request: Request, now: float) -> bool:
        """Whether the request's tenant or route is below its share, and may queue while its tier is shed."""
        return self.queue.owes(request, self.limit.value, now)

    def _draw(self, request: Request, chance: Callable[[], float], now: float) -> bool | None:
        """Whether the request wins its tier's lottery; None when there is none."""
        tier, luck = request.criticality, request.luck
        lottery = self.lotteries.get(tier)
        if lottery and (lottery.jobless > WINDOW or now - lottery.last_arrival > self.waits.memory):
            del self.lotteries[tier]
            lottery = None
        if request.follow_up or (lottery is None and luck is None):
            return None
        lottery = lottery or self.lotteries.setdefault(tier, Lottery())
        lottery.jobless = lottery.jobless + 1 if luck is None else 0
        return lottery.draw(
            chance() if luck is None else luck, self.in_flight + self.queue.favoured, self.limit.value, now
        )

    def free_slots(self, tier: int, now: float) -> int:
        """How many more requests of this tier may start now. The result may be negative."""
        limit, shed_below = self.limit, self.waits.shed_below
        if tier + 1 < shed_below and 2 * self.in_flight >= limit.value:
            return 0  # a higher tier is being shed too
        free = limit.value - self.in_flight
        if limit.basis is _PROVEN and limit.ceiling is None and tier >= shed_below:
            # A higher tier may pass a learned limit. That limit is only this process's share of the
            # bottleneck, and other processes may be spending theirs on lower tiers.
            lesser_refused = shed_below and now - self.waits.last_loss[shed_below - 1] < self.waits.memory
            lent = self.limit.undipped + 2 if lesser_refused else sum(self.running[:tier])
            if lent := lent or any(self.waits.by_tier[:tier]):
                free = max(limit.value, self.limit.undipped) + lent - self.in_flight
        if free > 0 and (tier < shed_below or (self.queue.size and limit.basis is _PROVEN)):
            free -= self.headroom.slots(
                tier, limit.value, self.running, self.patience, self.waits.service_time or inf, now
            )
        return free

    def _lends_to(self, request: Request, now: float) -> bool:
        """Whether a tenant that is below its share may pass a learned limit, as a higher tier may."""
        limit, tenant = self.limit, self.queue.share_of(request, now)[0]
        if limit.basis is not _PROVEN or limit.ceiling or request.criticality + 1 < self.waits.shed_below:
            return False
        is_modest = tenant.ledger.is_behind(tenant, now, FEW) and tenant.running <= self.limit.knee
        return is_modest and self.in_flight < 2 * limit.value + FEW

    def must_yield(self, request: Request, now: float) -> bool:
        """Whether to refuse this request, to keep the last free slots for tenants below their share.

        This is for a lane with no queue, which cannot be fair by reordering. It applies only if such a tenant
        has lately found the lane full.
        """
        queue, free = self.queue, self.limit.value - self.in_flight
        if free > max(1, SPARED * self.limit.value) or not self.in_flight:
            return False
        if not self.owes(request, now):
            return queue.starved_at is not None and now - queue.starved_at < FEW * self.waits.memory
        if free <= 0:
            queue.starved_at = now
        return False

    def under_pressure(self, now: float) -> bool:
        """Whether work is being refused, or is queueing for more than a moment."""
        if now - max(self.waits.last_loss) < self.waits.memory:
            return True
        return bool(self.queue.size) and (self.in_flight > 0 or now - self.waiting_since > BRIEF)

    def due(self, ticket: Ticket) -> float:
        """When this waiter's time is up. It then runs if it is resuming or held by the ramp.

        Any other waiter is refused at that time.
        """
        since, waits, request = ticket.since, self.waits, ticket.request
        most = waits.bound if request.at_once else inf
        if self.limit.basis is _UNPROVEN and self.in_flight < HARD_CAP:
            if ticket.gone:  # nobody minds how long it waits, so it need not add to a pile
                return since + UNHEARD_DELAY
            wait = self.lesser_delay if self._is_lesser(ticket) else self.delay
            return since + min(wait, LINE * (request.deadline - since), waits.max_wait or most)
        if ticket.resumes is not None:
            return inf if ticket.keeps_to_limit else since + self.patience
        assert ticket.route is not None
        if request.never_shed:
            return ticket.route.last_start(request)
        wait = min(self.brief, waits.bound) if ticket.brief else waits.longest_wait(ticket)
        wait = min(wait, most, LAST_CALL * (request.deadline - since))
        return min(since + wait, ticket.route.last_start(request))

    def _is_lesser(self, ticket: Ticket) -> bool:
        """Whether a waiter is of a lower tier than others, or of a tenant that has most of the lane."""
        if ticket.request.criticality < self.top_tier:
            return True
        holds = ticket.share[0].holds if ticket.share and self.shared else 0
        return 2 * holds > self.queue.size + FEW

    def observe(self, now: float) -> None:
        self.waits.observe(self.in_flight - self.stuck, now)

    def next_up(self, now: float) -> Ticket:
        oldest, newest = self.queue.best(self.waits.bound)
        if oldest.resumes is not None or oldest.favoured or oldest.request.never_shed:
            return oldest
        is_ramp = self.limit.basis is _UNPROVEN and not self.waits.deserted
        return newest if not is_ramp and self.waits.newest_first(oldest, now) else oldest

    def victim_for(self, newcomer: Ticket, now: float) -> Ticket | None:
        victim = self.queue.victim_for(newcomer, self.waits.newest_first(self.queue.oldest_of_worst(), now))
        return None if victim is None or victim.request.never_shed else victim
