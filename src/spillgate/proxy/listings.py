"""Asks every upstream for a listing, with the caller's own headers, and answers with them all as one."""

import asyncio
from contextlib import suppress
from zlib import crc32

from spillgate.backoff.balance import Need
from spillgate.proxy.attempts import Setup
from spillgate.proxy.hop import Garbled, Hop, without
from spillgate.proxy.links import Answer
from spillgate.proxy.roster import LARGEST_LISTING
from spillgate.proxy.upstreams import Upstream
from spillgate.server.asgi.inbox import READ_AHEAD, peek
from spillgate.server.asgi.types import Message, Receive, Scope, Send
from spillgate.wire.listings import Listing
from spillgate.wire.refusals import with_body
from spillgate.wire.streams import DocumentReader

STRAGGLING = 2.0  # seconds that the others have, once one upstream has given its listing

_OF_ONE_PART = (b"accept-encoding", b"range", b"if-none-match", b"if-modified-since", b"content-length")


async def relay_listing(
    setup: Setup, scope: Scope, receive: Receive, send: Send, is_mcp: bool = False
) -> None:
    """If no upstream gives a listing, the caller gets the answer of any one."""
    body, whole, receive = await peek(receive, READ_AHEAD)
    listing, upstreams = Listing(scope["query_string"], body, is_mcp), setup.upstreams
    parts: dict[str, _Part] = {}
    asked = upstreams.servers if scope["path"].endswith(("/models", "/api/tags")) else upstreams.with_state
    for upstream in asked if whole and listing.is_ours else ():
        key = f"{crc32(upstream.name.encode()):x}"  # callers need not know its address
        if not upstream.is_down and (request := listing.request_for(key)) is not None:
            parts[key] = _Part(setup, scope, upstream, *request)
    await _run_all(list(parts.values()))
    if (busy := next((each for each in parts.values() if each.refusal is not None), None)) is not None:
        await send(busy.start)  # as the others' listing would look whole
        return await send({"type": "http.response.body", "body": busy.refusal})
    given = {key: part for key, part in parts.items() if part.document is not None}
    if (merged := listing.merged({key: part.document or b"" for key, part in given.items()})) is None:
        return await Hop(setup, scope, receive, send).run()
    start = next(iter(given.values())).start
    headers = without(start["headers"], b"etag", b"last-modified", b"content-digest", b"repr-digest")
    await send({**start, "headers": with_body(headers, b"application/json", merged)})
    return await send({"type": "http.response.body", "body": merged})


async def _run_all(parts: list["_Part"]) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(None) as limit, asyncio.TaskGroup() as group:
            for ending in asyncio.as_completed([group.create_task(each.run()) for each in parts]):
                await ending
                if limit.when() is None and any(each.document for each in parts):
                    limit.reschedule(asyncio.get_running_loop().time() + STRAGGLING)


class _Part(Hop):
    is_an_api = True
    document: bytes | None = None
    refusal: bytes | None = None

    def __init__(self, setup: Setup, scope: Scope, upstream: Upstream, query: bytes, body: bytes) -> None:
        messages: asyncio.Queue[Message] = asyncio.Queue()
        messages.put_nowait({"type": "http.request", "body": body})
        headers = without(scope["headers"], *_OF_ONE_PART, b"transfer-encoding")
        headers += [(b"content-length", b"%d" % len(body))] * bool(body)
        super().__init__(setup, {**scope, "query_string": query, "headers": headers}, messages.get, _discard)
        self.need = Need([upstream])

    async def find_need(self) -> Need[Upstream]:
        return self.need

    async def relay(self, answer: Answer) -> None:
        self.start, body = self.start_of(answer), await answer.read_up_to(LARGEST_LISTING)
        if len(body) > LARGEST_LISTING:
            raise Garbled
        if answer.status in (429, 503) and self.upstream is not None and self.upstream.is_up:
            self.refusal = body
        elif answer.status == 200:
            events = [body]
            if answer.is_event_stream:
                DocumentReader(True, events.append).feed(body)
            self.document = events[-1]


async def _discard(message: Message) -> None:
    pass
