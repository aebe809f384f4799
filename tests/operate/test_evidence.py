"""What an operator is told of each route, of one refusal and of work that has become slower."""

import asyncio
import json
import os
import signal
import sys
import time
from contextlib import suppress

import httpx
import pytest

from spillgate import Criticality, Reason, Refused, Rule, Shedder, ShedMiddleware
from spillgate.admission.events import SheddingStarted, Slowed
from spillgate.lab.process import serve
from spillgate.observe.catalog import Source
from spillgate.observe.status import StatusPage
from tests.support.asgi import Call, full, guarded, reply, start
from tests.support.traffic import Traffic
from tests.support.virtual import now, virtual
from tests.support.waiting import eventually


@virtual
async def test_each_route_has_its_own_load_latency_and_demand():
    pool, shedder = asyncio.Semaphore(10), Shedder(clock=now)

    async def app(scope, receive, send):
        if scope["path"] == "/search":
            async with pool:
                await asyncio.sleep(0.1)
        else:
            await asyncio.sleep(0.03)
        await reply(send)

    async def offer(path, *steps):
        for rate, seconds in steps:
            for _ in range(rate * seconds):
                calls.append(Call(shed, path))
                await asyncio.sleep(1 / rate)

    shed, source, calls = ShedMiddleware(app, shedder=shedder), Source([shedder]), []
    await asyncio.gather(offer("/search", (50, 5), (300, 20)), offer("/about", (20, 25)))

    search, about = shedder.snapshot().routes
    assert (search.offered, search.goodput, search.refused) == pytest.approx((300, 100, 200), rel=0.1)
    assert (search.baseline, search.demand) == pytest.approx((0.1, 3), rel=0.15) and search.latency > 0.12
    assert (about.goodput, about.refused, about.latency) == pytest.approx((20, 0, 0.03), rel=0.1)
    assert source.read()["route.demand"] == {("enforce", "GET /search"): search.demand}
    assert source.read()["route.offered"]["enforce", "GET /about"] == 500
    await asyncio.gather(*calls)


@pytest.mark.parametrize("options", [{"limit": None}, {"limit": 5}, {"limit": None, "mode": "shadow"}])
@virtual
async def test_an_answer_to_a_caller_who_has_left_is_no_goodput(options):
    app = guarded(**options)
    source = Source([app.shedder])
    stays, leaves = await start(app, "/hold"), await start(app, "/hold")

    leaves.hang_up()
    await asyncio.sleep(1)
    app.app.finish.set()
    await stays, await leaves

    assert [sum(source.read()[name].values()) for name in ("route.served", "route.good")] == [2, 1]


def routes_of(shedder):
    return {route for lane in shedder.snapshot().lanes for route in lane.routes}


@pytest.mark.parametrize("route_by", ["operationName", lambda body: json.loads(body)["operationName"]])
@virtual
async def test_a_key_of_the_body_names_the_route_and_the_app_still_gets_that_body(route_by):
    app = guarded(limit=None, rules={"/graphql": Rule(route_by=route_by)})
    names = "Cart", "Search", "<b>no name</b>", 7, "x" * 200
    bodies = [json.dumps({"operationName": name}).encode() for name in names] + [b"[", b"[]", b" " * 10**5]

    calls = [await Call(app, "/graphql", "POST", body=body) for body in bodies]

    assert [call.body for call in calls] == bodies
    assert routes_of(app.shedder) == {"POST /graphql", "POST /graphql Cart", "POST /graphql Search"}


@virtual
async def test_names_from_a_query_count_too_and_are_bounded():
    app = guarded(limit=None, rules={"/rpc": Rule(route_by="method")})

    for number in range(1000):
        await Call(app, "/rpc", query_string=b"method=m%d" % number)

    for _ in range(4):
        await Call(app, "/rpc", query_string=b"method=real")

    assert {"GET /rpc m0", "GET /rpc real"} < routes_of(app.shedder) and len(routes_of(app.shedder)) == 18


@virtual
async def test_a_refusals_id_leads_to_its_moment():
    app = await full(tenant="header:X-Tenant")
    headers = {"x-tenant": "acme", "spillgate-criticality": "sheddable"}
    refused = [await Call(app, "/search", headers=headers) for _ in range(3)]
    other = await Call(app, "/search")

    found = app.shedder.explain(refused[0].headers["spillgate-refusal-id"])

    assert (found.reason, found.route, found.tenant) == (Reason.OVERLOAD, "GET /search", "acme")
    assert (found.criticality, found.limit, found.in_flight, found.count) == (Criticality.SHEDDABLE, 1, 1, 3)
    assert found.at == pytest.approx(time.time(), abs=60)
    assert app.shedder.explain(other.headers["spillgate-refusal-id"]).tenant is None
    assert app.shedder.explain("unheard of") is None


