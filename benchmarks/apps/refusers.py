"""Apps that refuse everything with the same bytes: full shedders, and the least that ASGI allows."""

import asyncio

from spillgate import Shedder, ShedMiddleware
from spillgate.terms import Reason, Refusal
from spillgate.wire.refusals import RefusalWriter

STATUS, HEADERS, BODY = RefusalWriter(503).write(Refusal(Reason.OVERLOAD, 1.234), None)


async def bare(scope, receive, send):
    await send({"type": "http.response.start", "status": STATUS, "headers": HEADERS})
    await send({"type": "http.response.body", "body": BODY})


async def hold_the_slot(scope, receive, send):
    if scope["path"] != "/healthz":
        await asyncio.sleep(3600)
    await bare(scope, receive, send)


no_queue = ShedMiddleware(hold_the_slot, shedder=Shedder(limit=1, max_wait=0))
# wrk is a closed loop, which a queue would simply keep. One that overflows begins to shed, as in a flood.
shedding = ShedMiddleware(hold_the_slot, shedder=Shedder(limit=1, max_queue=8))
