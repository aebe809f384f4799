"""A2A's HTTP bindings, JSON-RPC and REST.

A framework would turn a refusal into a 200 or a 500, so an ASGI layer sends the refusal instead.
"""

import logging
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any, NoReturn

from spillgate.admission.lane import Permit
from spillgate.admission.request import Request
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import admit
from spillgate.server.a2a.bindings import Binding
from spillgate.server.agents import agent_behind, is_guarded
from spillgate.server.asgi.answers import reporting_load, send_answer
from spillgate.server.asgi.exchange import without_promise
from spillgate.server.asgi.inbox import MOST_BUFFERED, Inbox
from spillgate.server.asgi.types import App, Message, Receive, Scope, Send
from spillgate.server.http.headers import body_length
from spillgate.terms import Refusal
from spillgate.wire.a2a import rest_error, rpc_error
from spillgate.wire.claims import Claims, read_claims
from spillgate.wire.refusals import RefusalWriter, with_body
from spillgate.wire.streams import object_in

_WRITER = RefusalWriter(429)
_CALL = "spillgate.a2a"  # the key of a request's `HttpBinding` in its scope


class _Answered(Exception):
    """Unwinds the framework's handler. The caller has had its refusal."""


class HttpBinding(Binding):
    def __init__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self.inbox = Inbox(receive)
        self.refused = False
        self.scope = scope
        self._send = send
        self._claimed = self._decided = self._answered = False
        self._start: Message | None = None
        self._body: list[bytes] = []  # until the call is admitted
        self.handed_on = False  # to the layer of a router further in

    async def receive(self) -> Message:
        message = await self.inbox.receive()
        if not (self._claimed or self.handed_on) and self.is_the_agents:
            self._body.append(message.get("body", b""))
        return message

    def parsed_body(self) -> dict[str, Any]:
        """It has fields that a framework does not pass on to its handler."""
        return object_in(b"".join(self._body))

    def claim(self, context: Any) -> bool:
        """Whether this is the call that the HTTP request carries, rather than one made by the app's code."""
        if self._claimed or not (self.is_the_agents or "headers" in context.state):
            return False
        self._claimed = True
        return True

    @property
    def is_the_agents(self) -> bool:
        """Whether the framework's own endpoint serves the request, so that none of the app's code has run."""
        return is_guarded(agent_behind(self.scope.get("endpoint")))

    def claims(self) -> Claims | None:
        return read_claims(self.scope["headers"])

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        if driver.load_report is not None:
            self._send = reporting_load(self._send, driver.load_report)
        answer = await admit(driver, request, paced, self)
        if isinstance(answer, Permit):
            self._decided, self._body = True, []
        return answer

    def body_size(self) -> int:
        """The framework has read the whole body by the time that the call waits."""
        length = body_length(self.scope)
        return MOST_BUFFERED if length is None else length

    def listen(self, on_gone: Callable[[], None] | None) -> None:
        self.inbox.listen(on_gone)

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        self.inbox.listen(lambda: None if self._answered else callback())

    async def refuse(self, refusal: Refusal, attempt_id: bytes | None, context: Any) -> NoReturn:
        self.refused = True
        if self.is_the_agents:
            status, headers, _ = _WRITER.write(refusal, attempt_id)
        else:
            status, headers, _ = _WRITER.write_unfinished(refusal)
        if "request_id" in context.state:
            body = rpc_error(refusal, context.state["request_id"])
        elif "jsonrpc" in (request := self.parsed_body()):  # a2a-sdk 0.3
            body = rpc_error(refusal, request.get("id"))
        else:
            body = rest_error(refusal, status)
        await send_answer(self.scope, self._send, status, with_body(headers, b"application/json", body), body)
        raise _Answered

    async def send(self, message: Message) -> None:
        if self.refused:
            return
        if self.handed_on:
            await self._send(message)
            return
        if message["type"] == "http.response.start":
            message = without_promise(message)
            # Protocol 0.3 starts its stream before it calls the handler.
            if not self._claimed and self.is_the_agents:
                self._start = message
                return
        elif self._start is not None:
            if not self._decided and message.get("body", b"").startswith(b":"):  # a ping, while it is queued
                return
            start, self._start = self._start, None
            await self._send(start)
        self._answered = message["type"] == "http.response.body" and not message.get("more_body")
        await self._send(message)


HTTP_BINDING: ContextVar[HttpBinding] = ContextVar(_CALL)


class RefusalLayer:
    """Gives each request an `HttpBinding`. It wraps only the router, so refusals pass through CORS."""

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        if _CALL in scope:
            scope[_CALL].handed_on = True
        call = scope[_CALL] = HttpBinding(scope, receive, send)
        token = HTTP_BINDING.set(call)
        try:
            await self.app(scope, call.receive, call.send)
        except Exception:
            if not call.refused:
                raise
        finally:
            scope.pop(_CALL, None)
            call.inbox.close()
            HTTP_BINDING.reset(token)
        return None


def hush_refusals(loggers: Iterable[str]) -> None:
    """Keep refusals out of the SDK's error logs, which they would flood under overload."""
    for name in loggers:
        logging.getLogger(name).addFilter(_is_no_refusal)


def _is_no_refusal(record: logging.LogRecord) -> bool:
    call = HTTP_BINDING.get(None)
    return call is None or not call.refused
