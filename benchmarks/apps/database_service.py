"""A service whose bottleneck is inside PostgreSQL, where all of its workers share it.

Each query takes the next of 12 locks in turn and holds it for 100 ms, so together the workers can serve 120 a
second. PostgreSQL hands a lock to its waiters in order, and they use no CPU meanwhile.

Run it as: python -m benchmarks.apps.database_service APP WORKERS PORT
"""

import os
import socket
import sys
from contextlib import asynccontextmanager

import asyncpg
import uvicorn
from fastapi import FastAPI

from benchmarks.apps import counter
from benchmarks.support.postgres_server import USER
from spillgate import ShedMiddleware
from spillgate.lab.process import HOST

LOCKS, HOLD = 12, 0.1  # seconds
CAPACITY = LOCKS / HOLD
POOL = 100  # connections for each worker: far more than it can keep busy, so requests wait in the database
READY = "a worker is ready"

SCHEMA = f"""
CREATE SEQUENCE turns;
CREATE FUNCTION work() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(nextval('turns') % {LOCKS});
    PERFORM pg_sleep({HOLD});
END $$;
"""


@asynccontextmanager
async def connected(app):
    """The database's folder comes from the environment's DATABASE."""
    address = {"host": os.environ["DATABASE"], "port": 5432, "user": USER, "database": "postgres"}
    app.state.pool = await asyncpg.create_pool(
        **address, min_size=POOL, max_size=POOL, max_inactive_connection_lifetime=0
    )
    print(READY, flush=True)
    yield
    app.state.pool.terminate()


def bare():
    app = FastAPI(lifespan=connected)

    @app.get("/healthz")
    async def health():
        return {"ok": True}

    @app.get("/cheap")
    async def cheap():
        return {"ok": True}

    @app.get("/query")
    async def query():
        await app.state.pool.execute("SELECT work()")
        return os.getpid()

    return app


def capped():
    return counter.capped(bare())


def guarded():
    app = bare()
    app.add_middleware(ShedMiddleware)
    return app


def main(app, workers, port):
    """Each worker listens on a socket of its own, so that the kernel spreads connections as a balancer would.

    Under `uvicorn --workers` they share one, and the worker that is awake takes a whole burst of them.
    """
    build = {"bare": bare, "capped": capped, "guarded": guarded}[app]
    for _ in range(int(workers) - 1):
        if os.fork() == 0:
            break
    listener = socket.create_server((HOST, int(port)), reuse_port=True)
    config = uvicorn.Config(build(), access_log=False, log_level="warning", timeout_keep_alive=3600)
    uvicorn.Server(config).run([listener])


if __name__ == "__main__":
    main(*sys.argv[1:])