@pytest.mark.parametrize(("client", "tenant"), [("127.0.0.1", "acme"), ("10.0.0.9", "a tenant")])
@virtual
async def test_the_page_names_a_refusals_tenant_only_on_its_own_host(client, tenant):
    app = await full(tenant="header:X-Tenant")
    refused = await Call(app, headers={"x-tenant": "acme"})
    query = b"refusal=" + refused.headers["spillgate-refusal-id"].encode()

    page = await Call(StatusPage(app.shedder), query_string=query, client=(client, 1))

    assert json.loads(page.body)["tenant"] == tenant


@virtual
async def test_an_event_tells_of_a_dependency_that_has_slowed_and_needs_no_limit(caplog):
    events = []
    shedder = Shedder(clock=now, on_event=events.append)
    for until, seconds in ((20, 0.1), (60, 0.5)):
        (traffic := Traffic(shedder, until)).send(None, 50, seconds)
        await traffic.finish()

    (slowed,) = (each for each in events if isinstance(each, Slowed))
    assert (slowed.before, slowed.after) == pytest.approx((0.1, 0.5), rel=0.2)
    assert "no limit is needed" in caplog.text and shedder.snapshot().refused == 0


@virtual
async def test_a_page_that_has_just_been_opened_has_the_last_quarter_of_an_hour():
    shedder = Shedder(clock=now)
    page = StatusPage(shedder)
    for until, rate in ((500, 2), (1000, 6)):
        (traffic := Traffic(shedder, until)).send(None, rate, 0.1)
        await traffic.finish()

    history = page.data()["history"]

    assert history[0]["at"] == -900 and len(history) < 200
    assert sum(each["offered"] for each in history[:30]) / 30 == pytest.approx(2, rel=0.2)
    assert sum(each["offered"] for each in history[50:80]) / 30 == pytest.approx(6, rel=0.2)


def test_gunicorns_workers_show_their_pages_while_full_and_explain_each_others_refusals(tmp_path):
    options = "-k spillgate.server.gunicorn.Worker --workers 2 --threads 1 -b 127.0.0.1:{port}"
    command = [sys.executable, "-m", "gunicorn", *options.split(), "tests.operate.flask_service:app"]
    with serve(command, env={"PROMETHEUS_MULTIPROC_DIR": str(tmp_path)}) as server:
        client = httpx.Client(base_url=server.url, headers={"connection": "close"}, verify=False)

        def page(query="data"):
            return client.get(f"/spillgate?{query}").json()

        def occupy():
            with suppress(httpx.TimeoutException):
                refusals.append(client.post("/rpc", json={"method": "nap", "seconds": 100}, timeout=0.3))
            return page()["in_flight"] == 2 and refusals

        refusals = []
        eventually(lambda: len(page()["workers"]) == 2 and occupy())

        query = "refusal=" + refusals[0].headers["spillgate-refusal-id"]
        eventually(lambda: all((page(query) or {}).get("route") == "POST /rpc nap" for _ in range(20)))
        eventually(lambda: 'route="POST /rpc nap"' in client.get("/metrics").text)
        assert "<title>Spillgate" in client.get("/spillgate/").text
        os.killpg(server.pid, signal.SIGKILL)  # or it would wait for the naps


async def flood_a_hidden_pool(shedder, *steps):
    """Ten slots of 0.1 s on another host."""
    free_at, tasks = [0.0] * 10, []

    async def work():
        with suppress(Refused):
            async with shedder.admit(route="work"):
                free_at.sort()
                free_at[0] = max(now(), free_at[0]) + 0.1
                await asyncio.sleep(free_at[0] - now())

    for rate, seconds in steps:
        for _ in range(rate * seconds):
            tasks.append(asyncio.create_task(work()))
            await asyncio.sleep(1 / rate)
    snapshot = shedder.snapshot()
    await asyncio.gather(*tasks)
    return snapshot


@pytest.mark.parametrize("calm", [5, 0])
@virtual
async def test_shadow_mode_refuses_as_enforcing_does_and_names_no_limit_that_it_cannot_know(calm):
    events = []
    shedders = Shedder(clock=now), Shedder(clock=now, mode="shadow", on_event=events.append)

    real, shadow = [await flood_a_hidden_pool(each, (50, calm), (200, 20)) for each in shedders]

    assert shadow.would_refuse == pytest.approx(real.refused, abs=400) and real.refused > 1000
    assert sum(isinstance(each, SheddingStarted) for each in events) == 1
    limits = [next(each.limit for each in one.lanes if "work" in each.routes) for one in (real, shadow)]
    assert limits[1] == (pytest.approx(limits[0], rel=0.3) if calm else None)
