"""Carries out a call's steps: the clock, the lock and the waiting. Adapters supply a `Carrier`.

The loop is written once, as a coroutine. A blocking carrier never suspends it, so `finish` can run it
in any thread, with no event loop.
"""

from collections.abc import Callable, Coroutine
from typing import Any, Protocol, TypeVar, cast

from spillgate.backoff.breaker import next_serial
from spillgate.backoff.call import Attempt, Call, Errand, LocalRefusal, Rules, calm_channel
from spillgate.backoff.channel import Channel, Channels, Sending
from spillgate.backoff.places import is_under
from spillgate.runtime.calls import CALLS
from spillgate.runtime.chance import chance
from spillgate.runtime.context import RequestContext
from spillgate.runtime.forks import fork_safe_lock
from spillgate.runtime.setbacks import SETBACKS, note_refused_call, note_setback
from spillgate.terms import Heard, Reason, Refused, Reply
from spillgate.wire.replies import ACCEPTED

R = TypeVar("R")

NOTHING = Reply(Heard.NOTHING)


class Carrier(Protocol[R]):
    """One call in some library, whose answers are of type R."""

    async def send(self, attempt: Attempt, time_left: float) -> R: ...

    def read(self, answer: R) -> Reply: ...

    def read_error(self, error: Exception) -> Reply: ...

    async def discard(self, answer: R) -> None: ...

    async def sleep(self, seconds: float) -> None: ...

    def refuse(self, local: LocalRefusal) -> R:
        """Return or raise what the destination's own refusal would look like."""

    def settle(self, ending: R | Exception) -> None:
        """Tell the layers above not to retry."""

    async def fall_back(self, refused: Refused) -> tuple[R] | None:
        """The user's answer in place of a refusal, if there is one."""


class Caller:
    def __init__(self, rules: Rules, clock: Callable[[], float]) -> None:
        self.rules = rules
        self.clock = clock
        self.channels = Channels()
        self.lock = fork_safe_lock()
        with CALLS.lock:
            CALLS.callers.add(self)

    async def run(self, errand: Errand, context: RequestContext, carrier: Carrier[R]) -> R:
        clock, lock, now = self.clock, self.lock, self.clock()
        if (time_left := context.time_left) is not None and not errand.vital:
            errand.deadline = min(errand.deadline, now + time_left)
        with lock:
            calm = calm_channel(errand, self.rules, self.channels, now)
            serial = 0 if calm is None else calm.sent_calmly(now)
        call: Call | None = None  # until there is something to decide
        while True:
            if call is None and calm is not None:
                step = Attempt(errand.address, 1, errand.address.origin, calm.is_guarded)
            else:
                call = call or Call(errand, self.rules, self.channels, chance, now)
                with lock:
                    planned = call.next(now := clock())
                if isinstance(planned, LocalRefusal):
                    return await _refuse(planned, errand, context, carrier)
                if not isinstance(planned, Attempt):
                    await carrier.sleep(planned)
                    continue
                step = planned
            CALLS.count(step.endpoint, "first" if step.number == 1 else "retry")
            failure = None
            try:
                answer = await carrier.send(step, errand.deadline - now)
                reply = carrier.read(answer)
            except Exception as error:
                reply, failure = carrier.read_error(error), error
            except BaseException:
                with lock:
                    (call or self._take_over(errand, calm, serial, now)).cancelled(clock())
                raise
            if (setbacks := SETBACKS.get()) is not None and setbacks.refusals and reply is ACCEPTED:
                note_setback(errand.subject(), None)
            with lock:
                if call is None and calm is not None and calm.calm and reply is ACCEPTED and failure is None:
                    calm.accepted_calmly(now, clock())
                    return answer
                call = call or self._take_over(errand, calm, serial, now)
                again = call.heard(reply, clock())
            if reply.heard is Heard.ACCEPTED and not again and failure is None and not call.settled:
                return answer
            if reply.heard is Heard.REFUSED and is_under(step.address, self.rules.places.shared):
                context.note_call(pushed_back=True)
            if not again:
                return await self._end(call, reply, failure or (answer,), context, carrier)
            if failure is None:
                await carrier.discard(answer)

    def _take_over(self, errand: Errand, channel: Channel | None, serial: int, began: float) -> Call:
        assert channel is not None
        call = Call(errand, self.rules, self.channels, chance, began)
        call.take_over(channel, serial)
        return call

    def hear_late(self, errand: Errand, context: RequestContext, reply: Reply) -> None:
        """For an attempt that was still under way when its call returned, as a stream is."""
        with self.lock:
            now = self.clock()
            channel = self.channels.find(errand.key(errand.address.origin), now)
            channel.hear(reply, Sending(next_serial(), True, now, errand.trail), now, chance())
        shared = reply.heard is Heard.REFUSED and is_under(errand.address, self.rules.places.shared)
        context.note_call(pushed_back=shared, let_down=reply.turned_away)
        _note_end(errand, reply)

    async def _end(
        self,
        call: Call,
        reply: Reply,
        ending: tuple[R] | Exception,
        context: RequestContext,
        carrier: Carrier[R],
    ) -> R:
        """An answer comes in a tuple, since it may be an exception itself, as gRPC's streams are."""
        if reply.turned_away:
            try:
                substitute = await carrier.fall_back(Refused(reply.reason, reply.retry_after))
            except BaseException:
                await _drop(ending, carrier)
                raise
            if substitute:
                await _drop(ending, carrier)
                return substitute[0]
        if call.settled:
            carrier.settle(ending if isinstance(ending, Exception) else ending[0])
        context.note_call(let_down=call.settled or reply.turned_away)
        _note_end(call.errand, reply)
        if isinstance(ending, Exception):
            raise ending
        return ending[0]


def _note_end(errand: Errand, reply: Reply) -> None:
    if SETBACKS.get() is not None and (reply.heard is Heard.REFUSED or reply.reason is Reason.EXPIRED):
        note_refused_call(errand.subject(), reply.reason, reply.retry_after)


async def _refuse(local: LocalRefusal, errand: Errand, context: RequestContext, carrier: Carrier[R]) -> R:
    CALLS.count(local.endpoint, local.cause.value)
    refused = Refused(local.refusal.reason, local.refusal.retry_after, local=True)
    if substitute := await carrier.fall_back(refused):
        return substitute[0]
    context.note_call(let_down=True)
    _note_end(errand, Reply(Heard.REFUSED, retry_after=refused.retry_after, reason=refused.reason))
    return carrier.refuse(local)


async def _drop(ending: tuple[R] | Exception, carrier: Carrier[R]) -> None:
    if not isinstance(ending, Exception):
        await carrier.discard(ending[0])


def finish(call: Coroutine[Any, Any, R]) -> R:
    """Run a call whose carrier blocks."""
    try:
        call.send(None)
    except StopIteration as done:
        return cast(R, done.value)
    call.close()
    raise RuntimeError("a blocking call cannot wait on an event loop")
