"""Whether a backlog is a burst to be waited out or an overload to be refused. One policy serves every lane.

Only growth tells them apart. A burst, a stall that has ended and a closed loop all leave a backlog that has
stopped growing, and it is kept and served in order, however long it is. While a backlog grows, the newest
go first once the oldest has waited too long, as their callers are the likeliest to be there still. When it is
past the bound and still growing, or callers keep giving up, its lowest tier is *shed*: newcomers of that tier
wait only for a slot that is about to free up, and are otherwise refused on arrival.

Shedding stops once there is spare capacity. Under a limit of 30, slots must stand idle for long enough to
have served about 30 of the refused requests. Then new requests may queue again.
"""

from math import inf, sqrt

from spillgate.admission.request import Waiter
from spillgate.terms import Criticality

BOUND = 4.0  # seconds of queued work past which a growing backlog is shed, by default (see `bound`)
TENTATIVE = 4  # multiplies the bound while the limit is tentative, and may be too low
LONGEST_BURST = 1.2  # seconds (one service time, if longer): growth that ends sooner is only a burst
CROWD = 50  # waiters that chance alone can gather in front of a small, healthy service
FEW = 10  # a margin for chance, in requests: under a limit of 30, over 40 giving up show an overload
LONGEST_WAIT = 300.0  # seconds that a waiter may stay in a backlog (1,000 service times, if longer)
DEBT = 2  # added to the limit, gives the refusals that idle slots must make up for before shedding stops
ECHO = 3  # refusals at this multiple of the earlier arrival rate show a closed loop (see `Echo`)
LOUD_ECHO = 10  # replaces ECHO after the first echo; ordinary retries do not multiply arrivals so much
ECHO_WINDOW = 8  # in multiples of the bound: how long to listen for an echo, and to keep set-aside waiters
SMOOTHING = 1 / 16


class Growth:
    """Whether a backlog is still growing."""

    __slots__ = (
        "_events",
        "_half",
        "_high",
        "_high_at",
        "_low",
        "_next_half",
        "_size",
        "_start",
        "growing",
        "since",
    )

    def __init__(self) -> None:
        self.restart(0, inf)

    def restart(self, size: int, now: float) -> None:
        self._start = self._high = self._low = self._size = size
        self.since = self._high_at = now
        self._half = self._next_half = now, size  # a moment in the earlier half of the growth
        self.growing = True
        self._events = 0  # changes of size since the backlog was last at its highest

    def backdate(self, size: int, since: float) -> None:
        if since < self.since:
            self._start, self.since = min(self._start, size), since

    @property
    def gain(self) -> int:
        return self._high - self._start

    @property
    def steady(self) -> bool:
        """Whether recent growth is at least a third as fast as overall growth. A burst's tail is slower."""
        (then, size), now = self._half, self._high_at
        return self._high > size and 3 * (self._high - size) * (now - self.since) >= self.gain * (now - then)

    def note(self, size: int, memory: float, now: float) -> None:
        """Record the backlog's size, and update `growing`.

        Growth has stopped when the size falls short, by more than chance explains, of where half the former
        rate would have taken it. Growth that resumes after over `memory` seconds is measured afresh.
        """
        self._events += size != self._size
        self._size, self._low = size, min(size, self._low)
        if now - self.since > 1.5 * (self._next_half[0] - self.since):
            self._half, self._next_half = self._next_half, (now, self._high)
        lasted, quiet = self._high_at - self.since, now - self._high_at
        if size > self._high + (0 if self.growing else 2 * sqrt(self._high - self._start)):
            if not self.growing and quiet > memory:
                self.restart(size - 1, now)
            self.growing, self._high, self._low, self._high_at, self._events = True, size, size, now, 0
        elif self.growing and quiet > min(lasted / 4, 1.0):
            expected = self.gain * quiet / max(lasted, 1e-9) / 2
            chance = sqrt(self._events + 1)
            self.growing = (
                self._high + expected - size < 3 * chance and self._high - self._low + 1 > chance / 2
            )


class Echo:
    """Detects an *echo*: refused callers that come straight back, and so multiply the arrivals.

    Such callers are a closed loop: each sends its next request when the last is answered. Queueing them stops
    the arrivals, and refusing them does not.
    """

    def __init__(self, began: float, rate: float, period: float) -> None:
        """An echo is more than `rate` refusals a second, over `period` seconds."""
        self.began = self._since = began
        self._period = period
        self._enough = rate * period + FEW
        self._refused = 0

    def heard(self, now: float) -> bool:
        """Count one refusal, and return whether the refusals now amount to an echo."""
        if now - self._since > self._period:
            self._since, self._refused = now, 0
        self._refused += 1
        return self._refused > self._enough


