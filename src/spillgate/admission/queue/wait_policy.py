"""Whether a backlog is a burst to be waited out or an overload to be refused. One policy serves every lane.

Only growth tells them apart. A burst, a stall that has ended and a closed loop all leave a backlog that has
stopped growing, and it is kept and served in order, however long it is. While a backlog grows, the newest
go first once the oldest has waited too long, as their callers are the likeliest to be there still. When it is
past the bound and still growing, or callers keep giving up, its lowest tier is *shed*: that tier keeps a
short line, and its other newcomers are refused on arrival. Growth may come in waves, and if it returns soon
after an overload, that is taken to go on.

Only new demand keeps a tier shed. A batch job's threads come back after their refusals, and send nothing else
meanwhile. So once all have started, only retries are refused, and shedding stops. The retries then queue.
"""

from dataclasses import dataclass
from math import inf, sqrt
from typing import NamedTuple

from spillgate.admission.request import FEW, Request, Waiter
from spillgate.terms import Criticality

BOUND = 4.0  # seconds of queued work past which a growing backlog is shed, by default (see `bound`)
BURST = 1.2  # seconds (one service time, if longer): growth that ends sooner is only a burst
LONGEST_BURST = 8  # in multiples of BURST: an overload that ends sooner is waited out the next time
WAVES = 5  # bursts in a row, each piling on what the last one left, that amount to an overload
TICKS = 24  # in each BURST. What happens within one tick is one event, as when requests come in bunches.
LONGEST_WAIT = 300.0  # seconds that a waiter may stay in a backlog (as many service times, if longer)
LATELY = 1 / 3  # the last part of its growth, by which a backlog is judged
MEMORY = 10  # service times after an overload (1 s, if longer) within which a new one counts as the same
QUIET = 3  # service times (1 s, if longer) that a tier stays shed after its last refusal of new demand
ECHO = 4  # refusals at this multiple of the earlier arrival rate come of callers who retry at once
HEARD = 1.5  # and this multiple of the capacity is added to it
SMOOTHING = 1 / 16  # the weight of the latest value in a moving mean


class _Point(NamedTuple):
    at: float
    size: int
    variance: float


class Growth:
    """How a backlog has moved lately: at the end of the time for which it has grown."""

    def __init__(self, size: int, since: float, now: float) -> None:
        self.start = self._size = self._high = self._crest = size
        self.waves = 0  # times in a row that it has stopped, each at a higher peak than the last
        self.since, self._high_at = since, now
        self._older = self._newer = self._tick = _Point(now, size, 0.0)

    @property
    def gain(self) -> int:
        return self._size - self.start

    @property
    def at_peak(self) -> bool:
        return self._size >= self._high

    @property
    def trend(self) -> float:
        """The recent gain, in deviations of a random walk with the same steps."""
        variance = self._tick.variance + (self._size - self._tick.size) ** 2 - self._older.variance
        return (self._size - self._older.size) / sqrt(variance + 1)

    def rate(self, now: float) -> float:
        return (self._size - self._older.size) / (now - self._older.at or inf)

    def note(self, size: int, burst: float, now: float) -> None:
        if now - self._tick.at > burst / TICKS:
            self._tick = _Point(now, self._size, self._tick.variance + (self._size - self._tick.size) ** 2)
            if now - self._newer.at > (now - self.since) * LATELY:
                self._older, self._newer = self._newer, self._tick
        if size > self._high:
            if now - self._high_at > max(burst, self._high_at - self.since):  # it had stopped, so this is new
                self.start, self.since, self._older, self._newer = self._size, now, self._tick, self._tick
                self.waves, self._crest = (self.waves + 1) * (self._high > self._crest + FEW), self._high
            self._high, self._high_at = size, now
        self._size = size


@dataclass(slots=True)
class Lesson:
    """What the last overload showed. The lanes of a learned limit come and go, so they share one."""

    grace: float = 0.0  # seconds for which a backlog may grow before it is shed


