"""Quotas on costs that are known only when the work ends, and on tenants that only the app can name."""

import asyncio
from random import Random
from typing import Annotated

import pytest
from fastapi import Depends, FastAPI, Header

import spillgate
from spillgate import Quota, Refused, Shedder, ShedMiddleware, Tenant
from spillgate.admission.policy import MOST_IDLE
from spillgate.admission.tenancy.prices import Prices
from tests.support.asgi import Call, load, reply
from tests.support.virtual import now, virtual

BURST = 20_000


def metered(**options):
    return Shedder(
        tenants={"*": Tenant(quotas={"tokens": Quota(rate=100, burst=BURST)})}, clock=now, **options
    )


async def task(shedder, tokens, seconds=1.0, estimate=None, **options):
    """What it was charged, or the refusal."""
    try:
        async with shedder.admit(**{"tenant": "a", **options}):
            if estimate is not None:
                spillgate.reserve(tokens=estimate)
            await asyncio.sleep(seconds)
            spillgate.charge(tokens=tokens)
    except Refused as refused:
        return refused
    return tokens


def spent(results):
    return sum(each for each in results if not isinstance(each, Refused))


@pytest.mark.parametrize("share", [1 / 4, 1 / 10, 1 / 50])
@pytest.mark.parametrize("seconds", [0.05, 1])
@pytest.mark.parametrize("limit", [None, 3])
@virtual
async def test_a_crowd_in_a_fresh_process_spends_one_to_two_bursts(share, seconds, limit):
    shedder, random = metered(limit=limit), Random(1)

    results = await asyncio.gather(
        *(task(shedder, share * BURST, seconds * random.uniform(0.5, 1.5)) for _ in range(200))
    )

    assert BURST <= spent(results) <= 2 * BURST


@virtual
async def test_cheap_work_is_not_refused_while_its_cost_is_unknown():
    shedder = metered()

    assert await asyncio.gather(*(task(shedder, 10) for _ in range(200))) == [10] * 200
    assert (shedder.snapshot().queued, shedder.snapshot().refused) == (0, 0)


@virtual
async def test_free_requests_do_not_hide_the_cost_of_another_route_and_a_new_tenant_starts_from_it():
    shedder = metered()
    await task(shedder, BURST / 4, route="complete")
    for _ in range(50):
        await task(shedder, 0, route="poll", tenant="b")

    results = await asyncio.gather(
        *(task(shedder, BURST / 4, route="complete", tenant="b") for _ in range(99))
    )

    assert BURST <= spent(results) <= 1.25 * BURST


@virtual
async def test_a_hint_counts_what_running_work_is_expected_to_cost():
    shedder = metered()
    await task(shedder, 15_000, tenant="earlier")

    *running, refused = await asyncio.gather(*(task(shedder, 15_000) for _ in range(3)))
    await asyncio.sleep(refused.retry_after - 1)

    assert running == [15_000] * 2 and 100 <= refused.retry_after <= 110
    assert await task(shedder, 1) == 1


@virtual
async def test_a_crowd_of_long_tasks_keeps_to_its_slot_seconds():
    shedder = Shedder(tenants={"*": Tenant(quotas={"slot_seconds": 8})}, clock=now)

    results = await asyncio.gather(*(task(shedder, 1, seconds=30) for _ in range(200)))

    assert 8 <= spent(results) <= 13


@virtual
async def test_an_estimate_replaces_the_usual_cost_and_what_is_left_can_be_read():
    shedder = metered()
    await task(shedder, 1)

    results = await asyncio.gather(*(task(shedder, 8000, estimate=8000) for _ in range(50)))
    async with shedder.admit(tenant="b"):
        spillgate.charge(tokens=1500)
        left = spillgate.current().quota_left("tokens"), spillgate.current().quota_left("images")

    assert (spent(results), left) == (24_000, (BURST - 1500, None))


