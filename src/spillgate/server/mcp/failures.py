"""An MCP server turns a tool's exception into an error result. If a refusal caused it, we say so."""

import re

from spillgate.runtime.context import current
from spillgate.runtime.refused_calls import RefusedCalls
from spillgate.runtime.serving import Serving
from spillgate.server.asgi.types import App, Message, Receive, Scope, Send
from spillgate.terms import Outcome
from spillgate.wire.mcp import with_cause

ENVELOPE = "spillgate.mcp"  # the key of a request's `Envelope` in its scope

_DATA = re.compile(rb"(?m)^(data: ?)(\{.*\})(?=\r?$)")


class ExplainingFailures:
    """An ASGI layer just outside the app, which adds the cause to a tool's error result."""

    def __init__(self, app: App) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        envelope, work = scope.get(ENVELOPE), current()
        if envelope is None or not envelope.tool or not isinstance(work, Serving):
            return await self.app(scope, receive, send)
        start: Message | None = None
        explained = False

        def explain(text: bytes) -> bytes:
            nonlocal explained
            amended = with_cause(text, lambda: work.cause_of_failure(None, refused_calls))
            explained |= amended is not text
            return amended

        async def send_explained(message: Message) -> None:
            nonlocal start
            if refused_calls.refusals and message["type"] == "http.response.start" and _has_length(message):
                start = message  # its length may change
                return
            if start is not None:
                if not message.get("more_body"):
                    message = {**message, "body": explain(message.get("body", b""))}
                    headers = [pair for pair in start["headers"] if pair[0].lower() != b"content-length"]
                    start = {
                        **start,
                        "headers": [*headers, (b"content-length", b"%d" % len(message["body"]))],
                    }
                await send(start)
                start = None
            elif refused_calls.refusals and message.get("body", b"").startswith(
                (b"event:", b"id:", b"data:")
            ):
                message = {
                    **message,
                    "body": _DATA.sub(lambda line: line[1] + explain(line[2]), message["body"]),
                }
            await send(message)

        with RefusedCalls() as refused_calls:
            await self.app(scope, receive, send_explained)
        if explained:  # its status was 200, which has been counted as served
            work.count_as(Outcome.UPSTREAM_OVERLOADED)
        return None


def _has_length(start: Message) -> bool:
    return any(name.lower() == b"content-length" for name, _ in start.get("headers", ()))
