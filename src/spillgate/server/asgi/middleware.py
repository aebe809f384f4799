"""`ShedMiddleware`: pure ASGI, for any framework on an asyncio server."""

import asyncio
import inspect
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import TypedDict, Unpack

from spillgate.admission.request import Permit, Request, Ticket
from spillgate.runtime.context import CURRENT, RequestContext
from spillgate.runtime.guard import outcome_of
from spillgate.runtime.log import Hook
from spillgate.runtime.options import require
from spillgate.runtime.pacer import Pacer
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.answers import fail_startup, send_answer
from spillgate.server.asgi.classifier import Classifier, Rules
from spillgate.server.asgi.exchange import Exchange, without_promise
from spillgate.server.asgi.inbox import Inbox
from spillgate.server.asgi.stalls import Stalls
from spillgate.server.asgi.types import App, Message, Receive, Scope, Send, expects_continue
from spillgate.server.trust import apply_claims
from spillgate.terms import Outcome, Reason, Refusal
from spillgate.wire.claims import read_claims
from spillgate.wire.refusals import OVERLOAD_STATUSES, RefusalWriter

LISTEN_AFTER = 0.05  # seconds parked before listening for a hang-up is worth a task


class _NoMore(TypedDict):
    """Unknown options are taken in only to be reported; type checkers still flag them."""


