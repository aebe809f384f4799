"""Each real library's pool is found and named, with a real PostgreSQL. No test depends on real speed."""

import asyncio
import threading
from contextlib import asynccontextmanager, suppress

import pytest
import uvloop
from fastapi import Depends, FastAPI
from starlette.middleware.base import BaseHTTPMiddleware

from benchmarks.apps import pooled
from benchmarks.apps.pools import POOLS, Places
from benchmarks.support import postgres_server
from spillgate import Shedder, ShedMiddleware
from spillgate.lab.process import serve_asgi
from spillgate.runtime import stacks
from tests.support.asgi import Call
from tests.support.programs import missing
from tests.support.waiting import PATIENCE, eventually


@pytest.fixture(scope="module")
def places():
    if not postgres_server.installed():
        missing("PostgreSQL")
    with (
        postgres_server.postgres("SELECT") as database,
        serve_asgi("benchmarks.apps.pooled:upstream", "--lifespan", "off") as upstream,
    ):
        yield Places(database, upstream.url)


def bottleneck_of(shedder):
    return next((lane.bottleneck for lane in shedder.snapshot().lanes if lane.bottleneck), None)


async def flood_until_seen(app, shedder):
    calls = []
    async with asyncio.timeout(PATIENCE):
        while not (found := bottleneck_of(shedder)):
            calls.append(Call(app, "/work"))
            await asyncio.sleep(0.005)
    for call in reversed(calls):
        call.task.cancel()
    await asyncio.gather(*(call.task for call in calls), return_exceptions=True)
    return found


@pytest.mark.parametrize("name", POOLS)
def test_the_pool_is_named_although_the_app_runs_in_a_child_task(name, places):
    app, shedder = pooled.build(name, places, size=2, hold=0.1), Shedder()
    app.add_middleware(BaseHTTPMiddleware, dispatch=lambda request, call_next: call_next(request))
    app.add_middleware(ShedMiddleware, shedder=shedder)

    async def main():
        async with app.router.lifespan_context(app):
            return await flood_until_seen(app, shedder)

    found = uvloop.run(main())

    assert (found.routes, found.kind) == (("GET /work",), POOLS[name][1])
    assert found.place is None if name == "def threads" else found.place.startswith("pools.py:")


def test_a_wait_inside_a_dependency_that_yields_is_seen_with_its_line():
    app, shedder, slots = FastAPI(), Shedder(), asyncio.Semaphore(2)

    @asynccontextmanager
    async def connection():
        async with slots:
            yield

    async def dependency():
        async with connection():
            yield

    @app.get("/work", dependencies=[Depends(dependency)])
    async def work():
        await asyncio.sleep(1)

    found = asyncio.run(flood_until_seen(ShedMiddleware(app, shedder=shedder), shedder))

    line = connection.__wrapped__.__code__.co_firstlineno + 2
    assert str(found).endswith(f"requests of GET /work wait for a semaphore, at test_libraries.py:{line}")


def test_threads_that_admit_their_own_work_are_seen():
    shedder, slots, over, threads = Shedder(), threading.Semaphore(2), threading.Event(), []

    def work():
        with suppress(Exception), shedder.admit(route="job"), slots:
            over.wait()

    def add_one_and_look():
        threads.append(threading.Thread(target=work))
        threads[-1].start()
        return bottleneck_of(shedder)

    try:
        found = eventually(add_one_and_look)
    finally:
        over.set()
        for thread in threads:
            thread.join()

    assert (found.routes, found.kind) == (("job",), "a semaphore")


def test_each_line_of_the_table_belongs_to_a_pool_that_is_tested():
    assert {known.kind for known in stacks.KNOWN} - {"a FastA2A worker"} == {  # which tests/servers has
        stacks.EVENT,
        *(kind for _, kind in POOLS.values()),
    }