class WaitPolicy:
    def __init__(self, max_wait: float | None) -> None:
        self.max_wait = max_wait
        self.service_time = 0.0  # how long a slot is held; 0 until known
        self.first_piece = 0.0  # how soon a streamed answer usually begins; 0 for other work
        self.shed_below = 0  # the tiers under this one are being shed
        self.tentative = False  # the limit, and so the rate, may well be too low
        self.overload_began = 0.0
        self.reviewed = 0.0  # up to when idle slots have been credited
        self.last_loss = [-inf] * len(Criticality)  # when each tier was last refused for lack of room
        self._debt = [0.0] * len(Criticality)  # refusals that no idle slot has made up for yet
        self._by_tier = [0] * len(Criticality)  # the waiters that make up the backlog, by tier
        self._growth = Growth()
        self._last_join = -inf
        self._echo: Echo | None = None  # while shedding is new
        self._echoes = 0  # times that refused callers came straight back, and were queued again
        # The backlog's waiters; the requests that it lost unserved; and the callers that gave up on it.
        self.waiting = self._lost = self._gave_up = 0
        self.inside_since = inf  # when a backlog began to grow inside the service, before there was a limit
        self._bearable = 0.0  # how long the backlog's last caller to hang up had waited
        self._haste = 1 / BOUND  # a moving mean of 1 / the wait that callers' deadlines allow

    @property
    def bound(self) -> float:
        """The seconds of work past which a growing backlog is refused."""
        return max(1 / self._haste, 2 * self.service_time) if self.max_wait is None else self.max_wait

    @property
    def _answer_time(self) -> float:
        """Seconds that callers expect to wait before an answer begins."""
        return min(self.service_time, max(BOUND / 2, 2 * self.first_piece) if self.first_piece else inf)

    @property
    def memory(self) -> float:
        """Seconds after an overload within which a new one counts as the same."""
        return max(1.0, 10 * self.service_time)

    @property
    def pressed(self) -> bool:
        """Whether more is coming in than can be served."""
        return bool(self.shed_below) or (self.waiting > 0 and self._growth.growing)

    @property
    def deserted(self) -> bool:
        """Whether the callers in this backlog keep giving up."""
        return self._gave_up > FEW

    def join(self, waiter: Waiter, in_flight: int) -> None:
        request = waiter.request
        if request.criticality < self.shed_below:
            return
        if not self.waiting:
            self._growth.restart(in_flight, waiter.since)
            self._lost, self._gave_up, self._bearable = 0, 0, 0.0
            if waiter.since - self._last_join >= self.memory:
                self._echoes = 0
        self._last_join = waiter.since
        waiter.in_backlog, waiter.found = True, max(0, in_flight) + self.waiting + self._lost
        self._by_tier[request.criticality] += 1
        self.waiting += 1
        self._haste += (1 / max(BOUND, min(self._stated(waiter), LONGEST_WAIT)) - self._haste) * SMOOTHING

    def leave(self, waiter: Waiter, served: bool) -> None:
        if waiter.in_backlog:
            waiter.in_backlog = False
            self._by_tier[waiter.request.criticality] -= 1
            self.waiting -= 1
            self._lost += not served

    def observe(self, in_flight: int, now: float) -> None:
        """The backlog includes the work in flight, and waiters who left, since those were never served."""
        if self.waiting:
            self._growth.note(in_flight + self.waiting + self._lost, self.bound, now)

    def note_giving_up(self, waiter: Waiter, oldest: Waiter, now: float) -> None:
        """Count a waiter that gave up, if it waited nearly as long as the oldest, and not just a moment.

        One hasty caller says nothing about the queue, and must not get the others refused.
        """
        waited = now - waiter.since
        if waiter.in_backlog and waited > 0.8 * (now - oldest.since) and waited > self._answer_time / 2:
            self._gave_up += 1
            self._bearable = waited

    def note_wasted(self) -> None:
        """A request found the queue full, or waited so long in it that its caller gave up on the work."""
        self._lost += 1
        self._gave_up += 1

    def _stated(self, waiter: Waiter) -> float:
        """The wait that leaves time for the work before its deadline; 0 if that is unknown."""
        request = waiter.request
        if request.deadline == inf or not request.trusted:
            return 0.0
        return (request.deadline - waiter.since) * 0.9 - 3 * self.service_time

    def newest_first(self, oldest: Waiter, in_flight: int, rate: float, now: float) -> bool:
        """Whether to serve the newest waiter next, because the oldest one's caller may soon be gone."""
        if oldest.request.criticality < self.shed_below or oldest.set_aside:
            return True
        if now - self.last_loss[oldest.request.criticality] < self.memory:
            return True
        bearable = max(self._answer_time, self._bearable / 2, self._stated(oldest))
        waited, backlog = now - oldest.since, in_flight + self.waiting + self._lost
        # The oldest is starved if a whole backlog has been served ahead of it, and the backlog is hardly
        # longer than when it came. Passing it over then gains nothing.
        starved = waited * rate > backlog and backlog < oldest.found * 1.1 + sqrt(oldest.found)
        return 0 < bearable < waited and self._growth.growing and not starved

    def longest_wait(self, waiter: Waiter) -> float:
        if waiter.request.criticality < self.shed_below or self.max_wait is not None:
            return self.bound
        return ECHO_WINDOW * self.bound if waiter.set_aside else max(LONGEST_WAIT, 1000 * self.service_time)

    def overloaded_tier(self, inside: int, limit: int, rate: float, now: float) -> int | None:
        """The tier to shed now, if any. `inside` are running beyond the limit, and `rate` is the capacity."""
        growth, waiting = self._growth, self.waiting
        if not waiting or not growth.growing:
            return None
        if inside:
            growth.backdate(limit, self.inside_since)
        tier = next(tier for tier, count in enumerate(self._by_tier) if count)
        burst = min(self.bound, max(LONGEST_BURST, self.service_time))
        if self._echoes:  # a closed loop's backlog moves between processes, so it may grow here for long
            burst = (2 if self._echoes == 1 else 2 * ECHO_WINDOW) * self.bound
        lasted, backlog = now - growth.since, waiting + inside
        if self._gave_up > FEW + limit:
            return tier
        if growth.since - self.last_loss[tier] < self.memory and waiting > FEW + limit:
            return tier
        if lasted < burst or waiting < 3 or not growth.steady:
            return None
        rate = rate or limit / lasted
        beyond_chance = growth.gain > min(CROWD, 4 * sqrt(rate * lasted) + FEW)
        bound = self.bound * (TENTATIVE if self.tentative else 1)
        return tier if beyond_chance and backlog > bound * rate else None

    def shed(self, tier: int, limit: int, rate: float, now: float) -> None:
        """Start refusing `tier` and those below it. Call once their waiters have left the backlog."""
        lasted = now - self._growth.since
        if now - max(self.last_loss) > self.memory and self._gave_up <= FEW + limit:
            arrivals = self._growth.gain / max(lasted, 1e-9) + rate
            self._echo = Echo(
                now, (LOUD_ECHO if self._echoes else ECHO) * arrivals, max(1.0, self.service_time)
            )
        self._debt[tier] = self._most_debt(limit)
        self.note_loss(tier, limit, now)
        self.shed_below, self.reviewed, self._gave_up = max(self.shed_below, tier + 1), now, 0
        self._lost = 0
        self._growth.restart(self.waiting + limit, self._growth.since)

    def note_loss(self, tier: int, limit: int, now: float) -> None:
        if now - self.last_loss[tier] > 1 and now - max(self.last_loss) > self.memory:
            self.overload_began = now
        self.last_loss[tier] = now
        if self._debt[tier] < self._most_debt(limit):
            self._debt[tier] += 1

    def listen_for_echo(self, now: float) -> None:
        """Call for each newcomer that is refused."""
        if self._echo is not None and self._echo.heard(now):
            self._echo, self._echoes, self.inside_since = None, self._echoes + 1, inf
            self.forgive()
        elif self._echo is not None and now - self._echo.began > ECHO_WINDOW * self.bound:
            self._echo = None

    def _most_debt(self, limit: int) -> float:
        """The most refusals that idle slots must make up for before shedding stops.

        A few slots stand idle by chance even in a flood. Quick work repays fast, so it may owe more.
        """
        quick = limit / (2 * self.service_time or inf)  # without `min` and `max`, as each refusal comes here
        quick = quick if quick < FEW + DEBT else FEW + DEBT
        return quick if quick > limit + DEBT else limit + DEBT

    def repay(self, tier: int, slack: float) -> None:
        """Pay off refusals with idle capacity, and stop shedding each tier whose debt is paid.

        `slack` is how many more requests of the highest shed tier could have been served lately.
        """
        self._debt[tier] -= slack
        while self.shed_below and self._debt[self.shed_below - 1] <= 0:
            self.shed_below -= 1
            self._debt[self.shed_below] = 0.0

    def forgive(self) -> None:
        """Stop shedding at once, and forget the recent refusals."""
        self.shed_below, self._debt = 0, [0.0] * len(Criticality)
        self.last_loss = [-inf] * len(Criticality)
