"""One pool of each library that a look knows, behind the same small interface.

Each is opened with its size and with where it leads. It yields a function that takes a slot for some seconds.
Those in `BLOCKING` are for a `def` route.
"""

import asyncio
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from typing import NamedTuple

import aiohttp
import anyio
import asyncpg
import httpx
import httpx2
import psycopg_pool
import sqlalchemy
from sqlalchemy.ext.asyncio import create_async_engine

from benchmarks.support.postgres_server import USER


class Places(NamedTuple):
    database: str
    upstream: str  # it answers /sleep/<seconds>


def _guarded_by(new):
    @asynccontextmanager
    async def pool(size, places):
        slots = new(size)

        async def use(seconds):
            async with slots:
                await asyncio.sleep(seconds)

        yield use

    return pool


@asynccontextmanager
async def thread_semaphore(size, places):
    slots = threading.Semaphore(size)

    def use(seconds):
        with slots:
            time.sleep(seconds)

    yield use


@asynccontextmanager
async def def_threads(size, places):
    anyio.to_thread.current_default_thread_limiter().total_tokens = size
    yield time.sleep


@asynccontextmanager
async def to_thread(size, places):
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(size))

    async def use(seconds):
        await asyncio.to_thread(time.sleep, seconds)

    yield use


def _url(driver, places):
    return f"postgresql+{driver}://{USER}@/postgres?host={places.database}"


@asynccontextmanager
async def sqlalchemy_async(size, places):
    engine = create_async_engine(_url("asyncpg", places), pool_size=size, max_overflow=0)

    async def use(seconds):
        async with engine.connect() as connection:
            await connection.execute(sqlalchemy.select(sqlalchemy.func.pg_sleep(seconds)))

    await asyncio.gather(*(use(0.01) for _ in range(size)))
    yield use
    await engine.dispose()


@asynccontextmanager
async def sqlalchemy_sync(size, places):
    engine = sqlalchemy.create_engine(_url("psycopg", places), pool_size=size, max_overflow=0)

    def use(seconds):
        with engine.connect() as connection:
            connection.execute(sqlalchemy.select(sqlalchemy.func.pg_sleep(seconds)))

    yield use
    engine.dispose()


@asynccontextmanager
async def asyncpg_pool(size, places):
    async with asyncpg.create_pool(host=places.database, user=USER, min_size=size, max_size=size) as pool:

        async def use(seconds):
            await pool.execute("SELECT pg_sleep($1)", seconds)

        yield use


@asynccontextmanager
async def psycopg_async(size, places):
    address = f"host={places.database} user={USER}"
    async with psycopg_pool.AsyncConnectionPool(address, min_size=size, open=False) as pool:

        async def use(seconds):
            async with pool.connection() as connection:
                await connection.execute("SELECT pg_sleep(%s)", [seconds])

        await pool.wait()
        yield use


@asynccontextmanager
async def psycopg_sync(size, places):
    with psycopg_pool.ConnectionPool(
        f"host={places.database} user={USER}", min_size=size, open=False
    ) as pool:

        def use(seconds):
            with pool.connection() as connection:
                connection.execute("SELECT pg_sleep(%s)", [seconds])

        pool.wait()
        yield use


def _httpx_async(library):
    @asynccontextmanager
    async def pool(size, places):
        limits = library.Limits(max_connections=size, max_keepalive_connections=size)
        async with library.AsyncClient(
            base_url=places.upstream, limits=limits, timeout=60, verify=False
        ) as client:

            async def use(seconds):
                await client.get(f"/sleep/{seconds}")

            yield use

    return pool


@asynccontextmanager
async def httpx_sync(size, places):
    limits = httpx.Limits(max_connections=size, max_keepalive_connections=size)
    with httpx.Client(base_url=places.upstream, limits=limits, timeout=60, verify=False) as client:
        yield lambda seconds: client.get(f"/sleep/{seconds}")


@asynccontextmanager
async def aiohttp_pool(size, places):
    async with aiohttp.ClientSession(places.upstream, connector=aiohttp.TCPConnector(limit=size)) as session:

        async def use(seconds):
            async with session.get(f"/sleep/{seconds}") as response:
                await response.read()

        yield use


# With what the log calls each.
POOLS = {
    "asyncio.Semaphore": (_guarded_by(asyncio.Semaphore), "a semaphore"),
    "anyio.Semaphore": (_guarded_by(anyio.Semaphore), "a semaphore"),
    "anyio.CapacityLimiter": (_guarded_by(anyio.CapacityLimiter), "a capacity limiter"),
    "threading.Semaphore": (thread_semaphore, "a semaphore"),
    "def threads": (def_threads, "a thread"),
    "to_thread": (to_thread, "a thread"),
    "SQLAlchemy, async": (sqlalchemy_async, "a SQLAlchemy pool"),
    "SQLAlchemy, sync": (sqlalchemy_sync, "a SQLAlchemy pool"),
    "asyncpg": (asyncpg_pool, "an asyncpg pool"),
    "psycopg, async": (psycopg_async, "a psycopg pool"),
    "psycopg, sync": (psycopg_sync, "a psycopg pool"),
    "httpx, async": (_httpx_async(httpx), "an httpx pool"),
    "httpx, sync": (httpx_sync, "an httpx pool"),
    "httpx2": (_httpx_async(httpx2), "an httpx pool"),
    "aiohttp": (aiohttp_pool, "an aiohttp pool"),
}
BLOCKING = {"threading.Semaphore", "def threads", "SQLAlchemy, sync", "psycopg, sync", "httpx, sync"}
