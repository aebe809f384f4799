"""The event loop as a hidden queue: handlers that use the CPU and never await."""

import asyncio
from random import Random

import pytest

from tests.support.asgi import Call, guarded, load, reply
from tests.support.virtual import burn, now, virtual

COST = 0.005


async def busy(scope, receive, send):
    if scope["path"] != "/healthz":
        burn(COST)
    await reply(send)


async def offer(app, rate, duration, **options):
    """Calls on a fixed schedule, with the time that each was due. A busy loop picks them up late."""
    calls, began = [], now()
    for index in range(round(rate * duration)):
        due = began + index / rate
        if due > now():
            await asyncio.sleep(due - now())
        calls.append((due, Call(app, **options)))
    await asyncio.gather(*(call for _, call in calls))
    return calls


def latencies(calls, status):
    return [call.answered_at - due for due, call in calls if call.status == status]


@virtual
async def test_a_loop_that_keeps_up_refuses_nothing_and_adds_no_delay():
    calls = await offer(guarded(busy, limit=None), rate=140, duration=3)

    served = latencies(calls, 200)
    assert len(served) == len(calls) and max(served) < 2 * COST


@virtual
async def test_a_flooded_loop_stays_busy_with_fresh_requests_and_recovers():
    app = guarded(busy, limit=None)

    last_two_seconds = (await offer(app, rate=800, duration=5))[2400:]
    await asyncio.sleep(1)
    afterwards = await offer(app, rate=100, duration=1)

    served = latencies(last_two_seconds, 200)
    assert len(served) >= 0.9 * 2 / COST
    assert max(served + latencies(last_two_seconds, 503)) < 0.15
    assert len(latencies(afterwards, 200)) == 100
    assert load(app) == (0, 0)


@virtual
async def test_critical_requests_and_health_checks_get_through_a_flooded_loop():
    app = guarded(busy, limit=None)

    _, critical, health = await asyncio.gather(
        offer(app, rate=800, duration=3, headers={"Spillgate-Criticality": "sheddable"}),
        offer(app, rate=100, duration=3),
        offer(app, rate=10, duration=3, path="/healthz"),
    )

    assert (len(latencies(critical, 200)), len(latencies(health, 200))) == (300, 30)


@virtual
async def test_a_busy_background_task_causes_no_refusals():
    async def background():
        while now() < 3:
            burn(0.002)
            await asyncio.sleep(0)

    _, calls = await asyncio.gather(background(), offer(guarded(busy, limit=None), rate=50, duration=3))

    assert len(latencies(calls, 200)) == 150


@virtual
async def test_a_burst_that_the_loop_can_clear_in_time_is_served_whole():
    app = guarded(busy, limit=None)

    calls = await asyncio.gather(*(Call(app) for _ in range(150)))

    assert {call.status for call in calls} == {200}


@virtual
async def test_a_caller_that_hangs_up_while_parked_in_a_burst_is_served_as_it_would_be_bare():
    app = guarded(busy, limit=None)
    calls = [Call(app) for _ in range(100)]

    calls[50].hang_up()
    await asyncio.gather(*calls)

    assert (calls[50].status, app.shedder.snapshot().admitted) == (200, 100)


@virtual
async def test_one_that_hangs_up_while_parked_in_a_flood_costs_no_work():
    app = guarded(busy, limit=None)
    flood = asyncio.create_task(offer(app, rate=800, duration=3))
    await asyncio.sleep(0.5)

    calls = [Call(app) for _ in range(100)]
    for call in calls:
        call.hang_up()
    await flood

    assert sum(call.status == 200 for call in calls) < 20
    assert app.shedder.snapshot().abandoned > 80


@virtual
async def test_shadow_mode_parks_nothing():
    calls = await offer(guarded(busy, limit=None, mode="shadow"), rate=800, duration=2)

    times = [call.answered_at for _, call in calls if call.status == 200]
    assert len(times) == 1600 and times == sorted(times)


@virtual
async def test_a_quick_route_is_served_beside_one_that_floods_the_loop():
    async def two_routes(scope, receive, send):
        burn(0.0001 if scope["path"] == "/quick" else COST)
        await reply(send)

    app = guarded(two_routes, limit=None)
    await offer(app, rate=100, duration=1, path="/quick")

    flood, quick = await asyncio.gather(offer(app, 800, 4), offer(app, 50, 4, path="/quick"))

    assert len(latencies(flood, 503)) > len(flood) / 2
    assert len(latencies(quick, 200)) >= 0.99 * len(quick)


async def accept(app, steps, seed):
    """New connections as uvloop accepts them: one on each turn of the loop, and read two turns later."""
    random, calls, due = Random(seed), [], 0.0

    async def connection(due):
        await asyncio.sleep(0)
        burn(0.0002)
        calls.append((due, call := Call(app)))
        await call

    async with asyncio.TaskGroup() as connections:
        for rate, until in steps:
            while (due := due + random.expovariate(rate)) < until:
                await asyncio.sleep(max(0, due - now()))
                connections.create_task(connection(due))
    return calls


@pytest.mark.parametrize("seed", range(4))
@virtual
async def test_a_flood_of_new_connections_is_seen_although_the_cpu_is_used_after_an_await(seed):
    async def query_and_render(scope, receive, send):
        await asyncio.sleep(0.02)
        await busy(scope, receive, send)

    calls = await accept(guarded(query_and_render, limit=None), [(130, 4), (750, 12)], seed)

    late = [(due, call) for due, call in calls if due > 10]
    assert sum(latency < 2 for latency in latencies(late, 200)) > 0.65 * 2 / COST
    assert max(latencies(late, 503)) < 1
