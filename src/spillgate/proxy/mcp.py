"""Keeps an MCP session, task or elicitation with its upstream. `server.mcp` does the shedding."""

from collections.abc import Iterator

from spillgate.proxy.attempts import BODY, Setup
from spillgate.proxy.hop import Hop
from spillgate.proxy.links import Answer
from spillgate.proxy.listings import relay_listing
from spillgate.proxy.readers import Reader
from spillgate.proxy.upstreams import Upstream
from spillgate.server.asgi.inbox import peek
from spillgate.server.asgi.types import Receive, Scope, Send
from spillgate.server.http.headers import expects_continue, header
from spillgate.server.mcp.failures import ENVELOPE
from spillgate.wire import names
from spillgate.wire.forwarding import asking_for_readable
from spillgate.wire.mcp import LARGEST_BODY
from spillgate.wire.streams import DocumentReader, tells_of_failure

SESSION = b"mcp-session-id"


async def forward_mcp(setup: Setup, scope: Scope, receive: Receive, send: Send) -> None:
    method = scope[ENVELOPE].method if ENVELOPE in scope else ""
    has_session = header(scope, SESSION) or names.has_state(b"?" + scope["query_string"])
    if setup.upstreams.may_be_several and not has_session:
        if method == "tasks/list" and len(setup.upstreams.with_state) > 1:
            return await relay_listing(setup, scope, receive, send, is_mcp=True)
        if scope["method"] == "POST" and not expects_continue(scope):
            scope[BODY], _, receive = await peek(receive, LARGEST_BODY)
    return await _McpHop(setup, scope, receive, send, method).run()


class _McpHop(Hop):
    is_an_api, hands_out_names = True, False

    def __init__(self, setup: Setup, scope: Scope, receive: Receive, send: Send, method: str) -> None:
        super().__init__(setup, scope, receive, send)
        self._is_for_a_task = method.startswith("tasks/")
        if setup.upstreams.may_be_several:
            self.headers = asking_for_readable(self.headers)

    def names(self) -> Iterator[names.Name]:
        if SESSION in self.given:
            yield self.given[SESSION], True
        yield from names.in_mcp(self.scope.get(BODY, b""))
        yield from names.in_url(self.raw_path + b"?" + self.scope["query_string"])

    async def is_for_another(self, upstream: Upstream, answer: Answer) -> bool:
        """A server answers 404 or 400 for a session that it does not know, and any error for such a task."""
        if SESSION in self.given and self.need.home is None and answer.status == 400:
            return b"session" in (await answer.peek()).lower()
        if self._is_for_a_task and self.seeks and self.need.home is None and answer.status in (200, 400):
            start = await answer.peek()
            return b'"result"' not in start and tells_of_failure(start)
        return await super().is_for_another(upstream, answer)

    def reader_for(self, answer: Answer) -> Reader | None:
        upstreams, upstream = self.setup.upstreams, self.upstream
        if answer.status >= 400 or upstream is None or not upstreams.may_be_several:
            return None
        if session := answer.by_name.get(SESSION) or self.given.get(SESSION):
            upstreams.note_names([(session, True)], upstream)
            return None
        return DocumentReader(
            answer.is_event_stream, lambda text: upstreams.note_names(names.in_mcp(text), upstream)
        )
