"""The answers that the middleware gives in the app's place."""

import asyncio
from dataclasses import replace

from spillgate.runtime.load_report import HEADER, LoadReport
from spillgate.server.asgi.types import Message, Scope, Send
from spillgate.server.http.headers import expects_continue
from spillgate.terms import Reason, Refusal
from spillgate.wire.refusals import CLOSE, Headers, RefusalWriter

TRY_AGAIN_LATER = 1013  # a WebSocket close code

MOST_HELD = 1000  # refusals delayed at one time; further ones go out at once


def reporting_load(send: Send, report: LoadReport) -> Send:
    """Wrap `send` to add our load report, in place of any that the app is relaying."""

    async def forward(message: Message) -> None:
        if message["type"] == "http.response.start":
            others = [pair for pair in message.get("headers", ()) if pair[0].lower() != HEADER]
            message = {**message, "headers": [*others, report.header()]}
        await send(message)

    return forward


async def send_not_ready(scope: Scope, send: Send) -> None:
    await send_answer(scope, send, *RefusalWriter(503).write(Refusal(Reason.DRAINING), None))


async def send_answer(scope: Scope, send: Send, status: int, headers: Headers, body: bytes) -> None:
    if scope["type"] == "http":
        # The body was never asked for. On a kept connection, the next request would be read as that body.
        if not scope.get("http_version", "1.1").startswith("1"):
            headers = [pair for pair in headers if pair != CLOSE]
        elif expects_continue(scope) and CLOSE not in headers:
            headers.append(CLOSE)
        await send({"type": "http.response.start", "status": status, "headers": headers})
        await send({"type": "http.response.body", "body": body})
    elif "websocket.http.response" in (scope.get("extensions") or ()):
        await send({"type": "websocket.http.response.start", "status": status, "headers": headers})
        await send({"type": "websocket.http.response.body", "body": body})
    else:  # a close before the handshake would go out as a 403, with no code
        await send(
            {"type": "websocket.accept", "subprotocol": next(iter(scope.get("subprotocols") or ()), None)}
        )
        await send({"type": "websocket.close", "code": TRY_AGAIN_LATER})


class RefusalDelay:
    """Delays refusals for the `hold` option, which slows a caller that retries at once."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._held = 0

    async def keep(self, refusal: Refusal, time_left: float) -> Refusal:
        """Sleep, for at most half of `time_left`. Returns the refusal with its retry hint shortened."""
        if refusal.retry_after is None or self._held >= MOST_HELD:
            return refusal
        seconds = max(0.0, min(self._seconds, time_left / 2))
        self._held += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            self._held -= 1
        return replace(refusal, retry_after=max(refusal.retry_after / 4, refusal.retry_after - seconds))
