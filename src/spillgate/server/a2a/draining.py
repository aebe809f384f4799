"""An agent's readiness and shutdown. A server waits for connections to close, but tasks outlive those."""

import asyncio
from collections.abc import Iterator
from functools import cache, wraps
from typing import Any

from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.routing import Router

from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.answers import send_not_ready
from spillgate.server.asgi.types import App, Receive, Scope, Send
from spillgate.server.http.wrapping import layers_of
from spillgate.server.rules import is_readiness

GRACE = 20.0  # seconds, within Kubernetes' 30
STORING = 0.1  # seconds: the SDK stores an execution's last events after it has returned

_SHEDDERS = "spillgate_shedders"  # the attribute of a protected app's router


def drain_with(app: Starlette, shedder: Shedder) -> None:
    app.user_middleware.append(Middleware(_Readiness, shedder=shedder))
    vars(app.router).setdefault(_SHEDDERS, []).append(shedder)
    _wrap_lifespans()


class _Readiness:
    def __init__(self, app: App, shedder: Shedder) -> None:
        self.app = app
        self._driver = shedder.driver

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._driver.unready and scope.get("method") in ("GET", "HEAD") and is_readiness(scope["path"]):
            await send_not_ready(scope, send)
        else:
            await self.app(scope, receive, send)


@cache
def _wrap_lifespans() -> None:
    """A mounted app hears of no shutdown and cannot know its parent, so every router looks for agents."""
    lifespan = Router.lifespan

    @wraps(lifespan)
    async def waiting_for_tasks(router: Router, scope: Any, receive: Any, send: Any) -> None:
        async def receive_when_idle() -> Any:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                await asyncio.gather(*map(_finish_tasks, set(_shedders_under(router))))
            return message

        await lifespan(router, scope, receive_when_idle, send)

    setattr(Router, "lifespan", waiting_for_tasks)  # noqa: B010 (type checkers forbid the assignment)


def _shedders_under(app: object) -> Iterator[Shedder]:
    for layer in layers_of(app):
        router = getattr(layer, "router", layer)
        if isinstance(router, Router):
            yield from getattr(router, _SHEDDERS, ())
            for route in router.routes:
                yield from _shedders_under(route)
            return


async def _finish_tasks(shedder: Shedder) -> None:
    driver, was_draining = shedder.driver, shedder.driver.draining
    if not (was_draining and driver.waited_to_drain):
        await shedder.drained(GRACE)
    driver.draining = was_draining  # tests start the same app again
    await asyncio.sleep(STORING)
