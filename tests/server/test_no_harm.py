"""Odd but ordinary things that happen to a service, through the middleware."""

import asyncio
from contextlib import nullcontext
from random import Random

import httpx
import pytest

from spillgate import Backoff
from spillgate.admission import waiting
from spillgate.client.httpx import AsyncClient
from tests.support.asgi import Call, full, guarded, load, reply, start
from tests.support.virtual import burn, now, settle, virtual


async def offer(app, rate, duration, **options):
    """Poisson arrivals that keep to their schedule while the loop is blocked."""
    random, calls, due = Random(rate), [], now()
    for _ in range(round(rate * duration)):
        due += random.expovariate(rate)
        if due > now():
            await asyncio.sleep(due - now())
        calls.append(Call(app, **options))
    return calls


async def statuses(calls):
    return [call.status for call in await asyncio.gather(*calls)]


def pooled(slots, seconds, give_up=None):
    pool = asyncio.Semaphore(slots)

    async def app(scope, receive, send):
        if scope["path"] == "/blocking":
            burn(0.2)
            return await reply(send)
        try:
            async with asyncio.timeout(give_up):
                await pool.acquire()
        except TimeoutError:
            return await reply(send, status=500)
        await asyncio.sleep(seconds)
        pool.release()
        return await reply(send)

    return guarded(app, limit=None)


@virtual
async def test_a_route_that_blocks_the_loop_gets_no_other_refused():
    app = pooled(10, 0.05)

    healthy, blocking = await asyncio.gather(offer(app, 80, 30), offer(app, 1, 30, path="/blocking"))

    assert set(await statuses(healthy + blocking)) == {200}


@virtual
async def test_a_process_that_is_stopped_for_five_seconds_serves_its_backlog():
    app = pooled(10, 0.05)
    asyncio.get_running_loop().call_later(10, burn, 5)

    assert set(await statuses(await offer(app, 80, 25))) == {200}


@virtual
async def test_a_pool_that_gives_up_quickly_leads_to_refusals_in_place_of_errors():
    app = pooled(10, 0.1, give_up=0.02)
    await offer(app, 50, 10)

    answers = await statuses((await offer(app, 300, 20))[3000:])

    assert answers.count(503) > 3 * answers.count(500) and answers.count(200) > 800


@pytest.mark.parametrize("share", [0.3, 1])
@virtual
async def test_callers_that_stall_in_the_last_send_do_not_spoil_the_limit(share):
    inner, random = pooled(10, 0.2), Random(0)

    async def app(scope, receive, send):
        async def slow_send(message):
            if message["type"] == "http.response.body" and random.random() < share:
                await asyncio.sleep(0.1)
            await send(message)

        await inner(scope, receive, slow_send)

    await offer(app, 30, 10)

    assert (await statuses((await offer(app, 200, 30))[2000:])).count(200) >= 0.9 * 50 * 20


@virtual
async def test_a_distant_deadline_gains_a_stranger_nothing():
    async def work(scope, receive, send):
        await asyncio.sleep(0.1)
        await reply(send)

    app = guarded(work, limit=2)
    plain, stated = await asyncio.gather(
        offer(app, 40, 20), offer(app, 41, 20, headers={"Spillgate-Timeout-Ms": "600000"})
    )

    assert (await statuses(stated)).count(200) < 1.2 * (await statuses(plain)).count(200)
    assert app.shedder.snapshot().malformed_headers == 0


@virtual
async def test_switching_off_starts_those_who_wait():
    app = await full(max_wait=None)
    waiter = await start(app)
    assert load(app) == (1, 1)

    app.shedder.update(mode="off")

    assert (await waiter).status == 200 and now() < 0.1
    app.app.finish.set()


@virtual
async def test_queued_bodies_are_bounded_in_bytes(monkeypatch):
    monkeypatch.setattr(waiting, "MOST_QUEUED_BYTES", 10_000)
    app = await full(max_wait=None)

    def upload():
        call = Call(app, method="POST", headers={"content-length": "3000"})
        call._incoming.get_nowait()
        call.upload(b"x" * 3000)
        return call

    calls = [upload() for _ in range(5)]
    await settle()
    app.app.finish.set()

    assert await statuses(calls) == [200, 200, 200, 503, 503]


@virtual
async def test_every_delay_and_every_waiter_who_left_is_counted():
    app = await full(max_wait=None)
    served, leaver = await start(app), await start(app)
    await asyncio.sleep(0.5)

    leaver.hang_up()
    await leaver
    app.app.finish.set()
    await served

    snapshot = app.shedder.snapshot()
    assert (snapshot.admitted, snapshot.delayed, snapshot.abandoned, snapshot.refused) == (2, 1, 1, 0)


