"""The default, learned limit, through the middleware."""

import asyncio
from heapq import heappop, heappush
from random import Random

import pytest

from spillgate import Reason, Refused
from tests.support.asgi import Call, guarded, load, reply
from tests.support.virtual import now, virtual


def service(slots, seconds):
    pool = asyncio.Semaphore(slots)

    async def app(scope, receive, send):
        async with pool:
            await asyncio.sleep(seconds)
        await reply(send)

    return guarded(app, limit=None)


async def offer(app, rate, duration, *, hang_up=False):
    random, calls = Random(rate), []
    for _ in range(round(rate * duration)):
        await asyncio.sleep(random.expovariate(rate))
        calls.append(Call(app))
        if hang_up:
            calls[-1].hang_up()
    return calls


@virtual
async def test_work_waiting_for_a_full_thread_pool_stays_bounded():
    app = service(slots=40, seconds=0.2)
    await offer(app, 140, 4)

    calls = await offer(app, 800, 4)
    before = sum(call.status == 200 for call in calls)
    calls += await offer(app, 800, 2)
    in_flight, queued = load(app)
    served = sum(call.status == 200 for call in calls) - before
    await asyncio.sleep(5)

    assert 40 <= in_flight <= 100 and queued <= 20
    assert served >= 0.9 * 200 * 2


@virtual
async def test_callers_that_hang_up_at_once_get_nobody_else_refused():
    app = service(slots=10_000, seconds=1)

    _, honest = await asyncio.gather(offer(app, 100, 15, hang_up=True), offer(app, 20, 15))
    await asyncio.sleep(5)

    assert {call.status for call in honest} == {200}
    assert [lane.limit for lane in app.shedder.snapshot().lanes] == [None]


@virtual
async def test_a_refusal_that_escapes_a_handler_is_overload_but_promises_nothing():
    async def app(scope, receive, send):
        raise Refused(Reason.OVERLOAD, 2.5)

    call = await Call(guarded(app))

    assert (call.status, call.headers["retry-after"]) == (503, "3")
    assert "spillgate-refused" not in call.headers


async def flood_a_remote_model(seed, factor, trials=0, connections=10**6):
    """Its 20 slots of 1 s are out of sight. Returns the share of them that is served in 5 s, once settled."""
    random, free_at, pool, served = Random(seed), [0.0] * 20, asyncio.Semaphore(connections), []

    async def agent(scope, receive, send):
        async with pool:
            start = max(heappop(free_at), now())
            heappush(free_at, end := start + (0.03 if scope["query_string"] else random.uniform(0.5, 1.5)))
            await asyncio.sleep(end - now())
        await reply(send)

    async def ask():
        began, call = now(), Call(app)
        await asyncio.wait([call.task], timeout=5)
        call.hang_up()
        served.append(call.status == 200 and began > 15)

    app = guarded(agent, limit=None)
    for _ in range(trials):
        await Call(app, query_string=b"hello")
    async with asyncio.TaskGroup() as callers:
        while now() < 40:
            await asyncio.sleep(random.expovariate(20 * (0.7 if now() < 5 else factor)))
            callers.create_task(ask())
    return sum(served) / 25 / 20


@pytest.mark.parametrize("seed", range(3))
@virtual
async def test_a_few_quick_trial_requests_do_not_become_the_baseline(seed):
    assert await flood_a_remote_model(seed, 3, trials=1 + 2 * seed) > 0.85


@pytest.mark.parametrize("seed", range(3))
@virtual
async def test_a_connection_pool_in_sight_does_not_hide_the_narrower_model_behind_it(seed):
    assert await flood_a_remote_model(seed, 5, connections=100) > 0.85
