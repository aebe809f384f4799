"""One call, from its first attempt to its end.

The caller asks for the `next` step, carries it out, and reports each attempt's reply to `heard`. Attempts
come in rounds. A round tries the equivalent endpoints in turn, with no wait between them. Each further round
comes after a wait, and costs one retry from the budget.

What must stay true:

- Nothing is sent twice unless that is safe, and nothing is sent to an endpoint before its hint has passed.
- Every attempt is reported exactly once, if only as `Heard.NOTHING`.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from enum import StrEnum
from math import inf
from typing import Any

from spillgate.backoff.breaker import next_serial
from spillgate.backoff.channel import Channel, Channels, Key, Sending
from spillgate.backoff.destinations import Address, Destinations, is_under
from spillgate.backoff.scopes import Scope, Steps, trail_of
from spillgate.terms import Criticality, Heard, Reason, Refusal, Reply

LOCAL_HINT = 1.0  # seconds, where the destination has given none
TICK = 1e-6  # seconds: a shorter wait might not move the clock
LEAST_ROOM = 0.01  # seconds past the hint, below which no attempt would fit

# The range of a retry's jitter, in seconds. `jitter` raises the top after long hints and earlier waits.
AFTER_FAILURE = 0.05, 0.3
AFTER_REFUSAL = 0.0, 2.0  # a crowd that was refused together must not come back together
LONGEST = 10.0  # seconds: the most jitter


class Cause(StrEnum):
    """Why a call was refused locally."""

    THROTTLE = "throttle"
    BREAKER = "breaker"
    BUDGET = "budget"
    DEADLINE = "deadline"


@dataclass(frozen=True, slots=True)
class RetryRules:
    attempts: int = 4  # rounds
    max_wait: float = 30.0  # seconds, of all of a call's waits together
    destinations: Destinations = field(default_factory=Destinations)


@dataclass(slots=True)
class CallSpec:
    """What is known about a call before it is made."""

    address: Address
    idempotent: bool = False
    replayable: bool = True  # its body can be sent again
    criticality: Criticality = Criticality.CRITICAL
    deadline: float = inf
    tenant: str | None = None
    credential: Hashable = None
    kind: str = ""
    vital: bool = False  # it is sent despite any deadline, throttle or breaker, as a cancel is
    attempt: int = 1  # above 1 when a layer above is retrying
    retried_above: bool = False  # a layer above retries errors, as the openai and anthropic SDKs do
    # From 0 to 1, and the same for all calls of a job. It replaces the throttle's random draw, so that a
    # job's calls are sent or refused together.
    luck: float | None = None
    destinations: Destinations | None = None  # its own equivalents, in place of the rules'
    pinned: bool = False  # no other endpoint will do
    home: str | None = None  # the endpoint that it is pinned to, if not the one addressed
    topic: Callable[[], str] = str  # what its body asks for, such as a model; read only in times of trouble
    _trail: Steps | None = None

    def trail(self) -> Steps:
        self._trail = self._trail or trail_of(self.address.path, self.topic())
        return self._trail

    def subject(self) -> Hashable:
        """A key for what is called, so that one model's or tool's answer is not taken for another's."""
        return self.address.origin, self.kind, self.trail()

    def key(self, destination: str) -> Key:
        return Key(destination, self.criticality, self.tenant, self.kind)


@dataclass(slots=True)
class Attempt:
    address: Address
    number: int
    endpoint: str = ""
    guarded: bool = False  # that endpoint is known to run Spillgate


@dataclass(slots=True)
class LocalRefusal:
    refusal: Refusal
    cause: Cause
    status: int | None  # that of the destination's own latest refusal
    untouched: bool  # no attempt of this call can have begun any work
    endpoint: str


@dataclass(slots=True)
class _Endpoint:
    address: Address
    key: Key
    not_before: float = -inf
    tried: bool = False


