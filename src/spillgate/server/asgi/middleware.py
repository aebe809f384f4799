"""`ShedMiddleware`: pure ASGI, for any framework on an asyncio server."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import TypedDict, Unpack

from spillgate.admission.request import Permit, Request, Ticket
from spillgate.runtime.context import CURRENT, RequestContext
from spillgate.runtime.guard import outcome_of
from spillgate.runtime.log import Hook
from spillgate.runtime.pacer import Pacer
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.answers import send_answer
from spillgate.server.asgi.cancelling import run_until_useless
from spillgate.server.asgi.classifier import Classifier, Rules
from spillgate.server.asgi.exchange import Exchange, promising_nothing
from spillgate.server.asgi.inbox import Inbox
from spillgate.server.asgi.stalls import Stalls
from spillgate.server.asgi.startup import built_by_starlette, check_options, fail_startup
from spillgate.server.asgi.types import App, Receive, Scope, Send, expects_continue
from spillgate.server.trust import apply_claims
from spillgate.terms import Reason, Refusal
from spillgate.wire.claims import read_claims
from spillgate.wire.refusals import RefusalWriter

LISTEN_AFTER = 0.05  # seconds parked before listening for a hang-up is worth a task
EXPIRED = Refusal(Reason.EXPIRED)


class _NoMore(TypedDict):
    """Unknown options are taken in only to be reported; type checkers still flag them."""


class ShedMiddleware:
    """Sheds overload in front of an ASGI app: `app.add_middleware(ShedMiddleware)`.

    Args:
        shedder: For a fixed limit or other options, or to read its `snapshot()`.
        rules: Criticality, lane or exemption: by patterns such as "POST /orders/*", or by a function.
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
            check_options(shedder, trust, status, cancel, unknown)
            self._classifier = Classifier(app, rules)
            self.shedder = shedder or Shedder()
        except (TypeError, ValueError) as mistake:
            if not built_by_starlette():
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

        loop = asyncio.get_running_loop()
        task, outer = asyncio.current_task(loop), CURRENT.get(None)
        if outer is not None and outer.held_permit(driver, kind.own_lane, task):
            return await self.app(scope, receive, send)  # a mounted app that shares its parent's shedder

        now = driver.clock()
        request = Request(kind.route, kind.criticality, kind.lane)
        if claims := read_claims(scope["headers"]):
            driver.malformed_headers += claims.malformed
            apply_claims(claims, self._trust(scope), request, context, now, time.time())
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
            token = CURRENT.set(context.holding(permit, task))
            try:
                if not http:
                    return await self.app(scope, receive, promising_nothing(send))
                listening = (permit.watched or self._cancel) and not expects_continue(scope)
                if listening:
                    inbox = inbox or Inbox(receive)
                    receive = inbox.receive
                exchange = Exchange(driver, stalls, permit, context, scope["method"] == "GET", receive, send)
                await self._serve(scope, send, exchange, inbox if listening else None, context)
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

    async def _serve(
        self, scope: Scope, send: Send, exchange: Exchange, inbox: Inbox | None, context: RequestContext
    ) -> None:
        """Run the app. With an inbox, listen meanwhile for the caller to hang up."""
        if not self._cancel:
            if inbox is not None:
                inbox.listen(exchange.hung_up)
            await self.app(scope, exchange.receive, exchange.send)
        elif await run_until_useless(self.app, scope, exchange, inbox, context.time_left):
            exchange.abandon()
            if not exchange.answering and not (inbox and inbox.gone):
                await send_answer(scope, send, *self._writer.write_unfinished(EXPIRED))

    def _adopt(self, loop: asyncio.AbstractEventLoop) -> tuple[Pacer, Stalls]:
        self._loops = {known: parts for known, parts in self._loops.items() if not known.is_closed()}
        return self._loops.setdefault(loop, (Pacer(self._driver, loop), Stalls(loop)))

    async def _pass(self, context: RequestContext, scope: Scope, receive: Receive, send: Send) -> None:
        token = CURRENT.set(context)
        try:
            await self.app(scope, receive, promising_nothing(send))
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
