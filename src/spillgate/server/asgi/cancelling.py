"""The `cancel` option: stops a handler whose answer can no longer be of use."""

import asyncio

from spillgate.server.asgi.exchange import Exchange
from spillgate.server.asgi.inbox import Inbox
from spillgate.server.asgi.types import App, Scope


async def run_until_useless(
    app: App, scope: Scope, exchange: Exchange, inbox: Inbox | None, time_left: float | None
) -> bool:
    """Run the app. True if it was cancelled, because its caller hung up or its time ran out."""
    loop = asyncio.get_running_loop()
    limit = asyncio.timeout(None)

    def stop() -> None:
        if not exchange.answered and not limit.expired():  # background tasks run on
            limit.reschedule(loop.time())

    timer = None if time_left is None else loop.call_later(time_left, stop)
    try:
        async with limit:
            if inbox is not None:
                inbox.listen(stop)
            await app(scope, exchange.receive, exchange.send)
    except TimeoutError:
        if not limit.expired():
            raise
        return True
    finally:
        if timer is not None:
            timer.cancel()
        if inbox is not None:
            inbox.listen(None)
    return False
