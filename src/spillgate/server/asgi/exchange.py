"""An admitted HTTP request's `receive` and `send`, which tell whether it is working or only waiting."""

import asyncio
import sys
from contextlib import suppress
from math import inf
from typing import Protocol

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import STALLED, SUBSCRIPTIONS
from spillgate.runtime.driver import Driver
from spillgate.runtime.refused_calls import escaped_refusal
from spillgate.runtime.serving import Serving
from spillgate.runtime.waiting import wait_for_turn
from spillgate.server.asgi.inbox import Inbox
from spillgate.server.asgi.types import App, Message, Receive, Scope, Send
from spillgate.terms import SERVED, Outcome
from spillgate.wire.promise import REFUSED
from spillgate.wire.refusals import DO_NOT_RETRY, NOT_RELAYED

SWEEP = 0.025  # seconds between checks for requests that are waiting on their caller

SWEEPS_ALLOWED = (
    2  # sweeps that may find a request waiting before it gives up its slot; a body often lags its headers
)
LAST_WORDS = 1.0  # seconds for a subscription's caller to take its end, and for its app to notice
BODIES = ("http.response.body", "http.response.pathsend", "http.response.zerocopysend")
# A key that the proxy sets in a start message when no work began on any upstream.
PROMISED = "spillgate.promised"


class SlowRequest(Protocol):
    def found_waiting(self) -> None: ...


