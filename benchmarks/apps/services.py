"""The services under test. `bare` and `guarded` differ by one line."""

import asyncio
import random
import time
from contextlib import asynccontextmanager
from contextvars import ContextVar

from fastapi import FastAPI

from spillgate import ShedMiddleware

# Requests per second that each route could serve if the framework cost nothing.
NOMINAL = {"cpu": 200, "await-cpu": 200, "pool": 200, "threads": 200}


def burn(seconds):
    until = time.thread_time() + seconds
    while time.thread_time() < until:
        pass


def about(seconds):
    return seconds * random.uniform(0.8, 1.2)


@asynccontextmanager
async def busy_background(app):
    """A task that never rests: it gives the loop a turn after every 2 ms of CPU."""

    async def work():
        while True:
            burn(0.002)
            await asyncio.sleep(0)

    task = asyncio.create_task(work())
    yield
    task.cancel()


class Least:
    """What any middleware pays to give handlers a context and to see their answers, with nothing decided."""

    def __init__(self, app):
        self.app = app
        self.current = ContextVar("current")

    async def __call__(self, scope, receive, send):
        async def forward(message):
            await send(message)

        token = self.current.set(asyncio.current_task())
        try:
            await self.app(scope, receive, forward)
        finally:
            self.current.reset(token)


def build(lifespan=None):
    app = FastAPI(lifespan=lifespan)
    slots = asyncio.Semaphore(10)

    @app.get("/healthz")
    async def health():
        return {"ok": True}

    @app.get("/cheap")
    async def cheap():
        return {"ok": True}

    @app.get("/cheap-def")
    def cheap_def():
        return {"ok": True}

    @app.get("/cpu")
    async def cpu():
        burn(0.005)

    @app.get("/await-cpu")
    async def await_cpu():
        await asyncio.sleep(0.02)
        burn(0.005)

    @app.get("/pool")
    async def pool():
        async with slots:
            await asyncio.sleep(about(0.05))

    @app.get("/threads")
    def threads():
        time.sleep(about(0.2))

    @app.get("/wait")
    async def wait():
        await asyncio.sleep(0.4)

    return app


bare = build()
guarded = build()
guarded.add_middleware(ShedMiddleware)
least = build()
least.add_middleware(Least)
busy = build(busy_background)
busy.add_middleware(ShedMiddleware)