def _equivalents(spec: CallSpec, destinations: Destinations, chance: Callable[[], float]) -> list[_Endpoint]:
    first, *others = found = destinations.equivalents(spec.address)
    if spec.pinned:
        found = [each for each in found if each[0] == spec.home] or [first]
    else:  # shuffled, so that what one endpoint refuses is spread over the others
        found = [first, *sorted(others, key=lambda _: chance())]
    return [_Endpoint(address, spec.key(name)) for name, address in found]


def calm_channel(spec: CallSpec, rules: RetryRules, channels: Channels, now: float) -> Channel | None:
    """The spec's channel, if its first attempt would surely go straight there, and so needs no `Call`."""
    # A plain tuple finds the same channel, and is quicker to make than a Key.
    key: Any = spec.address.origin, spec.criticality, spec.tenant, spec.kind
    if (channel := channels.find(key)) is None or not channel.calm or now >= spec.deadline:
        return None
    if spec.attempt > 1 or (spec.destinations or rules.destinations).groups:
        return None
    if spec.credential is not None and channels.find(_personal(Key(*key), spec)):
        return None
    return channel


def _personal(key: Key, spec: CallSpec) -> Key:
    """The key of the credential's own channel, which exists once that credential has met a rate limit."""
    return Key(key.destination, key.tier, (key.tenant, spec.credential), key.kind)


