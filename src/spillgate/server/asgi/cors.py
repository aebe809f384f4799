"""Gives a refusal the CORS headers that the app would have, or a browser's script could not read it."""

import sys
from contextlib import suppress
from copy import copy
from typing import Any

from spillgate.server.asgi.types import App, Message, Scope, Send
from spillgate.server.http.wrapping import layers_of
from spillgate.wire.refusals import Headers


def cors_inside(app: object) -> Any:
    """Starlette's CORS middleware, if the app has one that a refusal would not pass through."""
    if (module := sys.modules.get("starlette.middleware.cors")) is None:
        return None
    for layer in layers_of(app):
        if isinstance(layer, module.CORSMiddleware):
            return layer
        for added in getattr(layer, "user_middleware", ()):
            if isinstance(added.cls, type) and issubclass(added.cls, module.CORSMiddleware):
                return added.cls(None, *added.args, **added.kwargs)
    return None


async def answer_through(cors: Any, answer: App, scope: Scope, send: Send) -> None:
    twin = copy(cors)
    twin.app = answer
    await twin(scope, None, send)


def headers_without_origin(cors: Any) -> Headers:
    """The headers, such as `Vary`, that the CORS middleware adds when a request has no `Origin`."""
    added: Headers = []

    async def answer(scope: Scope, receive: object, send: Send) -> None:
        await send({"type": "http.response.start", "status": 503, "headers": []})

    async def note(message: Message) -> None:
        added.extend(message["headers"])

    with suppress(StopIteration):  # nothing in it waits
        answer_through(cors, answer, {"type": "http", "method": "GET", "headers": []}, note).send(None)
    return added
