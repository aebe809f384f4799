"""What a new process does with what an earlier one learned."""

import asyncio
import json
import time
from contextlib import suppress
from math import inf
from random import Random

import httpx
import pytest
from fastapi import FastAPI

from benchmarks.league import Match
from benchmarks.simulated import kinds, remembering
from spillgate import Refused, Rule, Shedder, ShedMiddleware
from spillgate.admission.stats.demand import Load
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.workload import draw
from spillgate.memory.capacity import demand_of, multiples
from spillgate.memory.record import DAY, Learned, Overload, Usual
from spillgate.observe.status import StatusPage
from tests.support.virtual import now, virtual

SLOTS, HOLD = 10, 0.1
CAPACITY = SLOTS / HOLD


async def offer(shedder, load, seconds, hold=HOLD, routes=("work",)):
    """Even arrivals at a pool that is out of sight. Returns how many were refused."""
    random, free_at, before = Random(0), [0.0] * SLOTS, shedder.snapshot().refused

    async def call(route):
        with suppress(Refused):
            async with shedder.admit(route=route):
                slot = free_at.index(min(free_at))
                free_at[slot] = max(now(), free_at[slot]) + hold * random.uniform(0.8, 1.2)
                await asyncio.sleep(free_at[slot] - now())

    async with asyncio.TaskGroup() as calls:
        for number in range(round(load * CAPACITY * seconds)):
            calls.create_task(call(routes[number % len(routes)]))
            await asyncio.sleep(1 / load / CAPACITY)
    return shedder.snapshot().refused - before


def observed(**options):
    shedder = Shedder(clock=now, **options)
    return shedder, StatusPage(shedder)


def remembered(shedder):
    return {each.what: each for each in shedder.snapshot().memory}


def checked(folder, route, capacity=CAPACITY):
    learned = Learned({route: Usual(HOLD, 100, 0.02, 1, 0)}, {route: Overload(capacity, route, 0, 0)})
    (file := folder / "checked.json").write_bytes(learned.encode())
    return file


@pytest.mark.parametrize("routes", [("work",), ("one", "other")])
@pytest.mark.parametrize("load", [0.5, 0.9])
@virtual
async def test_a_new_process_knows_its_demand_before_any_overload(load, routes, tmp_path):
    first, _ = observed(memory=tmp_path)
    await offer(first, 0.5, 5, routes=routes)
    await offer(first, 2, 15, routes=routes)
    (second, page), (cold, cold_page) = observed(memory=tmp_path), observed()

    await offer(second, load, 2, routes=routes)
    assert page.data()["demand"] == pytest.approx(load, rel=0.15)
    await offer(cold, load, 2, routes=routes)
    assert cold_page.data()["demand"] is None


def test_a_capacity_is_the_whole_servers_however_unevenly_its_workers_are_loaded():
    flooded = [[Load("work", 50, 20, 0)], [Load("work", 190, 95, 0)], [Load("work", 5, 5, None)], []]
    calm = [[Load("work", 59, 59, None)], [Load("work", 1, 20, 0)], [], []]

    assert multiples(flooded) == {"work": 6}
    assert demand_of(calm, {"work": (120, "pool")}) == pytest.approx({"work": 0.5})
    assert demand_of(calm, {"work": (15, "pool")}) == pytest.approx({"work": 1})  # it serves more than that


@virtual
async def test_the_snapshot_and_the_page_say_what_is_remembered_from_where_and_since_when(tmp_path):
    await offer(Shedder(clock=now, memory=tmp_path), 0.5, 3)
    await asyncio.sleep(3600)
    shedder, page = observed(memory=tmp_path, memory_file=(file := checked(tmp_path, "work")))

    await offer(shedder, 0.5, 0.1)

    baseline, capacity = remembered(shedder).values()
    assert (baseline.route, baseline.source, capacity.source) == ("work", "this host", str(file))
    assert (baseline.value, baseline.age, capacity.value) == pytest.approx((HOLD, 3600, CAPACITY), rel=0.05)
    assert [row["source"] for row in json.loads(json.dumps(page.data()))["memory"]] == [
        "this host",
        str(file),
    ]


@virtual
async def test_it_expires_after_a_day(tmp_path):
    await offer(Shedder(clock=now, memory=tmp_path), 0.5, 3)

    await offer(later := Shedder(clock=lambda: now() + DAY + 1, memory=tmp_path), 0.5, 0.1)

    assert remembered(later) == {}


