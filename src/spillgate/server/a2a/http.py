"""A refusal over JSON-RPC or REST. The SDK would answer 200 or 500, so an ASGI layer answers in its place."""

import logging
from collections.abc import Callable
from contextvars import ContextVar
from typing import NoReturn

from a2a.server.context import ServerCallContext
from a2a.utils.errors import A2AError

from spillgate.admission.lane import Permit
from spillgate.admission.request import Request
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import admit
from spillgate.server.agents import agent_behind, is_guarded
from spillgate.server.asgi.answers import send_answer
from spillgate.server.asgi.exchange import without_promise
from spillgate.server.asgi.inbox import Inbox
from spillgate.server.asgi.types import App, Message, Receive, Scope, Send
from spillgate.server.asgi.waiting import MOST_BUFFERED
from spillgate.server.http.headers import body_length
from spillgate.terms import Refusal
from spillgate.wire.a2a import rest_error, rpc_error
from spillgate.wire.claims import Claims, read_claims
from spillgate.wire.refusals import RefusalWriter, with_body

_WRITER = RefusalWriter(429)


class _Answered(A2AError):
    """Unwinds the SDK's handler. The caller has had its refusal."""


class HttpCall:
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.inbox = Inbox(receive)
        self.refused = False
        self.scope = scope
        self._send = send
        self._claimed = self._decided = self._answered = False
        self._start: Message | None = None

    def claim(self, context: ServerCallContext) -> bool:
        """True for the request's own call, and not for one that an executor or an ordinary route makes."""
        if self._claimed or not (self._is_the_agents or "headers" in context.state):
            return False
        self._claimed = True
        return True

    @property
    def _is_the_agents(self) -> bool:
        """Whether the SDK's own endpoint serves the request, so that no code of the app's has run before."""
        return is_guarded(agent_behind(self.scope.get("endpoint")))

    def claims(self) -> Claims | None:
        return read_claims(self.scope["headers"])

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        answer = await admit(driver, request, paced, self)
        self._decided = isinstance(answer, Permit)
        return answer

    def body_size(self) -> int:
        """The SDK has read the whole body by the time that the call waits."""
        length = body_length(self.scope)
        return MOST_BUFFERED if length is None else length

    def listen(self, on_gone: Callable[[], None] | None) -> None:
        self.inbox.listen(on_gone)

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        self.inbox.listen(lambda: None if self._answered else callback())

    async def refuse(
        self, refusal: Refusal, attempt_id: bytes | None, context: ServerCallContext
    ) -> NoReturn:
        self.refused = True
        if self._is_the_agents:
            status, headers, _ = _WRITER.write(refusal, attempt_id)
        else:
            status, headers, _ = _WRITER.write_unfinished(refusal)
        is_rpc = "request_id" in context.state
        body = rpc_error(refusal, context.state["request_id"]) if is_rpc else rest_error(refusal, status)
        await send_answer(self.scope, self._send, status, with_body(headers, b"application/json", body), body)
        raise _Answered

    async def send(self, message: Message) -> None:
        if self.refused:
            return
        if message["type"] == "http.response.start":
            message = without_promise(message)
            # Protocol 0.3 starts its stream before it calls the handler.
            if not self._claimed and self._is_the_agents:
                self._start = message
                return
        elif self._start is not None:
            if not self._decided and message.get("body", b"").startswith(b":"):  # a ping, while it is queued
                return
            start, self._start = self._start, None
            await self._send(start)
        self._answered = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)


EXCHANGE: ContextVar[HttpCall] = ContextVar("spillgate.a2a")


class RefusalLayer:
    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        call = HttpCall(scope, receive, send)
        token = EXCHANGE.set(call)
        try:
            await self.app(scope, call.inbox.receive, call.send)
        finally:
            call.inbox.close()
            EXCHANGE.reset(token)
        return None


def hush_refusals() -> None:
    """The SDK logs each error that it answers, which under overload would be a flood of its own."""
    for name in ("a2a.server.routes.jsonrpc_dispatcher", "a2a.utils.error_handlers"):
        logging.getLogger(name).addFilter(_is_no_refusal)


def _is_no_refusal(record: logging.LogRecord) -> bool:
    call = EXCHANGE.get(None)
    return call is None or not call.refused
