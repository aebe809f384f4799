"""Keeps an MCP session with the upstream that holds it. `server.mcp` does the shedding."""

from aiohttp import ClientResponse

from spillgate.proxy.hop import Hop, Setup
from spillgate.proxy.recent import Recent
from spillgate.proxy.upstreams import Upstream
from spillgate.server.asgi.types import Receive, Scope, Send
from spillgate.server.http.headers import header

SESSION = "mcp-session-id"


class McpHop(Hop):
    def __init__(
        self, setup: Setup, homes: Recent[Upstream], scope: Scope, receive: Receive, send: Send
    ) -> None:
        super().__init__(setup, scope, receive, send)
        self._homes = homes
        session = header(scope, SESSION.encode())
        self._session = None if session is None else session.decode("latin-1")
        self.home = homes.find(self._session)

    def is_for_another(self, response: ClientResponse) -> bool:
        """The protocol has a server answer 404 for a session that it does not know."""
        return self._session is not None and response.status == 404

    async def relay(self, response: ClientResponse) -> None:
        if response.status < 400 and self.upstream is not None and self.setup.upstreams.are_several:
            self._homes.note(response.headers.get(SESSION, self._session), self.upstream)
        await super().relay(response)
