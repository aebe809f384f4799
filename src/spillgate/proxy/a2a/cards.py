"""Learns from an agent's card which paths are A2A, and hands callers a card that points at the proxy."""

import json
from collections.abc import Callable
from urllib.parse import SplitResult, unquote
from zlib import crc32

from spillgate.proxy.attempts import Setup
from spillgate.proxy.hop import Garbled, Hop, without
from spillgate.proxy.links import Answer
from spillgate.proxy.upstreams import Upstream
from spillgate.server.asgi.types import Receive, Scope, Send
from spillgate.wire.a2a_calls import AgentRequest, request_at
from spillgate.wire.a2a_cards import CARD_PATHS, carried, pointed_at_proxy
from spillgate.wire.addresses import is_public, is_under
from spillgate.wire.streams import object_in

LARGEST_CARD = 4 * 2**20  # bytes
MOST_INTERFACES = 64

_OF_THE_OLD_BODY = (b"content-length", b"content-digest", b"repr-digest", b"etag")
_FROM_A_PROXY = {b"via", b"forwarded", b"x-forwarded-for", b"x-forwarded-proto", b"x-real-ip"}


class Interfaces:
    """The paths at which the upstreams speak A2A."""

    def __init__(self, on_found: Callable[[], None]) -> None:
        self.paths: list[str] = []  # with no slash at their ends, and the longest first
        self._on_found = on_found

    def request_at(self, method: str, path: str) -> AgentRequest | None:
        return next(filter(None, (request_at(method, path, base) for base in self.paths)), None)

    def learn(self, card: object, upstream: Upstream) -> None:
        urls = carried(card, upstream.port)
        upstream.root = (
            next((url.path for url in urls if url.path.rstrip("/") == upstream.prefix), "") or upstream.root
        )
        self.add(*(unquote(_own_path(url, upstream)) for url in urls))

    def add(self, *found: str) -> None:
        paths = {path.rstrip("/") for path in found}.union(self.paths)
        if len(self.paths) < len(paths) <= MOST_INTERFACES:
            self.paths = sorted(paths, key=len, reverse=True)
            self._on_found()

    async def read_card(self, upstream: Upstream) -> bool:
        """Fetch and learn the card, if there is one. Returns False if the upstream cannot tell yet."""
        for path in CARD_PATHS:
            headers = [(b"accept", b"application/json"), (b"a2a-version", b"1.0")]
            status, body = await upstream.fetch(path, headers, LARGEST_CARD)
            if status == 429 or status >= 500:
                return False
            if status == 200:
                self.learn(card := object_in(body), upstream)
                name = card.get("name") if carried(card, upstream.port) else None
                upstream.agent = name if isinstance(name, str) else None
                break
        return True


class CardHop(Hop):
    """Forwards a request for a card, bare or in a JSON-RPC result, and points its URLs at the proxy."""

    is_an_api = True

    def __init__(
        self, setup: Setup, interfaces: Interfaces, scope: Scope, receive: Receive, send: Send
    ) -> None:
        super().__init__(setup, scope, receive, send)
        self._interfaces = interfaces
        self.headers = without(self.headers, b"accept-encoding", b"range", b"if-none-match")

    async def relay(self, answer: Answer) -> None:
        if answer.status != 200 or (upstream := self.upstream) is None:
            return await super().relay(answer)
        start, body = self.start_of(answer), await answer.read_up_to(LARGEST_CARD)
        if len(body) > LARGEST_CARD:
            raise Garbled
        document = object_in(body)
        is_rpc = "jsonrpc" in document
        card = document.get("result") if is_rpc else document
        self._interfaces.learn(card, upstream)
        if (new := pointed_at_proxy(card, upstream.port, lambda url: self._on_proxy(url, upstream))) != card:
            body = json.dumps({**document, "result": new} if is_rpc else new).encode()
            kept = without(start["headers"], *_OF_THE_OLD_BODY)
            tag = [(b"etag", b'W/"%x"' % crc32(body))] * (b"etag" in answer.by_name)
            start["headers"] = [*kept, *tag, (b"content-length", b"%d" % len(body))]
        self.answering = True
        await self.send(start)
        return await self.send({"type": "http.response.body", "body": body})

    def _on_proxy(self, url: SplitResult, upstream: Upstream) -> str:
        """An interface's URL, at the address by which this caller reaches the proxy.

        A proxy further out may not tell us that address. Then a public one on the card is the better guess.
        """
        front = self.front
        is_behind_one = self.scope["http_version"] == "1.0" or not _FROM_A_PROXY.isdisjoint(self.given)
        is_named = is_public(url.netloc) and url.port != upstream.port and url.hostname != upstream.host
        if is_named and not is_public(front.host) and is_behind_one:
            return url.geturl()
        return front.url_for(url._replace(fragment=""), upstream.prefix)


def _own_path(url: SplitResult, upstream: Upstream) -> str:
    """An interface's path on the proxy. One outside the upstream's prefix is taken to be a public name."""
    return url.path.removeprefix(upstream.prefix) if is_under(url.path, upstream.prefix) else url.path
