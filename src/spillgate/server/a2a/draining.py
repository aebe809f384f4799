"""An agent's readiness and shutdown. A server waits for connections to close, but tasks outlive those."""

import asyncio

from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.answers import send_not_ready
from spillgate.server.asgi.types import App, Message, Receive, Scope, Send
from spillgate.server.rules import is_readiness

GRACE = 20.0  # seconds, within Kubernetes' 30
STORING = 0.1  # seconds: the SDK stores an execution's last events after it has returned


class DrainLayer:
    def __init__(self, app: App, shedder: Shedder) -> None:
        self.app = app
        self._shedder = shedder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        driver = self._shedder.driver

        async def receive_when_idle() -> Message:
            message = await receive()
            if message["type"] == "lifespan.shutdown":
                if not driver.draining:
                    await self._shedder.drained(GRACE)
                    driver.draining = False  # tests start the same app again
                await asyncio.sleep(STORING)
            return message

        if driver.draining and scope.get("method") in ("GET", "HEAD") and is_readiness(scope["path"]):
            await send_not_ready(scope, send)
        else:
            await self.app(scope, receive_when_idle if scope["type"] == "lifespan" else receive, send)
