"""The servers of the benchmark of queues in sight. The environment names the POOL, DATABASE and UPSTREAM."""

import asyncio
import os
from contextlib import asynccontextmanager

from fastapi import FastAPI

from benchmarks.apps.pools import BLOCKING, POOLS, Places
from benchmarks.apps.services import about
from spillgate import Shedder, ShedMiddleware
from spillgate.observe.status import StatusPage

SIZE, HOLD = 10, 0.2  # seconds


def build(name, places, size=SIZE, hold=HOLD):
    @asynccontextmanager
    async def lifespan(app):
        async with POOLS[name][0](size, places) as app.state.use:
            yield

    app = FastAPI(lifespan=lifespan)

    def blocking():
        app.state.use(about(hold))

    async def awaiting():
        await app.state.use(about(hold))

    app.get("/work")(blocking if name in BLOCKING else awaiting)

    @app.get("/healthz")
    async def health():
        return {"ok": True}

    @app.get("/other")
    async def other():
        await asyncio.sleep(about(hold))

    return app


def bare():
    return build(os.environ["POOL"], Places(os.environ["DATABASE"], os.environ["UPSTREAM"]))


def guarded():
    app, shedder = bare(), Shedder()
    app.add_middleware(ShedMiddleware, shedder=shedder)
    app.mount("/status", StatusPage(shedder))
    return app


async def upstream(scope, receive, send):
    """It has no bottleneck of its own."""
    _, kind, *seconds = scope["path"].split("/")
    await asyncio.sleep(float(seconds[0]) if kind == "sleep" else 0)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"0")]})
    await send({"type": "http.response.body"})
