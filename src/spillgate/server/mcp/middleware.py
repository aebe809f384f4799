"""`ShedMiddleware` for MCP. All requests go to one path, so the JSON-RPC message decides the route."""

import sys
from collections.abc import Mapping
from functools import partial
from typing import Any

from pydantic_core import from_json  # the MCP SDK brings it

from spillgate.admission.request import READS, SUBSCRIPTIONS
from spillgate.config.checks import require
from spillgate.server.asgi import middleware
from spillgate.server.asgi.inbox import READ_AHEAD, peek
from spillgate.server.asgi.types import App, Receive, Scope, Send
from spillgate.server.http.classifier import RequestKind
from spillgate.server.http.headers import header
from spillgate.server.mcp.failures import ENVELOPE, ExplainingFailures
from spillgate.server.mcp.sessions import Sessions
from spillgate.server.mcp.tasks import hold_slots_for_tasks
from spillgate.server.rules import Rule, Ruling, as_rule
from spillgate.terms import Refusal
from spillgate.wire.mcp import LARGEST_BODY, POLLS, Envelope, read_envelope, rpc_error
from spillgate.wire.refusals import Headers, with_body

MOST_ROUTES = 256  # methods and tools; callers can make names up

_PASSES = Rule(exempt=True)
_POLLS = Rule(lane=READS)
_LISTENS = Rule(route="listen", lane=SUBSCRIPTIONS, exempt=False)


class ShedMiddleware(middleware.ShedMiddleware):
    """Takes the ASGI middleware's options, and two more.

    Args:
        tools: A criticality or a `Rule` for each tool, by its name.
        path: How the MCP endpoint's path ends.
    """

    def __init__(
        self, app: App, *, tools: Mapping[str, Ruling] | None = None, path: str = "/mcp", **options: Any
    ) -> None:
        require(isinstance(tools, Mapping | None), "tools", "a mapping of names to rules", tools)
        require(isinstance(path, str) and path.startswith("/"), "path", 'a path such as "/mcp"', path)
        super().__init__(app, **options)
        self.app = self._sessions = Sessions(ExplainingFailures(app))
        self._tools = {name: as_rule(ruling) for name, ruling in (tools or {}).items()}
        self.classify = self._classify_message
        self._path = path.rstrip("/")
        self._routes = {f"tools/call {name}" for name in self._tools}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].rstrip("/").endswith(self._path) or self._driver.off:
            return await super().__call__(scope, receive, send)
        if "fastmcp_tasks" in sys.modules:
            hold_slots_for_tasks()
        envelope = Envelope()
        if scope["method"] == "POST" and header(scope, b"expect") is None:
            envelope, receive = await _peek_at_envelope(receive, bool(self._tools))
        scope = {**scope, ENVELOPE: envelope}
        if (session := header(scope, b"mcp-session-id")) is not None:
            if envelope.cancels is not None:
                self._sessions.cancel(session, envelope.cancels)
            elif header(scope, b"last-event-id") is not None:
                self._sessions.note_resumption(session)
            elif envelope.method and not envelope.is_housekeeping:
                with self._sessions.following(session, envelope.id, scope):
                    return await super().__call__(scope, receive, send)
        return await super().__call__(scope, receive, send)

    def _classify_message(self, scope: Scope, source: Scope) -> RequestKind:
        if (envelope := scope.get(ENVELOPE)) is None or scope["method"] not in ("GET", "POST", "DELETE"):
            return self._classifier.classify(scope, source)
        if scope["method"] == "DELETE" or envelope.is_housekeeping:
            return self._classifier.classify(scope, source, _PASSES)
        if scope["method"] == "GET" or envelope.method == "subscriptions/listen":
            return self._classifier.classify(scope, source, _LISTENS)
        route = f"{envelope.method} {envelope.tool}".strip()
        if len(self._routes) < MOST_ROUTES + len(self._tools):
            self._routes.add(route)
        rule = _POLLS if envelope.method in POLLS else self._tools.get(envelope.tool)
        return self._classifier.classify(
            scope, source, rule, route if route in self._routes and route else "(other)"
        )

    def reword(
        self, scope: Scope, refusal: Refusal, answer: tuple[int, Headers, bytes]
    ) -> tuple[int, Headers, bytes]:
        """Word the refusal as a JSON-RPC error, since MCP's clients show their callers only the body."""
        if (envelope := scope.get(ENVELOPE)) is None:
            return answer
        body = rpc_error(refusal, answer[0], envelope.id)
        return answer[0], with_body(answer[1], b"application/json", body), body


async def _peek_at_envelope(receive: Receive, needs_tool: bool) -> tuple[Envelope, Receive]:
    """Read enough of the body to classify it. Returns the envelope, and a `receive` that starts over.

    The start of a long body is enough, unless it claims to be housekeeping or a poll, or does not yet name
    the tool that a rule may need.
    """
    body, whole, receive = await peek(receive, READ_AHEAD)
    if whole:
        return read_envelope(body, from_json), receive
    envelope = read_envelope(body, partial(from_json, allow_partial="trailing-strings"))
    lacks_tool = needs_tool and envelope.method == "tools/call" and not envelope.tool
    if not (envelope.is_housekeeping or envelope.method in POLLS or lacks_tool):
        return envelope, receive
    body, whole, receive = await peek(receive, LARGEST_BODY)
    return read_envelope(body, from_json) if whole else Envelope(), receive
