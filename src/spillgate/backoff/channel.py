"""A *channel* is what the caller knows of one destination, for one tier, tenant and kind of call.

It holds the retry budget, the throttle and the breakers for those calls. The table of channels is bounded.
"""

from collections.abc import Hashable
from math import inf
from typing import NamedTuple

from spillgate.backoff.breaker import FAILURES, FIRST_REST, LONGEST_REST, Breaker, next_serial
from spillgate.backoff.budget import RATIO, RESERVE, Earnings, Reserve
from spillgate.backoff.scopes import Scope, Scopes, Trail
from spillgate.backoff.throttle import Throttle
from spillgate.backoff.turns import Turns
from spillgate.recent import Recent
from spillgate.terms import Criticality, Heard, Reply

MAX_CHANNELS = 4096  # the one used longest ago is forgotten
WELL = 0.9  # an accepted retry is refunded if more than this share of recent attempts was accepted
SMOOTHING = 1 / 16  # how much the slowest recent latency fades with each accepted attempt
FAIR_TIME = 0.25  # seconds: an attempt that a deadline ends sooner is not the destination's failure
LONG_WAIT = 1.0  # seconds: a call that is cancelled sooner says nothing of its destination
TOGETHER = 0.05  # seconds: cancels this close are one caller giving up on a batch
BRANCHES = 3  # paths under a prefix that must fail before new paths under it are taken as down too
MEMORY = 60.0  # seconds for which a channel stays troubled after an attempt that was not accepted
QUIET = 10.0  # seconds without a refusal that end an overload
BURST = 0.5  # seconds: calls that begin this soon after an overload's first refusal belong to its burst
LATECOMERS = 20  # more calls waiting than the burst had, which show that the overload is here to stay


class Key(NamedTuple):
    destination: str
    tier: Criticality
    tenant: Hashable
    kind: str  # reads and writes often have separate fates


class Sending(NamedTuple):
    """An attempt that is under way."""

    serial: int
    first: bool  # whether it is its call's first attempt at this destination
    began: float  # when its call began
    trail: Trail
    had_turn: bool = False  # it has stood in line


