import asyncio
import re
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
from fastapi import FastAPI

import spillgate
from spillgate import Quota, Reason, Refused, Shedder, ShedMiddleware, Tenant
from tests.support.asgi import Call
from tests.support.traffic import Traffic
from tests.support.virtual import now, virtual


def limited(**quotas):
    return {"*": Tenant(quotas=quotas)}


@pytest.mark.parametrize("cost", [0.02, 2])
@pytest.mark.parametrize("resource", ["slot_seconds", "tokens", "requests"])
@virtual
async def test_a_flood_gets_its_quota_and_a_tenant_within_its_own_is_never_refused(resource, cost):
    each = {"slot_seconds": cost, "tokens": 500, "requests": 1}[resource]
    rate = 4 / cost
    quota = Quota(rate=rate * each, burst=max(rate, 8) * each)
    traffic = Traffic(
        Shedder(tenants=limited(**{resource: quota}), clock=now), 5 + 150 * cost + 10, 5 + 30 * cost
    )
    traffic.send("greedy", 5 * rate, cost, tokens=500)
    traffic.send("modest", rate / 4, cost, tokens=500)

    await traffic.finish()

    assert traffic.served["greedy"] / traffic.measured == pytest.approx(rate, rel=0.1)
    assert traffic.served["modest"] == traffic.offered["modest"]


def test_a_block_inside_a_request_is_neither_counted_nor_refused_again():
    shedder = Shedder(
        tenants=limited(requests=Quota(rate=0.001, burst=3), tokens=Quota(rate=0.001, burst=25))
    )

    for _ in range(3):
        with shedder.admit(tenant="a"):
            spillgate.charge(tokens=10)
            with shedder.admit(lane="database"):
                pass

    assert shedder.snapshot().admitted == 6


@virtual
async def test_a_bill_replaces_what_was_set_aside():
    shedder = Shedder(limit=99, tenants=limited(tokens=Quota(rate=1, burst=1050)), clock=now)

    async def work(tokens):
        try:
            async with shedder.admit(tenant="a"):
                spillgate.charge(tokens=tokens)
                await asyncio.sleep(1)
        except Refused as refused:
            return refused.retry_after

    await work(100)
    await asyncio.sleep(100)
    assert await asyncio.gather(*map(work, [100] * 10)) == [None] * 10


@virtual
async def test_the_hint_is_when_the_quota_recovers():
    shedder = Shedder(tenants=limited(tokens=10), clock=now)
    async with shedder.admit(tenant="a"):
        spillgate.charge(tokens=1010)

    with pytest.raises(Refused) as caught:
        await shedder.admit(tenant="a").__aenter__()

    assert caught.value.reason is Reason.QUOTA
    assert 100 <= caught.value.retry_after <= 110
    await asyncio.sleep(100.01)
    async with shedder.admit(tenant="a"):
        pass


@virtual
async def test_a_refusal_for_lack_of_room_spends_no_quota():
    shedder = Shedder(limit=1, max_wait=0, tenants=limited(requests=Quota(rate=1e-6, burst=1)), clock=now)

    async def enter():
        async with shedder.admit(tenant="b"):
            return "served"

    async with shedder.admit(tenant="a"):
        refusals = await asyncio.gather(*(enter() for _ in range(5)), return_exceptions=True)

    assert {refused.reason for refused in refusals} == {Reason.OVERLOAD}
    assert await enter() == "served"


@pytest.mark.parametrize("path", ["/async", "/child", "/def", "/to-thread", "/executor"])
def test_cpu_is_charged_to_the_tenant_that_spends_it_wherever_it_runs(monkeypatch, path):
    cpu, app = threading.local(), FastAPI()
    monkeypatch.setattr("spillgate.runtime.cpu.thread_time", lambda: getattr(cpu, "time", 0.0))
    shedder = Shedder(tenants=limited(cpu_seconds=1), clock=lambda: 0.0)
    app.add_middleware(ShedMiddleware, shedder=shedder, tenant="header:X-Tenant")

    def burn():
        cpu.time = getattr(cpu, "time", 0.0) + 21

    async def burn_later():
        await asyncio.sleep(0)
        burn()
        await asyncio.sleep(0)

    async def in_child():
        await asyncio.create_task(burn_later())

    async def to_thread():
        await asyncio.to_thread(burn)

    async def in_executor():
        with ThreadPoolExecutor(1) as pool:
            await asyncio.get_running_loop().run_in_executor(pool, burn)

    async def idle():
        for _ in range(20):
            await asyncio.sleep(0)

    routes = {"/async": burn_later, "/child": in_child, "/def": burn, "/to-thread": to_thread}
    for route, endpoint in {**routes, "/executor": in_executor, "/idle": idle}.items():
        app.get(route)(endpoint)

    def call(route, tenant):
        return Call(app, route, headers={"x-tenant": tenant})

    async def calls():
        await call("/idle", "first")
        await asyncio.gather(call("/idle", "bystander"), call(path, "burner"))
        return await call("/idle", "burner"), await call("/idle", "bystander")

    burner, bystander = asyncio.run(calls())

    assert (burner.status, burner.headers["spillgate-refused"], bystander.status) == (429, "quota", 200)
    assert 20 <= int(burner.headers["retry-after"]) <= 22


@pytest.mark.parametrize(
    ("make", "named"),
    [
        (lambda: Tenant(quotas={"cpu": 1}), "cpu_seconds"),
        (lambda: Tenant(quotas={"tokens": 0}), "rate"),
        (lambda: Tenant(weight=float("nan")), "weight"),
        (lambda: Tenant(criticality="critical", max_criticality="sheddable"), "max_criticality"),
        (lambda: Shedder(tenants={"a": 3}), "Tenant"),
        (lambda: Shedder(fleet="localhost:6379"), "redis://"),
        (lambda: ShedMiddleware(None, tenant="X-Tenant"), "header:"),
        (lambda: spillgate.charge(tokens=-1), "tokens"),
    ],
)
def test_a_mistake_is_named(make, named):
    with pytest.raises(ValueError, match=named):
        make()


@virtual
async def test_a_tenant_that_stays_over_its_quota_does_not_hide_overloads_from_the_log(caplog):
    plans = {"free": Tenant(quotas={"requests": Quota(rate=1e-6, burst=1)})}
    shedder = Shedder(limit=1, max_wait=0, tenants=plans, clock=now)

    async def call(tenant):
        with suppress(Refused):
            async with shedder.admit(tenant=tenant):
                await asyncio.sleep(0.01)

    for second in range(30):
        await call("free")
        if second in (5, 6, 20):
            await asyncio.gather(call("paying"), call("paying"))
        await asyncio.sleep(1)

    assert re.findall(r"shedding started \((\w+)\)", caplog.text) == ["quota", "overload", "overload"]
