"""Work inside work, and one guard that many share."""

import asyncio
from contextlib import AsyncExitStack

import pytest
from fastapi import FastAPI
from fastapi.testclient import TestClient

from spillgate import Refused, Shedder, ShedMiddleware
from spillgate.client import ThreadPoolExecutor
from tests.support.asgi import Call, load
from tests.support.virtual import now, settle, virtual


@pytest.mark.parametrize("path", ["/def", "/async"])
def test_a_route_does_not_wait_for_its_own_request(path):
    shedder, app = Shedder(limit=1, max_wait=0), FastAPI()
    app.get("/def")(shedder.admit()(lambda: "done"))

    @app.get("/async")
    @shedder.admit()
    async def work():
        return "done"

    app.middleware("http")(lambda request, call_next: call_next(request))  # it runs the app in a child task
    app.add_middleware(ShedMiddleware, shedder=shedder)

    assert (TestClient(app).get(path).json(), shedder.snapshot().in_flight) == ("done", 0)


@pytest.mark.parametrize(("limit", "seconds"), [(1, 9), (3, 3)])
@virtual
async def test_a_requests_children_take_turns_in_its_slot(limit, seconds):
    shedder = Shedder(limit=limit, clock=now)

    async def fan_out(scope, receive, send):
        await asyncio.gather(*(shedder.admit()(asyncio.sleep)(1) for _ in range(9)))

    await Call(app := ShedMiddleware(fan_out, shedder=shedder))

    assert (now(), load(app)) == (seconds, (0, 0))


def test_a_thread_of_a_thread_does_not_wait_for_either_parent():
    shedder = Shedder(limit=1, max_wait=0)

    @shedder.admit()
    def work(depth):
        with ThreadPoolExecutor(1) as pool:
            return 1 + pool.submit(work, depth - 1).result() if depth else 1

    assert (work(2), shedder.snapshot().in_flight) == (3, 0)


@virtual
async def test_a_child_that_outlives_its_request_keeps_the_slot():
    shedder, children = Shedder(limit=1, max_wait=0, clock=now), []
    work = shedder.admit()(asyncio.sleep)

    async def start_child(scope, receive, send):
        children.append(asyncio.create_task(work(5)))
        await settle()

    await Call(app := ShedMiddleware(start_child, shedder=shedder))
    with pytest.raises(Refused):
        await work(0)
    await children[0]

    assert load(app) == (0, 0)


@virtual
async def test_closing_a_generator_from_another_task_ends_its_own_work_and_no_bystanders():
    shedder, ended = Shedder(clock=now), []
    guard = shedder.admit()

    async def stream():
        async with guard as context:
            ended.append(context)
            yield

    async with AsyncExitStack() as stack:
        bystander = await stack.enter_async_context(guard)
        await asyncio.create_task(anext(generator := stream()))
        await generator.aclose()

        assert (bystander.is_admitted, ended[0].is_admitted) == (True, False)
    assert shedder.snapshot().in_flight == 0