@pytest.mark.parametrize("slower", [5, 2, 0.2])
@virtual
async def test_a_deploy_that_changes_the_work_is_refused_nothing_and_is_what_is_remembered_next(
    slower, tmp_path
):
    first, _ = observed(memory=tmp_path)
    await offer(first, 0.5, 5)
    await offer(first, 2, 10)
    assert "capacity" in remembered(first)
    second, _ = observed(memory=tmp_path)

    assert await offer(second, 0.15, 60, hold=slower * HOLD) == 0
    assert remembered(second)["baseline"].value == pytest.approx(slower * HOLD, rel=0.1)
    assert "capacity" not in remembered(second)


@virtual
async def test_a_capacity_that_is_far_too_low_refuses_nothing(tmp_path):
    shedder, _ = observed(memory_file=checked(tmp_path, "work", capacity=1))

    assert await offer(shedder, 0.9, 10) == 0


@virtual
async def test_a_burst_that_was_waited_out_is_waited_out_after_a_restart(tmp_path):
    async def burst(shedder):
        return await offer(shedder, 0.5, 5) + await offer(shedder, 4, 2) + await offer(shedder, 0.5, 10)

    first = await burst(Shedder(clock=now, memory=tmp_path))

    assert first > 100 and await burst(Shedder(clock=now, memory=tmp_path)) == 0


@pytest.mark.parametrize(
    ("request_line", "route"),
    [("GET /orders/7", "GET /orders/{number}"), ("GET /orders/export", "export"), ("GET /nothing", None)],
)
@virtual
async def test_a_checks_request_stands_for_its_route_alone(request_line, route, tmp_path, caplog):
    app = FastAPI()

    @app.get("/orders/export")
    @app.get("/orders/{number}")
    async def order():
        pass

    shedder = Shedder(clock=now, memory_file=checked(tmp_path, request_line))
    guarded = ShedMiddleware(app, shedder=shedder, rules={"/orders/export": Rule(route="export")})
    async with httpx.AsyncClient(transport=httpx.ASGITransport(guarded), base_url="http://app") as client:
        for path in ("/orders/8", "/orders/export", "/nothing"):
            await client.get(path)

    assert {each.route for each in shedder.snapshot().memory} == {route} - {None}
    assert ("matches none of the app's routes" in caplog.text) == (route is None)


@pytest.mark.parametrize("off", [False, "off", "FALSE"])
@virtual
async def test_off_is_off_for_a_checks_file_too(off, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shedder = Shedder(clock=now, memory=off, memory_file=(file := checked(tmp_path, "work")))

    await offer(shedder, 0.5, 3)

    assert remembered(shedder) == {} and list(tmp_path.iterdir()) == [file]


@pytest.mark.parametrize("clock", [time.monotonic, lambda: time.monotonic()])
def test_a_shedder_under_a_test_or_with_its_own_clock_has_none(clock, monkeypatch):
    opened = []
    monkeypatch.setattr("spillgate.system.service.listening_address", lambda: "127.0.0.1:1")
    monkeypatch.setattr("spillgate.system.shelf.FileShelf.load", lambda shelf: opened.append(shelf))

    for is_a_test in (True, False):
        monkeypatch.setenv("PYTEST_CURRENT_TEST", "") if is_a_test else monkeypatch.delenv(
            "PYTEST_CURRENT_TEST"
        )
        with Shedder(clock=clock).admit():
            assert len(opened) == (clock is time.monotonic and not is_a_test)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "family", [kinds.autoscaling, kinds.rolling_restart, remembering.restart_into_a_flood]
)
def test_new_processes_in_a_flood_keep_its_goodput(family, seed):
    assert Match(family, seed).play(remembering.with_memory).score >= 0.9


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("change", [{"slower": 5}, {"slower": 2}, {"slower": 0.2}, {"larger": 4}], ids=str)
def test_a_healthy_deploy_serves_what_a_bare_one_does(change, seed):
    workload = draw(remembering.with_memory(remembering.deploy(seed, **change)), seed)

    assert run(workload).summary().served >= 0.99 * run(workload, inf).summary().served


@pytest.mark.parametrize("seed", [0, 2])
def test_restarts_throughout_a_flood_do_not_move_the_remembered_baseline(seed):
    scenario = remembering.with_memory(remembering.endless_restarts(seed, length=900))

    low, high = remembering.drift(run(draw(scenario, seed)))

    assert 1 / 1.5 <= low <= high <= 1.5