@virtual
async def test_a_burst_whose_callers_do_not_wait_for_the_answer_runs_whole():
    done = []

    async def work(scope, receive, send):
        await asyncio.sleep(0.1)
        done.append(scope)
        await reply(send)

    app = guarded(work, limit=None)
    calls = [await start(app) for _ in range(100)]
    (lane,) = app.shedder.snapshot().lanes
    assert (lane.limit, lane.ramp, lane.queued) == (None, 10, 90)

    for call in calls:
        call.hang_up()
    await asyncio.gather(*calls)

    assert len(done) == 100


@virtual
async def test_background_work_does_not_make_a_deadline_look_hopeless():
    async def work(scope, receive, send):
        await reply(send)
        await asyncio.sleep(5)

    app = guarded(work, limit=None, trust=True)

    assert set(await statuses(await offer(app, 5, 60, headers={"Spillgate-Timeout-Ms": "1000"}))) == {200}


def unlimited(seconds, status=lambda: 200):
    """A guarded service with no bottleneck. `seconds` gives each request's latency."""

    async def app(scope, receive, send):
        answer = status()
        await asyncio.sleep(seconds() if answer == 200 else 0.002)
        await reply(send, status=answer)

    return guarded(app, limit=None)


@pytest.mark.parametrize("seed", range(6))
@virtual
async def test_a_new_route_whose_first_answers_are_quick_is_not_held_to_their_pace(seed):
    random = Random(seed)
    app = unlimited(lambda: (0.3 if random.random() < 0.3 else 8) * random.uniform(0.7, 1.3))

    assert set(await statuses(await offer(app, 10, 60))) == {200}


@virtual
async def test_a_start_while_a_dependency_is_down_leaves_no_limit_behind():
    began = now()
    app = unlimited(lambda: 0.5, status=lambda: 500 if now() < began + 10 else 200)

    assert set(await statuses(await offer(app, 40, 30))) == {200, 500}


@virtual
async def test_a_dependency_that_slows_down_gradually_is_no_bottleneck():
    began, random = now(), Random(0)
    app = unlimited(lambda: min(2, max(0.2, (now() - began - 10) / 5)) * random.uniform(0.6, 1.4))

    assert set(await statuses(await offer(app, 40, 45))) == {200}


@virtual
async def test_a_route_whose_demand_rises_stays_out_of_an_unrelated_limit():
    pool, random = asyncio.Semaphore(4), Random(0)

    async def service(scope, receive, send):
        async with pool if scope["path"] == "/report" else nullcontext():
            await asyncio.sleep(random.uniform(0.7, 1.3))
        await reply(send)

    async def steps(path, *rates):
        return [call for rate, seconds in rates for call in await offer(app, rate, seconds, path=path)]

    app = guarded(service, limit=None)
    reports, others = await asyncio.gather(
        steps("/report", (2, 30), (12, 50)), steps("/other", (10, 50), (30, 30))
    )

    assert 503 in await statuses(reports) and set(await statuses(others)) == {200}


@virtual
async def test_a_fan_out_from_our_client_takes_no_longer_than_its_work():
    async def service(scope, receive, send):
        await asyncio.sleep(1.5)
        await reply(send)

    transport, began = httpx.ASGITransport(guarded(service, limit=4)), now()
    async with AsyncClient(transport=transport, backoff=Backoff(clock=now), timeout=30) as client:
        answers = await asyncio.gather(*(client.get("http://service/") for _ in range(24)))

    assert {each.status_code for each in answers} == {200} and now() - began == pytest.approx(9, abs=0.1)


@virtual
async def test_a_trivial_route_that_a_flood_slows_a_little_stays_out_of_its_limit():
    pool, flood_at = asyncio.Semaphore(10), now() + 5

    async def service(scope, receive, send):
        if scope["path"] == "/trivial":
            await asyncio.sleep(0.0002 if now() < flood_at else 0.0006)
        else:
            async with pool:
                await asyncio.sleep(0.05)
        await reply(send)

    async def flood():
        return await offer(app, 120, 5) + await offer(app, 800, 5)

    app = guarded(service, limit=None)
    flooded, trivial = await asyncio.gather(flood(), offer(app, 50, 10, path="/trivial"))

    assert 503 in await statuses(flooded) and set(await statuses(trivial)) == {200}
