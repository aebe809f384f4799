"""Carries out a call's steps: the clock, the lock and the waiting. Adapters supply a `Sender`.

The loop is written once, as a coroutine. A blocking sender never suspends it, so `finish` can run it
in any thread, with no event loop.
"""

import asyncio
import sys
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Coroutine, Hashable
from typing import Any, Generic, TypeVar, cast
from weakref import WeakSet

from spillgate.backoff.breaker import next_serial
from spillgate.backoff.call import Attempt, Call, CallSpec, LocalRefusal, RetryRules, calm_channel
from spillgate.backoff.channel import MAX_CHANNELS, Channel, Channels, Sending
from spillgate.backoff.destinations import is_under
from spillgate.runtime.context import RequestContext
from spillgate.runtime.refused_calls import REFUSED_CALLS, note_last_refusal, note_refused_call
from spillgate.system import spans
from spillgate.system.chance import chance
from spillgate.system.threads import fork_safe_lock
from spillgate.terms import Heard, Reason, Refused, Reply
from spillgate.wire.replies import ACCEPTED, as_name, where_it_began

R = TypeVar("R")

NOTHING = Reply(Heard.NOTHING)

MOST_DESTINATIONS = 50  # counted by name in metrics; any more are counted together as OTHERS
OTHERS = "(other)"


class Sender(ABC, Generic[R]):
    """What an HTTP or RPC library's adapter supplies to make one call. R is the type of its answers."""

    blocking_sleep: Callable[[float], object] | None = None  # None for a sender that awaits

    @abstractmethod
    async def send(self, attempt: Attempt, time_left: float) -> R: ...

    @abstractmethod
    def read(self, answer: R) -> Reply: ...

    @abstractmethod
    def refuse(self, local: LocalRefusal) -> R:
        """Return or raise what the destination's own refusal would look like."""

    def read_error(self, error: Exception) -> Reply:
        return NOTHING

    async def discard(self, answer: R) -> None:
        """Free an answer that the caller will not get."""

    async def sleep(self, seconds: float) -> None:
        if self.blocking_sleep is None:
            await asyncio.sleep(seconds)
        else:
            self.blocking_sleep(seconds)

    def forbid_retries(self, ending: R | Exception) -> None:
        """Tell the layers above not to retry."""

    async def fall_back(self, refused: Refused) -> tuple[R] | None:
        """The user's answer in place of a refusal, if there is one."""
        return None