class WaitPolicy:
    def __init__(self, max_wait: float | None, lesson: Lesson) -> None:
        self.max_wait = max_wait
        self.service_time = 0.0  # how long a slot is held; 0 until known
        self.first_piece = 0.0  # how soon a streamed answer usually begins; 0 for other work
        self.on_trial = False  # the limit has not been seen to work, so growth alone starts no overload
        self.shed_below = 0  # the tiers under this one are being shed
        self.shed_until = [-inf] * len(Criticality)
        self.overload_began = 0.0  # when the backlog began to grow that led to the latest refusals
        self.last_loss = [-inf] * len(Criticality)  # when each tier was last refused for lack of room
        self.waiting = 0  # the waiters that make up the backlog
        self.by_tier = [0] * len(Criticality)
        self.lesson = lesson
        self._growth = Growth(0, 0.0, 0.0)
        self._unserved = 0  # requests that left the backlog unserved, less the retries that came back to it
        self._gave_up = 0  # callers of this backlog that gave up
        self._deserted_at = -inf  # when a caller last did
        self.front_overran = -inf  # when a queue in front of the process last proved too long
        self._due_back = [0] * FEW  # by attempt: refusals that no retry has answered yet
        self._echo = 0.0  # refusals that would come in a second if callers came straight back
        self._echoed = self._echoed_at = 0.0  # refusals so far, less as many as `_echo` explains
        self._quiet = self._shed_burst = self._credit = 0.0  # seconds; kept, so that a refusal is cheap
        self._haste = 1 / BOUND  # a moving mean of 1 / the wait that callers' deadlines allow

    @property
    def bound(self) -> float:
        """The seconds of work past which a growing backlog is refused."""
        return max(1 / self._haste, 2 * self.answer_time) if self.max_wait is None else self.max_wait

    @property
    def memory(self) -> float:
        return max(1.0, MEMORY * self.service_time)

    @property
    def deserted(self) -> bool:
        """Whether the callers in this backlog keep giving up."""
        return self._gave_up > FEW

    @property
    def _burst(self) -> float:
        return min(self.bound, max(BURST, self.service_time))

    @property
    def answer_time(self) -> float:
        """Seconds that callers expect to wait before an answer begins."""
        return min(self.service_time, max(BURST, 2 * self.first_piece) if self.first_piece else inf)

    def is_patient(self, now: float) -> bool:
        """Whether no caller has given up lately."""
        return now - self._deserted_at > self.memory

    def inherit(self, in_flight: int, since: float, now: float) -> None:
        """Take over a backlog that has been growing inside the service since before there was a limit."""
        self._growth = Growth(in_flight + self.waiting + self._unserved, since, now)

    def join(self, waiter: Waiter, in_flight: int) -> None:
        request, now = waiter.request, waiter.since
        if request.criticality < self.shed_below:
            return
        if not self.waiting:
            self._growth, self._unserved, self._gave_up = Growth(in_flight, now, now), 0, 0
        waiter.in_backlog = True
        self.by_tier[request.criticality] += 1
        self.waiting += 1
        self._unserved -= self._came_back(request)
        self._haste += (1 / max(BOUND, min(self._stated(waiter), LONGEST_WAIT)) - self._haste) * SMOOTHING

    def leave(self, waiter: Waiter, served: bool) -> None:
        if waiter.in_backlog:
            waiter.in_backlog = False
            self.by_tier[waiter.request.criticality] -= 1
            self.waiting -= 1
            self._unserved += not served
        elif served and waiter.request.criticality < self.shed_below and self._came_back(waiter.request):
            self.shed_until[waiter.request.criticality] -= self._credit  # it took the place of new demand

    def observe(self, in_flight: int, now: float) -> None:
        """The backlog includes the work in flight, and waiters who left, since those were never served."""
        if self.waiting:
            self._growth.note(in_flight + self.waiting + self._unserved, self._burst, now)

    def note_giving_up(self, waiter: Waiter, oldest: Waiter, now: float) -> None:
        """Count a waiter that gave up, if it waited over half as long as the oldest, and not just a moment.

        One hasty caller says nothing about the queue, and must not get the others refused.
        """
        if 2 * (now - waiter.since) > max(now - oldest.since, self.answer_time):
            self._gave_up += waiter.in_backlog
            self._deserted_at, self.lesson.grace = now, 0.0

    def note_wasted(self, now: float) -> None:
        """A request found the queue full, or waited so long in it that its caller gave up on the work."""
        self._unserved += 1
        self._gave_up, self._deserted_at = self._gave_up + 1, now

    def _stated(self, waiter: Waiter) -> float:
        """The wait that leaves ample time for the work before its deadline; 0 if that is unknown."""
        request = waiter.request
        if request.deadline == inf or not request.trusted:
            return 0.0
        return request.deadline - waiter.since - QUIET * self.service_time

    def _came_back(self, request: Request) -> bool:
        """Whether this is the retry of a refusal. Callers can claim no more of those than there were."""
        if came := 1 < request.attempt < FEW and self._due_back[request.attempt] > 0:
            self._due_back[request.attempt] -= 1
        return came

    def newest_first(self, oldest: Waiter, now: float) -> bool:
        """Whether to serve the newest waiter next, because the oldest one's caller may soon be gone."""
        if oldest.set_aside or not oldest.in_backlog:
            return oldest.set_aside
        overdue = 0 < max(self.answer_time, self._stated(oldest)) < now - oldest.since
        return overdue and (self._growth.trend > 1 or now - max(self.last_loss) < self.memory)

    def longest_wait(self, waiter: Waiter) -> float:
        if self.max_wait is not None:
            return self.max_wait
        if waiter.request.criticality < self.shed_below:
            is_no_burst = waiter.since - self.overload_began > self.bound  # so no room will come for it
            return 2 * self.answer_time if waiter.set_aside and is_no_burst else self.bound
        return LONGEST_BURST * self.bound if waiter.set_aside else LONGEST_WAIT * max(1.0, self.service_time)

    def is_stale(self, request: Request, now: float) -> bool:
        """Whether it has waited too long in front. That queue is in order, so overloads keep it short."""
        short = (request.criticality + 1) * max(BURST / 2, self.service_time) / len(Criticality)
        is_overload = now - self.front_overran < max(1.0, QUIET * self.service_time)
        if is_stale := request.age > min(self.bound, short if is_overload else inf):
            self.front_overran = now
        return is_stale

    def overloaded_tier(self, inside: int, limit: int, rate: float, now: float) -> int | None:
        """The tier to shed now, if any. `inside` are running beyond the limit, and `rate` is the capacity."""
        growth = self._growth
        if not (self.waiting and growth.at_peak):
            return None
        tier = next(tier for tier, count in enumerate(self.by_tier) if count)
        resumes = growth.since - self.last_loss[tier] < self.memory and growth.gain > FEW + limit
        if resumes or (self._gave_up > FEW + limit and growth.trend > 1):  # one client may drop many at once
            return tier
        lasted = now - growth.since
        grace = self.lesson.grace if now - max(self.last_loss) > self.memory else 0.0
        grows = growth.waves >= WAVES or (lasted >= max(self._burst, grace) and growth.trend >= 2)
        if self.on_trial or not grows:
            return None
        return (
            tier if self.waiting + inside > FEW + self.bound * (rate or limit / max(lasted, BURST)) else None
        )

    def shed(self, tier: int, rate: float, now: float) -> None:
        """Start refusing `tier` and those below it. Call once their waiters have left the backlog."""
        growth = self._growth
        if now - max(self.last_loss) > self.memory:
            self.overload_began, self._due_back = growth.since, [0] * FEW
            self._echo, self._echoed = (ECHO * growth.rate(now) + HEARD * rate) * (not self.deserted), 0.0
        self.shed_below, self.last_loss[tier] = max(self.shed_below, tier + 1), now
        self._quiet, self._shed_burst = max(1.0, QUIET * self.service_time), self._burst
        self.shed_until[tier] = now + self._quiet
        self._growth, self._unserved, self._gave_up = Growth(self.waiting, growth.since, now), 0, 0

    def note_refusal(self, request: Request, on_arrival: bool, piled: bool, rate: float, now: float) -> None:
        """Count a refusal for lack of room. If `piled`, its tier has more in flight than the limit."""
        tier, is_new = request.criticality, on_arrival and not self._came_back(request)
        if request.attempt + 1 < FEW:
            self._due_back[request.attempt + 1] += 1
        if now - self.last_loss[tier] > 1 and now - max(self.last_loss) > self.memory:
            self.overload_began = now
        self.last_loss[tier] = now
        if is_new and self.shed_below:
            # Shedding lasts while new demand is 1.25x: 0.25x is then refused, or all of it behind a pile.
            step = (ECHO / (1 + ECHO) if piled else ECHO) / (rate or 1.0)
            self.shed_until[tier] = min(max(self.shed_until[tier], now) + step, now + self._quiet)
            self._echoed = max(0.0, self._echoed - (now - self._echoed_at) * self._echo) + 1
            self._echoed_at, lasted = now, now - self.overload_began
            self._credit = step if self._deserted_at < self.overload_began else 0.0  # if callers are patient
            is_a_burst = self._credit and lasted < LONGEST_BURST * self._shed_burst
            self.lesson.grace = lasted + 2 * self._shed_burst if is_a_burst else 0.0

    def review(self, has_room: bool, now: float) -> None:
        """Stop shedding the tiers whose time is up, and all of them if their callers come straight back."""
        self.shed_below -= has_room
        while self.shed_below and now >= self.shed_until[self.shed_below - 1]:
            self.shed_below -= 1
        if self.shed_below and self._echo and self._echoed > self._echo * self._burst + FEW:
            self.forgive()
            self.lesson.grace = 2 * self.bound

    def forgive(self) -> None:
        """Stop shedding at once, and forget the recent refusals."""
        self.shed_below, self.last_loss = 0, [-inf] * len(Criticality)