class ShedMiddleware:
    """Sheds overload in front of an ASGI app: `app.add_middleware(ShedMiddleware)`.

    Args:
        shedder: For a fixed limit or other options, or to read its `snapshot()`.
        rules: Criticality, lane or exemption: by patterns such as "POST /orders/*", or a function of the scope.
        trust: Whether callers' headers may raise their tier and be passed on; or a function of the scope.
        status: 503 or 429, for overload.
        cancel: Cancel a handler when its caller hangs up or a trusted deadline passes, even mid-write.
    """

    def __init__(
        self,
        app: App,
        *,
        shedder: Shedder | None = None,
        rules: Rules | None = None,
        trust: bool | Callable[[Scope], bool] = False,
        status: int = 503,
        cancel: bool = False,
        **unknown: Unpack[_NoMore],
    ) -> None:
        self.app = app
        self._mistake: Exception | None = None
        try:
            _check(shedder, trust, status, cancel, unknown)
            self._classifier = Classifier(app, rules)
            self.shedder = shedder or Shedder()
        except (TypeError, ValueError) as mistake:
            # Starlette builds its middleware inside the lifespan call, and servers take an exception there
            # to mean "no lifespan" and carry on. Only a failed start-up stops them.
            if not any(frame.function == "build_middleware_stack" for frame in inspect.stack(0)):
                raise
            self._mistake = mistake
            return
        self._driver = self.shedder.driver
        self._trust = Hook("trust", trust, False) if callable(trust) else lambda scope: trust
        self._writer = RefusalWriter(status)
        self._off = self.shedder.mode == "off"
        self._cancel = cancel and self.shedder.mode == "enforce"
        self._paced = self.shedder.mode == "enforce" and self.shedder.policy.max_wait != 0
        self._loops: dict[asyncio.AbstractEventLoop, tuple[Pacer, Stalls]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._mistake is not None:
            return await fail_startup(scope, receive, send, self._mistake)
        if self._off or scope["type"] not in ("http", "websocket"):
            return await self.app(scope, receive, send)
        kind = self._classifier.classify(scope)
        driver, http = self._driver, scope["type"] == "http"
        context = RequestContext(driver, kind.criticality)
        if kind.exempt is not None and kind.exempt(scope):
            return await self._pass(context, scope, receive, send)

        now = driver.clock()
        request = Request(kind.route, kind.criticality, kind.lane)
        if claims := read_claims(scope["headers"]):
            driver.malformed_headers += claims.malformed
            apply_claims(claims, self._trust(scope), request, context, now, time.time())
        loop = asyncio.get_running_loop()
        pacer, stalls = self._loops.get(loop) or self._adopt(loop)
        answer: Permit | Ticket | Refusal | None
        answer = driver.offer(request, now, http and self._paced and pacer.must_park(now))
        inbox = None
        try:
            if isinstance(answer, Ticket):
                inbox = Inbox(receive)
                answer = await self._queue(answer, inbox, scope)
                receive = inbox.receive
            if isinstance(answer, Refusal):
                attempt_id = claims.attempt_id if claims else None
                return await send_answer(scope, send, *self._writer.write(answer, attempt_id))
            if answer is None:
                return None
            permit = answer
            token = CURRENT.set(context.holding(permit, asyncio.current_task(loop)))
            try:
                if not http:
                    return await self.app(scope, receive, send)
                if (permit.watched or self._cancel) and not expects_continue(scope):
                    inbox = inbox or Inbox(receive)
                    inbox.listen(partial(driver.call, driver.gate.hung_up, permit))
                    receive = inbox.receive
                exchange = Exchange(driver, stalls, permit, context, scope["method"] == "GET", receive, send)
                if self._cancel:
                    return await self._run_until_useless(scope, exchange, context, permit, inbox)
                await self.app(scope, exchange.receive, exchange.send)
                if exchange.answered and permit.outcome is Outcome.ABANDONED:
                    permit.outcome = Outcome.SERVED
            except BaseException as error:
                permit.outcome = outcome_of(error)
                raise
            finally:
                context.end()
                driver.release(permit)
                with suppress(ValueError):  # closed by the garbage collector, in another context
                    CURRENT.reset(token)
        finally:
            if inbox is not None:
                inbox.close()

    def _adopt(self, loop: asyncio.AbstractEventLoop) -> tuple[Pacer, Stalls]:
        self._loops = {known: parts for known, parts in self._loops.items() if not known.is_closed()}
        return self._loops.setdefault(loop, (Pacer(self._driver, loop), Stalls(loop)))

    async def _pass(self, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        async def forward(message: Message) -> None:
            await send(without_promise(message) if message["type"] == "http.response.start" else message)

        token = CURRENT.set(context)
        try:
            await self.app(scope, receive, forward)
        finally:
            context.end()
            CURRENT.reset(token)

    async def _queue(self, ticket: Ticket, inbox: Inbox, scope: Scope) -> Permit | Refusal | None:
        """None when the caller hung up while it waited."""
        driver = self._driver

        def listen() -> None:
            # Reading would tell such a caller to send its body.
            if not expects_continue(scope):
                inbox.listen(partial(driver.withdraw, ticket))

        delay = LISTEN_AFTER if ticket.route is driver.gate.parking else 0
        timer = asyncio.get_running_loop().call_later(delay, listen)
        try:
            answer = await driver.wait(ticket)
        finally:
            timer.cancel()
        inbox.listen(None)
        return None if inbox.gone else answer

    async def _run_until_useless(
        self, scope: Scope, exchange: Exchange, context: RequestContext, permit: Permit, inbox: Inbox | None
    ) -> None:
        loop = asyncio.get_running_loop()
        limit = asyncio.timeout(None)

        def stop() -> None:
            if not exchange.answered and not limit.expired():  # background tasks run on
                limit.reschedule(loop.time())

        timer = None if context.time_left is None else loop.call_later(context.time_left, stop)
        try:
            async with limit:
                if inbox is not None:
                    inbox.listen(stop)
                await self.app(scope, exchange.receive, exchange.send)
        except TimeoutError:
            if not limit.expired():
                raise
            permit.outcome = Outcome.ABANDONED
            if not exchange.answering:
                await send_answer(
                    scope, exchange.send, *self._writer.write_unfinished(Refusal(Reason.EXPIRED))
                )
        finally:
            if timer is not None:
                timer.cancel()
            if inbox is not None:
                inbox.listen(None)


def _check(
    shedder: object, trust: object, status: object, cancel: object, unknown: Mapping[str, object]
) -> None:
    for name, value in unknown.items():
        belongs = name in inspect.signature(Shedder).parameters
        advice = f"pass shedder=Shedder({name}={value!r})" if belongs else f"its options are {_OPTIONS}"
        raise TypeError(f"ShedMiddleware has no option {name}={value!r}; {advice}")
    require(shedder is None or isinstance(shedder, Shedder), "shedder", "a Shedder", shedder)
    plain = callable(trust) and not inspect.iscoroutinefunction(trust)
    require(isinstance(trust, bool) or plain, "trust", "True, False or a plain function of the scope", trust)
    require(status in OVERLOAD_STATUSES, "status", "503 or 429", status)
    require(isinstance(cancel, bool), "cancel", "True or False", cancel)


_OPTIONS = "shedder, rules, trust, status and cancel"
