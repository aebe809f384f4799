"""Gives the proxy's own answers the CORS headers that the upstream gives, or a page could not read them."""

from spillgate.recent import Recent
from spillgate.server.asgi.types import Message, Send
from spillgate.wire.refusals import Headers

_ALLOWS, _EXPOSES = b"access-control-allow-origin", b"access-control-expose-headers"
_OF_OURS = b"spillgate-refused, spillgate-refusal-id, spillgate-attempt-id"
_HINTS = _EXPOSES, b"retry-after, retry-after-ms, x-should-retry, " + _OF_OURS
_OURS = (408, 429, 502, 503, 504)


class Origins:
    def __init__(self) -> None:
        self._allowed = Recent[Headers]()

    def sending(self, origin: bytes, send: Send) -> Send:
        """Wrap `send` to learn from the upstream's answers to this origin, and to add to ours."""

        async def forward(message: Message) -> None:
            if message["type"] == "http.response.start":
                given = dict(headers := message["headers"])
                if given.get(_ALLOWS) in (origin, b"*"):
                    kept = (_ALLOWS, b"access-control-allow-credentials")
                    self._allowed.note(
                        given[_ALLOWS], [(name, given[name]) for name in kept if name in given]
                    )
                elif _ALLOWS not in given and message["status"] in _OURS:
                    allowed = self._allowed.find(origin) or self._allowed.find(b"*")
                    added = [*allowed, _HINTS, (b"vary", b"origin")] if allowed else []
                    message = {**message, "headers": [*headers, *added]}
            await send(message)

        return forward