class Channel:
    def __init__(self, destination: str, reserve: Reserve, now: float) -> None:
        self.destination = destination
        self.scopes = Scopes()
        self.throttle = Throttle(now)  # for all scopes that are being refused, as they share one overload
        self.breaker = Breaker()  # for when the host cannot be reached at all
        self.earnings = Earnings(now)
        self.reserve = reserve
        self.turns = Turns(now)
        self.in_flight = 0
        self.calm = False  # it has long accepted everything, so a first attempt needs no decision
        self.last_accept = -inf
        self.is_guarded = False  # it has refused with Spillgate's promise
        self._failures = 0  # calls in a row, on any path
        # While nothing is answered: when the next probe may go to a path known to fail, and to a new path.
        self._next_probe = self._next_trial = -inf
        self._cancelled_at = -inf
        self._retries_fail = False
        self._refused_at = self._troubled_at = self._burst_ends = -inf
        self._slowest = 0.0
        self._latecomers = 0

    def open_until(self, scope: Scope) -> float:
        """When the breakers let the next call through; minus infinity if both are closed."""
        own = max(self.breaker.open_until, scope.breaker.open_until)
        if not self._is_down(scope):
            return own
        return max(own, self._next_probe if scope.is_leaf else self._next_trial)

    def _is_down(self, scope: Scope) -> bool:
        """Whether a failing scope is held back because the channel's last ten calls all failed.

        The scope then need not gather ten failures of its own.
        """
        if self._failures < FAILURES or not scope.failing:
            return False
        return scope.is_leaf or scope.failed_branches() >= BRANCHES

    def share(self, scope: Scope, now: float) -> float:
        return self.throttle.share(now) if scope.throttled else 1.0

    def sent(self, scope: Scope, first: bool, now: float) -> None:
        self.in_flight += 1
        if not self.scopes.narrower or scope.is_refused_lately:
            self.throttle.sent(now)
        if self._failures and self._is_down(scope):
            if scope.is_leaf:
                self._next_probe = now + LONGEST_REST / 2  # under a scope's rest, so that scopes take turns
            else:
                self._next_trial = now + LONGEST_REST
        scope.breaker.sent(now)
        self.breaker.sent(now)
        if first:
            self.earnings.add(RATIO, now)

    def sent_calmly(self, now: float) -> int:
        """A quicker `sent`, for a `calm` channel. Returns the attempt's serial."""
        self.in_flight += 1
        self.throttle.sent(now)
        self.earnings.add(RATIO, now)
        return next_serial()

    def accepted_calmly(self, sent_at: float, now: float) -> None:
        self.in_flight -= 1
        self.last_accept = now
        self.note_latency(now - sent_at)

    def note_latency(self, seconds: float) -> None:
        faded = self._slowest * (1 - SMOOTHING)
        self._slowest = seconds if seconds > faded else faded

    def is_hasty(self, waited: float) -> bool:
        """Whether a deadline left an attempt too little time for its failure to be the destination's."""
        return waited < max(FAIR_TIME, 2 * self._slowest)

    def counts_as_timeout(self, waited: float, now: float) -> bool:
        """Whether a cancel counts as a timeout, and not as a change of mind. Call once for each cancel."""
        if waited < LONG_WAIT or self.is_hasty(waited) or now - self._cancelled_at < TOGETHER:
            return False
        self._cancelled_at = now
        return True

    def troubled(self, now: float) -> bool:
        """Whether an attempt was refused or failed lately. If none was, retries can make no storm."""
        return now - self._troubled_at < MEMORY

    def budget(self, now: float) -> float:
        self.earnings.add(0, now)
        return self.earnings.tokens + self.reserve.left(now)

    def pay(self, now: float) -> bool:
        """Take one retry from the budget. False if it has none.

        A channel whose last retry was not accepted leaves half of the shared reserve to the other channels.
        """
        return self.earnings.spend(now) or self.reserve.spend(now, self._retries_fail * RESERVE / 2)

    def hear(self, reply: Reply, sending: Sending, now: float, chance: float) -> None:
        serial, first, began, trail, had_turn = sending
        scopes, heard = self.scopes, reply.heard
        scope = scopes.find(trail)
        if heard is Heard.NOTHING:
            self.breaker.abandoned(serial, now)
            return scope.breaker.abandoned(serial, now)
        accepted = heard is Heard.ACCEPTED
        if not accepted:
            self._troubled_at, self.calm = now, False
        if not first:
            self._retries_fail = not accepted
        if reply.unreachable:
            self.breaker.failed(serial, first, now, chance)
            return scope.breaker.abandoned(serial, now)
        scope.hear(reply)
        self.breaker.answered(serial)
        if heard is Heard.FAILED:
            self._failures += first
            scope.breaker.failed(serial, first, now, chance)
            if first and self._failures == FAILURES:
                self._next_probe, self._next_trial = now + FIRST_REST * (1 - chance / 4), -inf
        else:
            self._failures = 0
            scope.breaker.answered(serial)
        if accepted:
            self.last_accept = now
            if scope.is_refused_lately:
                self.throttle.accepted()
            if not first and scope.accepting > WELL:  # it added to no overload, so it is free
                self.earnings.add(1, now)
            if (had_turn or not first) and self._latecomers < LATECOMERS:
                self._latecomers -= 1
                self.turns.accepted(now)
        elif heard is Heard.REFUSED:
            self.is_guarded |= reply.guarded
            self.throttle.refused(scope.accepting)
            if now - self._refused_at > QUIET:
                self._burst_ends, self._latecomers = now + BURST, 0
            self._refused_at = now
            if had_turn:
                self.turns.refused()
            elif first:
                self.note_waiter(began)
        if now - self._troubled_at < MEMORY:
            scopes.branch(trail, accepted)
        elif scopes.narrower:
            self.scopes, self.throttle = Scopes(), Throttle(now)
        else:
            self.calm = (
                scope.accepting > 0.99 and self.open_until(scope) == -inf and not scope.breaker.failures
            )
        return None

    def note_waiter(self, began: float) -> None:
        self._latecomers += began > self._burst_ends

    def is_a_batch(self, now: float) -> bool:
        """Whether the calls that wait are no more than at first, as when each caller's next follows its last.

        The destination must also be accepting some.
        """
        return self._latecomers < LATECOMERS and now - self.last_accept < QUIET

    def in_burst(self, began: float) -> bool:
        """Whether a call is part of a crowd that came at once, with no flood behind it."""
        return began <= self._burst_ends and self._latecomers < LATECOMERS


class Channels(Recent[Channel]):
    def __init__(self) -> None:
        super().__init__(MAX_CHANNELS)
        self._reserves = Recent[Reserve](MAX_CHANNELS)

    def open(self, key: Key, now: float) -> Channel:
        if (channel := self.find(key)) is not None:
            return channel
        reserve = self._reserves.find(key[:2]) or self._reserves.note(key[:2], Reserve(now))
        return self.note(key, Channel(key.destination, reserve, now))
