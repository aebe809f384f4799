"""The demo's service: a FastAPI route that holds a connection from a small pool, as for a database."""

import asyncio

from fastapi import FastAPI

from spillgate import ShedMiddleware
from spillgate.lab.demo import HOLD, POOL


def bare() -> FastAPI:
    app = FastAPI()
    pool = asyncio.Semaphore(POOL)

    @app.get("/orders")
    async def orders() -> dict[str, list[int]]:
        async with pool:
            await asyncio.sleep(HOLD)
        return {"orders": [1, 2, 3]}

    return app


def guarded() -> FastAPI:
    app = bare()
    app.add_middleware(ShedMiddleware)
    return app