def test_a_likely_typo_is_named_once_and_another_unit_is_not(caplog):
    with Shedder(tenants={"*": Tenant(quotas={"pages": 5})}).admit():
        for _ in range(3):
            spillgate.charge(page=5, watts=1)

    assert caplog.messages == ["no quota counts 'page', so it is not charged; did you mean 'pages'?"]


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
@virtual
async def test_a_dependency_names_the_tenant_that_is_charged_and_limited(mode):
    shedder, app, seen = metered(mode=mode), FastAPI(), set()
    app.add_middleware(ShedMiddleware, shedder=shedder, tenant="app")

    async def customer(x_user: Annotated[str, Header()]):
        await spillgate.identify(x_user)

    @app.get("/", dependencies=[Depends(customer)])
    async def complete():
        seen.add(spillgate.current().tenant)
        await asyncio.sleep(0.1)
        spillgate.charge(tokens=BURST / 4)

    greedy = await asyncio.gather(*(Call(app, headers={"x-user": "greedy"}) for _ in range(40)))
    modest = await asyncio.gather(*(Call(app, headers={"x-user": f"user{n}"}) for n in range(40)))

    served = sum(call.status == 200 for call in greedy)
    assert served == 40 if mode == "shadow" else 4 <= served <= 8
    assert {call.status for call in greedy} <= {200, 429} and {call.status for call in modest} == {200}
    assert len(seen) == 41 and shedder.snapshot().in_flight == 0


@virtual
async def test_an_unpriced_route_holds_back_only_itself_and_refuses_nobody_within_their_quota():
    shedder = metered()
    slow = asyncio.gather(*(task(shedder, 100, seconds=8, route="slow") for _ in range(10)))
    await asyncio.sleep(1)

    async with shedder.admit(tenant="a", route="other"):
        assert (now(), spillgate.current().quota_left("tokens")) == (1, BURST)
    assert await slow == [100] * 10


@virtual
async def test_one_free_answer_does_not_make_a_route_free():
    shedder = metered()
    await task(shedder, 0, tenant="a cache hit")

    assert spent(await asyncio.gather(*(task(shedder, BURST / 4) for _ in range(200)))) <= 2 * BURST


@virtual
async def test_an_event_stream_keeps_what_is_set_aside_for_it():
    async def stream(scope, receive, send):
        await reply(send, headers=[(b"content-type", b"text/event-stream")], more=True)
        await asyncio.sleep(1)
        spillgate.charge(tokens=BURST / 4)

    app = ShedMiddleware(stream, shedder=metered(), tenant="header:X-Tenant")
    await Call(app, headers={"x-tenant": "earlier"})

    assert sum(call.status == 200 for call in await asyncio.gather(*(Call(app) for _ in range(50)))) == 4


@virtual
async def test_a_block_in_a_background_task_is_charged_to_its_requests_tenant():
    shedder = metered()

    async def answer_first(scope, receive, send):
        await reply(send)
        await task(shedder, 15_000, tenant=None, lane="background")

    await Call(ShedMiddleware(answer_first, shedder=shedder, tenant=lambda scope: "a"))

    async with shedder.admit(tenant="a"):
        assert spillgate.current().quota_left("tokens") == pytest.approx(5000, abs=200)


@virtual
async def test_a_request_that_waits_in_identify_leaves_its_slot_to_other_tenants():
    async def complete(scope, receive, send):
        await spillgate.identify(scope["query_string"].decode())
        await asyncio.sleep(10)
        spillgate.charge(tokens=BURST / 4)
        await reply(send)

    app = ShedMiddleware(complete, shedder=metered(limit=20), tenant="app")
    *greedy, modest = await asyncio.gather(
        *(Call(app, query_string=b"a") for _ in range(100)), Call(app, query_string=b"b")
    )

    assert modest.answered_at < 11 and load(app) == (0, 0)
    assert 4 <= sum(call.status == 200 for call in greedy) <= 8


def test_a_full_table_of_prices_forgets_one_for_a_new_route_and_none_for_a_known_one():
    prices, routes = Prices(), [str(number) for number in range(MOST_IDLE + 1)]

    for route in (*routes, routes[-1]):
        prices.learn(route, "tokens", 5)

    assert [route for route in routes if prices.usual(route, "tokens") is None] == ["0"]
