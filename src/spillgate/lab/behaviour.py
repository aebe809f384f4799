"""What a caller does when it is refused, in the simulator and in the load tester alike."""

from collections.abc import Callable
from enum import StrEnum
from typing import Protocol

from spillgate.backoff.call import Attempt, Call, CallSpec, LocalRefusal, RetryRules
from spillgate.backoff.channel import Channels
from spillgate.backoff.destinations import Address
from spillgate.terms import Criticality, Heard, Reply

MOST_ATTEMPTS = 10  # of a patient or hammering caller
NO_HINT = 1.0  # seconds that a patient caller waits after a refusal with no Retry-After

_SERVER = Address("server")


class Behaviour(StrEnum):
    ONCE = "once"  # never retries
    PATIENT = "patient"  # retries when Retry-After has passed
    HAMMERING = "hammering"  # retries at once
    SPILLGATE = "spillgate"  # our own client, with its defaults


class Course(Protocol):
    """Decides whether and when one request is sent again. `backoff.call.Call` documents the methods."""

    def next(self, now: float) -> Attempt | float | LocalRefusal: ...

    def heard(self, reply: Reply, now: float) -> bool: ...


class _Naive:
    """A patient or hammering caller. It retries refusals, with no retry budget and no throttle."""

    def __init__(self, patient: bool, deadline: float) -> None:
        self._patient = patient
        self._deadline = deadline
        self._attempts = 0
        self._wait = 0.0

    def next(self, now: float) -> Attempt | float:
        wait, self._wait = self._wait, 0.0
        if wait:
            return wait
        self._attempts += 1
        return Attempt(_SERVER, self._attempts)

    def heard(self, reply: Reply, now: float) -> bool:
        if self._patient:
            self._wait = NO_HINT if reply.retry_after is None else reply.retry_after
        in_time = now + self._wait < self._deadline
        return reply.heard is Heard.REFUSED and self._attempts < MOST_ATTEMPTS and in_time


class Callers:
    """The callers of one stream.

    With `Behaviour.SPILLGATE` they act as one client, so they share its retry budget and its throttle.
    """

    def __init__(self, behaviour: Behaviour, idempotent: bool, chance: Callable[[], float]) -> None:
        self._behaviour = behaviour
        self._idempotent = idempotent
        self._chance = chance
        self._rules, self._channels = RetryRules(), Channels()

    def begin(self, tier: Criticality, deadline: float, now: float) -> Course:
        if self._behaviour is not Behaviour.SPILLGATE:
            return _Naive(self._behaviour is Behaviour.PATIENT, deadline)
        spec = CallSpec(_SERVER, self._idempotent, criticality=tier, deadline=deadline)
        return Call(spec, self._rules, self._channels, self._chance, now)