class Stalls:
    """Notices admitted requests that are waiting on their caller.

    A timer for each `send` and `receive` would cost more than the rest of the middleware. Instead an exchange
    is in a set for the length of the call. A sweep can find it there only if the call really had to wait.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.waiting: set[SlowRequest] = set()
        self._loop = loop
        self.armed = False

    def add(self, waiter: SlowRequest) -> None:
        self.waiting.add(waiter)
        if not self.armed:
            self.arm()

    def arm(self) -> None:
        self.armed = True
        self._loop.call_later(SWEEP, self._sweep)

    def _sweep(self) -> None:
        self.armed = False
        for waiter in list(self.waiting):
            self.waiting.discard(waiter)
            waiter.found_waiting()


def without_promise(message: Message) -> Message:
    """Remove `Spillgate-Refused`. It promises that no work began, which is false once the app has run."""
    if message.get(PROMISED):
        return message
    # Only the proxy tells its upstreams whether the caller may know of a refusal's origin.
    unwanted = (REFUSED,) if PROMISED in message else NOT_RELAYED
    return {
        **message,
        "headers": [pair for pair in message.get("headers", ()) if pair[0].lower() not in unwanted],
    }


def _not_to_be_retried(message: Message) -> Message:
    """Add `x-should-retry: false`, unless the app has set that header itself."""
    headers = list(message.get("headers", ()))
    advised = any(name.lower() == DO_NOT_RETRY[0] for name, _ in headers)
    return {**message, "headers": headers if advised else [*headers, DO_NOT_RETRY]}


async def _discard(message: Message) -> None:
    await asyncio.sleep(0)


def promising_nothing(send: Send, serving: Serving | None = None) -> Send:
    """Wrap `send` to remove `Spillgate-Refused`, for an app that runs without an `Exchange`."""

    async def forward(message: Message) -> None:
        if serving is not None and message["type"] == "websocket.accept":
            serving.lift_deadline()
        await send(without_promise(message) if message["type"].endswith("response.start") else message)

    return forward


class Exchange:
    """Wraps one request's `receive` and `send`, to note its outcome and free its slot while it stalls."""

    # Every request has one, so what seldom changes is left to the class.
    answering = answered = _body_read = False
    withheld: list[Message] | None = None  # a 500 held back, in case the app raises and a refusal replaces it
    _strikes = 0  # sweeps that have found this request waiting
    _waits = 0  # calls now waiting on the caller; one task may read while another sends
    _outcome = SERVED  # as the status tells it, once the answer is complete
    _unread: Message | None = None
    _lane: str | None = None  # the idle lane that it has moved to

    def __init__(
        self,
        driver: Driver,
        stalls: Stalls,
        permit: Permit | None,
        serving: Serving,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        """`permit` is None for a request on a calm route's pass, which takes one only when needed."""
        self._driver = driver
        self._stalls = stalls
        self._held = permit
        self._serving = serving
        self._scope = scope
        self._receive = receive
        self._send = send

    @property
    def _permit(self) -> Permit:
        permit = self._held = self._held or self._serving.permit
        assert permit is not None
        return permit

    async def receive(self) -> Message:
        if self._body_read:  # this waits for a disconnect, beside the work
            message = await self._receive()
        else:
            message = self._unread or await self._read_body()
            if self._lane is STALLED and message["type"] == "http.request" and not self._waits:
                self._unread = message  # kept for the next call, should this one be cancelled
                await self._resume()
            self._unread = None
            self._body_read = not message.get("more_body")
        if message["type"] == "http.disconnect" and not self.answered:
            self.abandon()
            self._force_back()
        return message

    async def _read_body(self) -> Message:
        self._stalls.add(self)
        self._waits += 1
        try:
            return await self._receive()
        except BaseException:
            self._force_back()
            raise
        finally:
            self._waits -= 1
            if not self._waits:
                self._stalls.waiting.discard(self)

    async def send(self, message: Message) -> None:
        kind, permit = message["type"], self._held
        if self.withheld:
            self.withheld.append(message)
            return None
        if kind == "http.response.start":
            if message["status"] >= 400:
                if message["status"] == 500 and self.withheld is None and self._for_a_refusal():
                    self.withheld = [message]
                    return None
                message = self._note_error(message)
            self.answering = True
            if self._serving.request.deadline != inf:
                self._serving.note_answer()
            if type(message.get("headers")) is not list:  # any iterable is allowed, and we read it first
                message = without_promise(message)
            for name, value in message["headers"]:
                if (name := name.lower()) == b"content-length":  # it is whole already, however it is sent
                    self._serving.awaits_piece = False
                elif name == b"content-type":
                    if value[:17].lower() == b"text/event-stream" and self._scope["method"] == "GET":
                        self._subscribe()
                elif name in NOT_RELAYED:
                    message = without_promise(message)
            if permit is not None and permit.request.lane == SUBSCRIPTIONS:
                self._stays_open()
        elif message.get("more_body"):
            self._held = self._permit
            self._serving.note_piece(message.get("body", b""))
        elif kind in BODIES:
            self.answered = True
            self._serving.end()
            if permit is not None:
                permit.outcome = self._outcome
        if self._held is None:
            return await self._send(message)  # a calm route can spare the slot, should this stall
        stalls = self._stalls
        stalls.waiting.add(self)
        if not stalls.armed:
            stalls.arm()
        self._waits += 1
        try:
            await self._send(message)
        except BaseException:
            self._force_back()
            raise
        finally:
            self._waits -= 1
            if not self._waits:
                stalls.waiting.discard(self)
        if self._lane is STALLED and not self._waits:
            await self._resume()
        return None

    def _for_a_refusal(self) -> bool:
        """Whether the app is sending a 500 because a refusal escaped from its handler.

        A framework that we wrap sends its 500 while it handles the error, and then raises the error again.
        """
        return escaped_refusal(sys.exception(), self._permit.met_refusal) is not None

    async def flush(self) -> None:
        """Send the withheld messages after all, since no refusal replaces them."""
        messages, self.withheld = self.withheld or [], []
        for message in messages:
            await self.send(message)

    def _note_error(self, start: Message) -> Message:
        was_retried = self._serving.note_error_status(start["status"])
        self._outcome = self._permit.outcome
        return _not_to_be_retried(start) if was_retried else start

    def abandon(self) -> None:
        self._permit.outcome = Outcome.ABANDONED

    def hung_up(self) -> None:
        if not self.answered:  # servers also report a disconnect once the answer is complete
            self._permit.hang_up()

    def found_waiting(self) -> None:
        if self._lane is None:
            self._strikes += 1
            if self._strikes < SWEEPS_ALLOWED or not self._move(STALLED):
                self._stalls.add(self)

    def _stays_open(self) -> None:
        self._serving.lift_deadline()
        self._driver.subscriptions.add(self)

    async def end(self) -> None:
        """End a subscription cleanly. Its app hears of a hang-up, and is cancelled if it goes on."""
        if not self.answered:
            send, self._send, self.answered = self._send, _discard, True
            with suppress(OSError, RuntimeError, TimeoutError):
                await asyncio.wait_for(send({"type": "http.response.body"}), LAST_WORDS)
        if isinstance(task := self._serving.owner, asyncio.Task):
            await asyncio.wait([task], timeout=LAST_WORDS)
            task.cancel()

    def _subscribe(self) -> None:
        self._stays_open()
        if self._permit.sharers:  # as when it reports on work that it has detached
            self._lane = SUBSCRIPTIONS
            self._serving.leave_slot()
        else:
            self._move(SUBSCRIPTIONS)

    def _move(self, lane: str) -> bool:
        moved = self._driver.move(self._permit, lane)
        if moved:
            self._lane = lane
        return moved

    async def _resume(self) -> None:
        self._lane = None
        answer = self._driver.resume(self._permit)
        if isinstance(answer, Ticket):
            try:
                await wait_for_turn(self._driver, answer)
            except BaseException:
                if answer.answer is None:
                    self._lane = STALLED
                raise

    def _force_back(self) -> None:
        """Move a stalled request back to its lane with no queueing, as the app is already at work."""
        if self._lane is STALLED and self._move(self._permit.request.lane):
            self._lane = None


async def run_until_useless(
    app: App, scope: Scope, exchange: Exchange, inbox: Inbox | None, time_left: float | None
) -> bool:
    """Run the app. True if it was cancelled, because its caller hung up or its time ran out."""
    loop = asyncio.get_running_loop()
    limit = asyncio.timeout(None)

    def stop() -> None:
        if not exchange.answered and not limit.expired():  # background tasks run on
            limit.reschedule(loop.time())

    timer = None if time_left is None else loop.call_later(time_left, stop)
    try:
        async with limit:
            if inbox is not None:
                inbox.listen(stop)
            await app(scope, exchange.receive, exchange.send)
    except TimeoutError:
        if not limit.expired():
            raise
        return True
    finally:
        if timer is not None:
            timer.cancel()
        if inbox is not None:
            inbox.listen(None)
    return False