class Call:
    def __init__(
        self, spec: CallSpec, rules: RetryRules, channels: Channels, chance: Callable[[], float], now: float
    ) -> None:
        self.spec = spec
        self.retried_here = False  # retrying was up to this call, so the layers above should not retry
        self._rules = rules
        self._channels = channels
        self._chance = chance
        self._began = self._wake = self._slept = self._sent_at = now
        destinations = spec.destinations or rules.destinations
        if destinations.groups:
            self._endpoints = _equivalents(spec, destinations, chance)
        else:
            self._endpoints = [_Endpoint(spec.address, spec.key(spec.address.origin))]
        self._untried = self._endpoints.copy()  # in this round
        self._round = self._number = spec.attempt
        self._unpaid = spec.attempt > 1
        self._untouched = spec.attempt == 1  # nothing is known of the attempts of a layer above
        self._waited = self._jitter = 0.0
        self._place: int | None = None  # in its channel's line
        self._ready: tuple[_Endpoint, Channel, Scope] | None = None
        self._sending: tuple[_Endpoint, Channel, Sending] | None = None

    def next(self, now: float) -> Attempt | float | LocalRefusal:
        """An attempt to make, seconds to wait, or the end."""
        if now >= self.spec.deadline:
            return self._local(Refusal(Reason.EXPIRED), Cause.DEADLINE)
        if now < self._wake:
            return max(TICK, self._wake - now)
        if self._ready is None and (wait := self._wait_in_line(now)) is not None:
            return wait
        ready, self._ready = self._ready or self._pick(now), None
        channel = self._channel(self._endpoints[0], now) if ready is None else ready[1]
        if ready is None and self._is_broken(channel):
            return self._refuse(Cause.BREAKER, channel, now)
        if ready is None or (self._unpaid and channel.troubled(now) and not channel.pay(now)):
            if self._place is None and self._may_stand_in_line(channel, now):
                self._join(channel, now)
                return TICK
            return self._put_off(channel, now) or self._refuse(
                Cause.BUDGET if ready else Cause.THROTTLE, channel, now
            )
        endpoint, _, scope = ready
        first = not endpoint.tried and self.spec.attempt == 1
        self._unpaid, endpoint.tried = False, True
        self._sending = (
            endpoint,
            channel,
            Sending(next_serial(), first, self._began, self.spec.trail, self._place is not None),
        )
        self._place = None
        channel.sent(scope, first, now)
        self._number, self._sent_at = self._number + 1, now
        return Attempt(endpoint.address, self._number - 1, endpoint.key.destination, channel.is_guarded)

    def is_backing_off(self, now: float) -> bool:
        """Whether it waits for a hint or its jitter to pass, and not for a turn, which is a queue."""
        return now < self._wake

    def take_over(self, channel: Channel, serial: int) -> None:
        """Adopt a first attempt that was sent on a calm channel, with no `Call`, and now needs a decision."""
        endpoint = self._untried.pop()
        endpoint.tried, self._number = True, self._number + 1
        self._sending = endpoint, channel, Sending(serial, True, self._began, self.spec.trail)

    def heard(self, reply: Reply, now: float) -> bool:
        """Report the attempt's end. True if the call goes on, and this reply is to be discarded."""
        assert self._sending is not None
        (endpoint, channel, sending), self._sending = self._sending, None
        spec = self.spec
        channel.in_flight -= 1
        if reply.heard is Heard.ACCEPTED:
            channel.note_latency(now - self._sent_at)
        elif reply.heard is Heard.FAILED and now >= spec.deadline and channel.is_hasty(now - self._sent_at):
            reply = Reply(Heard.NOTHING)
        if reply.personal and spec.credential is not None:
            channel.breaker.answered(sending.serial)
            channel.scopes.find(spec.trail).breaker.answered(sending.serial)
            channel = self._channels.open(_personal(endpoint.key, spec), now)
        channel.hear(reply, sending, now, self._chance())
        if not reply.retryable:
            return False
        self._untouched &= reply.untouched
        if not self._may_resend(reply, endpoint.address):
            return False
        endpoint.not_before = now + (reply.retry_after or 0.0)
        refused = reply.heard is Heard.REFUSED
        if refused or reply.untouched or reply.unreachable:
            self._ready = self._pick(now)
            if self._ready is not None:
                return True
        if reply.retried_below:
            return False
        if spec.retried_above and reply.status is None:  # an exception cannot tell that layer to stop
            return False
        self.retried_here = True
        return self._next_round(channel, refused, now)

    def cancelled(self, now: float) -> None:
        """The caller has stopped waiting for the attempt. After a long wait, that is a timeout."""
        assert self._sending is not None
        overdue = self._sending[1].counts_as_timeout(now - self._sent_at, now)
        self.heard(Reply(Heard.FAILED if overdue else Heard.NOTHING), now)

    def _is_broken(self, channel: Channel) -> bool:
        return channel.open_until(channel.scopes.find(self.spec.trail)) != -inf

    def _may_stand_in_line(self, channel: Channel, now: float) -> bool:
        """A call of a batch waits for a turn, in place of the budget's or the throttle's refusal."""
        is_free = len(self._endpoints) == 1 and not self.spec.vital and self._rules.attempts > 1
        return is_free and channel.is_a_batch(now) and channel.scopes.find(self.spec.trail).is_refused_lately

    def _join(self, channel: Channel, now: float) -> None:
        self._place, self._unpaid, self._untried = channel.turns.join(now), False, self._endpoints.copy()
        if not self._endpoints[0].tried:
            channel.note_waiter(self._began)

    def _wait_in_line(self, now: float) -> float | LocalRefusal | None:
        """None if the call has its turn, or needs none. While there is a line, no call passes it."""
        channel = self._channel(self._endpoints[0], now)
        if self._place is None and channel.turns.has_line(now) and self._may_stand_in_line(channel, now):
            self._join(channel, now)
        if self._place is None or not (wait := channel.turns.wait(self._place, now)):
            return None
        self._waited += wait
        has_time = self._waited < self._rules.max_wait and now + wait + LEAST_ROOM < self.spec.deadline
        return wait if has_time and channel.is_a_batch(now) else self._refuse(Cause.BUDGET, channel, now)

    def _put_off(self, channel: Channel, now: float) -> float | None:
        """Seconds to wait in place of a local refusal, or None to refuse.

        The throttle and the budget are for floods. A call in a burst that is getting through only waits.
        """
        hopeful = channel.in_flight or channel.last_accept > self._slept
        if not (hopeful and channel.in_burst(self._began) and self._plan_wait(True, now)):
            return None
        self._untried = self._endpoints.copy()
        return max(TICK, self._wake - now)

    def _may_resend(self, reply: Reply, address: Address) -> bool:
        spec = self.spec
        declared = reply.status == 429 and is_under(address, self._rules.destinations.safe_on_429)
        return spec.replayable and (spec.idempotent or reply.untouched or declared)

    def _next_round(self, channel: Channel, refused: bool, now: float) -> bool:
        if (
            self._round >= self._rules.attempts
            or self._is_broken(channel)
            or not self._plan_wait(refused, now)
        ):
            return False
        # A refused call in a burst may wait even if the budget is empty, and pay later: the burst's first
        # retries are refunded when they are accepted, which pays for the rest.
        self._unpaid = not channel.pay(now)
        if self._unpaid and not (
            refused and (channel.in_burst(self._began) or self._may_stand_in_line(channel, now))
        ):
            return False
        self._round += 1
        self._untried = self._endpoints.copy()
        if not refused and len(self._untried) > 1:  # the endpoint that failed is the least promising
            self._untried.sort(key=lambda endpoint: endpoint.not_before)
        return True

    def _plan_wait(self, refused: bool, now: float) -> bool:
        """Set when the next round starts. False if the wait would outlast the deadline or `max_wait`."""
        hint = max(0.0, min((each.not_before for each in self._endpoints if each.tried), default=now) - now)
        room = min(self.spec.deadline - now, self._rules.max_wait - self._waited) - hint
        if room < LEAST_ROOM:
            return False
        self._jitter = jitter(refused, hint, self._jitter, room, self._chance())
        self._waited += hint + self._jitter
        self._slept, self._wake = now, now + hint + self._jitter
        return True

    def _pick(self, now: float) -> tuple[_Endpoint, Channel, Scope] | None:
        """The round's next endpoint to call. The budget bounds retries, and the throttle the rest."""
        while self._untried:
            endpoint = self._untried.pop(0)
            channel = self._channel(endpoint, now)
            scope, vital = channel.scopes.find(self.spec.trail), self.spec.vital
            if now < endpoint.not_before or (now < channel.open_until(scope) and not vital):
                continue
            share, luck = 1.0 if vital else channel.share(scope, now), self.spec.luck
            if (
                endpoint.tried
                or self._place
                or share == 1
                or (self._chance() if luck is None else luck) < share
            ):
                return endpoint, channel, scope
        return None

    def _channel(self, endpoint: _Endpoint, now: float) -> Channel:
        key, spec = endpoint.key, self.spec
        if spec.credential is not None and self._channels.find(_personal(key, spec)):
            key = _personal(key, spec)
        return self._channels.open(key, now)

    def _refuse(self, cause: Cause, channel: Channel, now: float) -> LocalRefusal:
        scope = channel.scopes.find(self.spec.trail)
        model = scope.last_refusal
        if cause is Cause.BREAKER or model is None:
            refusal = Refusal(Reason.OVERLOAD, max(LOCAL_HINT, channel.open_until(scope) - now))
            return self._local(refusal, cause)
        refusal = Refusal(model.reason, (model.retry_after or LOCAL_HINT) * (1 + self._chance() / 2))
        return self._local(refusal, cause, model.status)

    def _local(self, refusal: Refusal, cause: Cause, status: int | None = None) -> LocalRefusal:
        return LocalRefusal(refusal, cause, status, self._untouched, self._endpoints[0].key.destination)


def jitter(refused: bool, hint: float, last: float, room: float, chance: float) -> float:
    """Random seconds to wait on top of the hint.

    `last` is the call's previous jitter, and `room` the most that it could still wait past the hint.
    """
    low, high = AFTER_REFUSAL if refused else AFTER_FAILURE
    high = min(max(high, 3 * last, hint / 2), LONGEST, room / 2)
    low = min(low, high)
    return low + (high - low) * chance
