"""Guards an MCP server's streamable HTTP app: `app = ShedMiddleware(server.streamable_http_app())`.

All of MCP goes to one path, so the message says what kind of request it is.
"""

from collections.abc import Mapping
from typing import Any

from spillgate.admission.request import SUBSCRIPTIONS
from spillgate.runtime.checks import require
from spillgate.server.asgi import middleware
from spillgate.server.asgi.inbox import peek
from spillgate.server.asgi.types import App, Receive, Scope, Send
from spillgate.server.http.classifier import Kind
from spillgate.server.http.headers import header
from spillgate.server.rules import NO_RULE, Rule, Ruling, as_rule
from spillgate.terms import Refusal
from spillgate.wire.mcp import LARGEST_PEEK, Envelope, read_envelope, rpc_error
from spillgate.wire.refusals import Headers, with_body

__all__ = ["ShedMiddleware"]

MOST_ROUTES = 256  # methods and tools; callers can make names up

_ENVELOPE = "spillgate.mcp"
_PASSES = Rule(exempt=True)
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
        self._tools = {name: as_rule(ruling) for name, ruling in (tools or {}).items()}
        self._path = path.rstrip("/")
        self._routes = {f"tools/call {name}" for name in self._tools}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http" and scope["path"].rstrip("/").endswith(self._path):
            envelope = Envelope()
            if scope["method"] == "POST" and header(scope, b"expect") is None:
                body, receive = await peek(receive, LARGEST_PEEK)
                envelope = read_envelope(body)
            scope = {**scope, _ENVELOPE: envelope}
        await super().__call__(scope, receive, send)

    def classify(self, scope: Scope) -> Kind:
        if (envelope := scope.get(_ENVELOPE)) is None or scope["method"] not in ("GET", "POST", "DELETE"):
            return super().classify(scope)
        if scope["method"] == "DELETE" or envelope.is_housekeeping:
            return self._classifier.classify(scope, scope, _PASSES)
        if scope["method"] == "GET" or envelope.method == "subscriptions/listen":
            return self._classifier.classify(scope, scope, _LISTENS)
        route = f"{envelope.method} {envelope.tool}".strip()
        if len(self._routes) < MOST_ROUTES + len(self._tools):
            self._routes.add(route)
        rule = self._tools.get(envelope.tool, NO_RULE)
        return self._classifier.classify(
            scope, scope, rule, route if route in self._routes and route else "(other)"
        )

    def reword(
        self, scope: Scope, refusal: Refusal, answer: tuple[int, Headers, bytes]
    ) -> tuple[int, Headers, bytes]:
        """MCP's clients show their callers only the body."""
        if (envelope := scope.get(_ENVELOPE)) is None:
            return answer
        body = rpc_error(refusal, answer[0], envelope.id)
        return answer[0], with_body(answer[1], b"application/json", body), body
