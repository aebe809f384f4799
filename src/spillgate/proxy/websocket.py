"""A WebSocket's hop. Messages pass whole, one at a time in each direction. Each side has its own pings."""

import asyncio
from contextlib import suppress

from aiohttp import ClientHandlerType, ClientRequest, ClientResponse, ClientWebSocketResponse, WSMsgType
from multidict import CIMultiDict
from yarl import URL

from spillgate.proxy.hop import Garbled, Hop, without
from spillgate.proxy.upstreams import BROKEN, read_up_to
from spillgate.wire.forwarding import are_well_formed, end_to_end

LARGEST_MESSAGE = 16 * 2**20  # bytes, as uvicorn allows callers by default
LARGEST_DENIAL = 64 * 1024  # bytes of an answer that is no upgrade, past which its body is left out
NORMAL, GOING_AWAY, INTERNAL_ERROR = 1000, 1001, 1011  # close codes; few clients know 1014
NOT_SENT = (1005, 1006)  # these only report that a connection ended without a code


class _Denied(Exception):
    """Keeps aiohttp from following a redirect, and from discarding the answer."""


class WebSocketHop(Hop):
    _link: ClientWebSocketResponse | None = None

    async def ask(self, url: URL, headers: CIMultiDict[str], body: object) -> ClientResponse:
        answers = []

        async def keep_answer(request: ClientRequest, handler: ClientHandlerType) -> ClientResponse:
            answers.append(await handler(request))
            if answers[0].status != 101:
                raise _Denied
            return answers[0]

        for name in [name for name in headers if name.startswith("sec-websocket-")]:
            headers.popall(name, None)
        async with self.setup.upstreams.new_session(keep_answer) as session:
            with suppress(_Denied):
                self._link = await session.ws_connect(
                    url,
                    headers=headers,
                    protocols=self.scope["subprotocols"],
                    max_msg_size=LARGEST_MESSAGE + 1,
                )
        return answers[0]

    async def relay(self, response: ClientResponse) -> None:
        if (link := self._link) is None:
            return await self._deny(response)
        given = end_to_end([(name.lower(), value) for name, value in response.raw_headers])
        headers = [pair for pair in given if not pair[0].startswith(b"sec-websocket-")]
        if not are_well_formed(headers):
            raise Garbled
        self.stop_watching()
        self.stop_counting()
        self.answering = True
        await self.send({"type": "websocket.accept", "subprotocol": link.protocol, "headers": headers})
        outwards = asyncio.create_task(self._to_caller(link))
        try:
            await self._to_upstream(link)
        finally:
            outwards.cancel()
        return None

    async def _deny(self, response: ClientResponse) -> None:
        start, body = self.start_of(response), await read_up_to(response, LARGEST_DENIAL)
        body = body if len(body) <= LARGEST_DENIAL else b""  # uvicorn would hold all of it
        headers, self.answering = without(start["headers"], b"content-length"), True
        await self.send({**start, "type": "websocket.http.response.start", "headers": headers})
        await self.send({"type": "websocket.http.response.body", "body": body})

    async def _to_upstream(self, link: ClientWebSocketResponse) -> None:
        """Pass the caller's messages on until its side closes, and then close the upstream's side."""
        while (message := await self.receive())["type"] != "websocket.disconnect":
            with suppress(*BROKEN):  # the other direction tells the caller
                if message.get("text") is not None:
                    await link.send_str(message["text"])
                elif message.get("bytes") is not None:
                    await link.send_bytes(message["bytes"])
        code: int = message["code"]
        await link.close(
            code=GOING_AWAY if code in NOT_SENT else code,
            message=(message.get("reason") or "").encode(),
        )

    async def _to_caller(self, link: ClientWebSocketResponse) -> None:
        with suppress(OSError):  # the caller has gone, which the other direction hears
            while (message := await link.receive()).type in (WSMsgType.TEXT, WSMsgType.BINARY):
                kind = "text" if message.type is WSMsgType.TEXT else "bytes"
                await self.send({"type": "websocket.send", kind: message.data})
            said = message.type is WSMsgType.CLOSE
            code, reason = (message.data or NORMAL, message.extra) if said else (INTERNAL_ERROR, "")
            await self.send({"type": "websocket.close", "code": code, "reason": reason})