class Caller:
    def __init__(self, rules: RetryRules, clock: Callable[[], float]) -> None:
        self.rules = rules
        self.clock = clock
        self.channels = Channels()
        self.breaking: set[Hashable] = set()  # endpoints, each with a subject whose last body broke off
        self.lock = fork_safe_lock()
        with CALLS.lock:
            CALLS.callers.add(self)

    def run(self, spec: CallSpec, context: RequestContext, sender: Sender[R]) -> Coroutine[Any, Any, R]:
        call = self._run(spec, context, sender)
        return spans.in_a_span(call, spec.address.origin) if spans.SDK in sys.modules else call

    async def _run(self, spec: CallSpec, context: RequestContext, sender: Sender[R]) -> R:
        clock, lock, now = self.clock, self.lock, self.clock()
        if (time_left := context.time_left) is not None and not spec.vital:
            spec.deadline = min(spec.deadline, now + time_left)
        with lock:
            calm = calm_channel(spec, self.rules, self.channels, now)
            serial = 0 if calm is None else calm.sent_calmly(now)
        call: Call | None = None  # not made while a calm channel's first attempt may simply succeed
        while True:
            if call is None and calm is not None:
                step = Attempt(spec.address, 1, spec.address.origin, calm.is_guarded)
            else:
                call = call or Call(spec, self.rules, self.channels, chance, now)
                with lock:
                    planned = call.next(now := clock())
                if isinstance(planned, LocalRefusal):
                    return await _refuse(planned, spec, context, sender)
                if not isinstance(planned, Attempt):
                    if call.is_backing_off(now):
                        context.note_backoff()
                    await sender.sleep(planned)
                    continue
                step = planned
            CALLS.count(step.endpoint, "first" if step.number == 1 else "retry")
            failure = None
            try:
                answer = await sender.send(step, spec.deadline - now)
                reply = sender.read(answer)
            except Exception as error:
                reply, failure = sender.read_error(error), error
            except BaseException:
                with lock:
                    (call or self._take_over(spec, calm, serial, now)).cancelled(clock())
                raise
            if reply is ACCEPTED and (refused_calls := REFUSED_CALLS.get()) and refused_calls.refusals:
                note_last_refusal(spec.subject(), None)
            with lock:
                if call is None and calm is not None and calm.calm and reply is ACCEPTED and failure is None:
                    calm.accepted_calmly(now, clock())
                    return answer
                call = call or self._take_over(spec, calm, serial, now)
                again = call.heard(reply, clock())
            spans.note_attempt(step.number, step.endpoint, reply)
            if reply.heard is Heard.ACCEPTED and not again and failure is None and not call.retried_here:
                return answer
            if reply.heard is Heard.REFUSED and is_under(step.address, self.rules.destinations.shared):
                context.note_call(pushed_back=True)
            if not again:
                if reply.heard is Heard.REFUSED:
                    context.note_call(origin=(origin := where_it_began(reply, step.endpoint)))
                    spans.note_refused_call(origin)
                return await self._end(call, reply, failure or (answer,), context, sender)
            if failure is None:
                await sender.discard(answer)

    def _take_over(self, spec: CallSpec, channel: Channel | None, serial: int, began: float) -> Call:
        assert channel is not None
        call = Call(spec, self.rules, self.channels, chance, began)
        call.take_over(channel, serial)
        return call

    def hear_late(self, spec: CallSpec, context: RequestContext, reply: Reply) -> None:
        """Report the end of an attempt that was still under way when its call returned, such as a stream."""
        self._hear(spec, spec.address.origin, reply)
        shared = reply.heard is Heard.REFUSED and is_under(spec.address, self.rules.destinations.shared)
        context.note_call(pushed_back=shared, met_refusal=reply.turned_away)
        _note_end(spec, reply)

    def hear_body_end(self, spec: CallSpec, endpoint: str, is_broken: bool) -> None:
        if len(self.breaking) >= MAX_CHANNELS:
            self.breaking.clear()
        (self.breaking.add if is_broken else self.breaking.discard)((endpoint, spec.subject()))
        self._hear(spec, endpoint, Reply(Heard.FAILED) if is_broken else ACCEPTED)

    def _hear(self, spec: CallSpec, endpoint: str, reply: Reply) -> None:
        with self.lock:
            channel = self.channels.open(spec.key(endpoint), now := self.clock())
            channel.hear(reply, Sending(next_serial(), True, now, spec.trail), now, chance())

    async def _end(
        self,
        call: Call,
        reply: Reply,
        ending: tuple[R] | Exception,
        context: RequestContext,
        sender: Sender[R],
    ) -> R:
        """End a call: return the fallback's answer or the last answer, or raise the last error.

        An answer in `ending` is wrapped in a tuple, since it may itself be an exception, as gRPC's streams
        are.
        """
        if reply.turned_away:
            try:
                substitute = await sender.fall_back(Refused(reply.reason, reply.retry_after))
            except BaseException:
                await _drop(ending, sender)
                raise
            if substitute:
                await _drop(ending, sender)
                return substitute[0]
        if call.retried_here:
            sender.forbid_retries(ending if isinstance(ending, Exception) else ending[0])
        context.note_call(met_refusal=call.retried_here or reply.turned_away)
        _note_end(call.spec, reply)
        if isinstance(ending, Exception):
            raise ending
        return ending[0]


def _note_end(spec: CallSpec, reply: Reply) -> None:
    if REFUSED_CALLS.get() is not None and (reply.heard is Heard.REFUSED or reply.reason is Reason.EXPIRED):
        note_refused_call(spec.subject(), reply.reason, reply.retry_after)


async def _refuse(local: LocalRefusal, spec: CallSpec, context: RequestContext, sender: Sender[R]) -> R:
    CALLS.count(local.endpoint, local.cause.value)
    spans.note_refused_call(origin := as_name(local.endpoint), local.cause.value)
    refused = Refused(local.refusal.reason, local.refusal.retry_after, local=True)
    if substitute := await sender.fall_back(refused):
        return substitute[0]
    context.note_call(met_refusal=True, origin=origin)
    _note_end(spec, Reply(Heard.REFUSED, retry_after=refused.retry_after, reason=refused.reason))
    return sender.refuse(local)


async def _drop(ending: tuple[R] | Exception, sender: Sender[R]) -> None:
    if not isinstance(ending, Exception):
        await sender.discard(ending[0])


def finish(call: Coroutine[Any, Any, R]) -> R:
    """Run a call's coroutine to its end, with no event loop. Its sender must block and never suspend."""
    try:
        call.send(None)
    except StopIteration as done:
        return cast(R, done.value)
    call.close()
    raise RuntimeError("a blocking call cannot wait on an event loop")


class CallCounts:
    """Counts of all the calls in this process, which outlive the clients that made them."""

    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self.callers: WeakSet[Caller] = WeakSet()
        self._counts: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._named: set[str] = set()

    def label(self, destination: str) -> str:
        return destination if destination in self._named else OTHERS

    def count(self, destination: str, what: str) -> None:
        with self.lock:
            if destination not in self._named:
                if len(self._named) < MOST_DESTINATIONS:
                    self._named.add(destination)
                destination = self.label(destination)
            self._counts[destination, what] += 1

    def copy(self) -> dict[tuple[str, str], int]:
        with self.lock:
            return self._counts.copy()


CALLS = CallCounts()


def live_callers() -> "list[Caller]":
    with CALLS.lock:
        return list(CALLS.callers)
