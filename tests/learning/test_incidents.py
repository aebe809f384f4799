"""Shapes of trouble that public incident reports describe, each on a few seeds."""

import pytest

from spillgate.lab.sim.engine import run
from spillgate.lab.sim.scenario import Bottleneck, Change, RouteSpec, Scenario
from spillgate.lab.sim.workload import draw

pytestmark = pytest.mark.parametrize("seed", range(5))


def play(seed, duration, pool, routes, *changes):
    """Every route has 0.25 s of work on the pool."""
    specs = [RouteSpec(path="work", bottleneck="db", service_time=0.25, **each) for each in routes]
    scenario = Scenario(duration=duration, bottlenecks={"db": pool}, routes=specs, changes=list(changes))
    return run(draw(scenario, seed))


def test_a_busy_pool_catches_up_after_a_stall_that_callers_did_not_wait_out(seed):
    route = {"name": "work", "rate": 64, "timeout": 3, "on_timeout": "hang_up"}

    result = play(
        seed, 80, Bottleneck(kind="pool", size=20), [route], Change(at=20, bottleneck="db", stall=15)
    )

    assert result.summary(55).served >= 0.9


def test_an_overload_that_comes_in_waves_is_shed(seed):
    steady = {"name": "steady", "rate": 20, "timeout": 2, "on_timeout": "unseen"}
    waves = [
        steady | {"name": f"at {at}", "rate": None, "at_once": 100, "start": at} for at in range(20, 80, 3)
    ]

    result = play(seed, 80, Bottleneck(kind="pool", size=10), [steady, *waves])

    assert result.summary(50).goodput >= 40 / 3  # bare keeps nothing, and the best cap all 40


def test_callers_are_not_left_hanging_when_a_long_flood_resumes_after_a_lull(seed):
    rates = {10: 120, 30: 10, 31.5: 120}
    changes = [Change(at=at, route="work", rate=rate) for at, rate in rates.items()]
    route = {"name": "work", "rate": 20, "timeout": 2, "on_timeout": "unseen"}

    result = play(seed, 40, Bottleneck(kind="pool", size=10), [route], *changes)

    assert result.summary(30).no_answer == 0


def test_traffic_that_moves_to_a_roomy_region_with_cold_caches_is_served(seed):
    move = Change(at=40, over=4, route="work", rate=190, service_time=0.6)

    result = play(
        seed, 80, Bottleneck(kind="pool", size=200), [{"name": "work", "rate": 70, "timeout": 5}], move
    )

    assert result.summary(55).served >= 0.99


def test_the_limit_follows_a_pool_in_sight_that_shrinks_in_a_flood(seed):
    flood, shrink = Change(at=20, route="work", rate=240), Change(at=40, bottleneck="db", size=4)
    route = {"name": "work", "rate": 80, "timeout": 10}

    result = play(seed, 70, Bottleneck(kind="pool", size=40, local=True), [route], flood, shrink)

    assert result.summary(60).p50 <= 3 * 0.25


def test_every_route_is_served_again_once_an_outage_is_over_though_its_requests_still_hang(seed):
    routes = [{"name": "a", "rate": 160}, {"name": "b", "rate": 80}, {"name": "c", "rate": 50}]
    specs = [RouteSpec(service_time=0.005, timeout=6, **each) for each in routes]
    outage = [Change(at=10, route=each.name, hang=20, lasting=2) for each in specs]
    outage.append(Change(at=10.5, route="b", rate=1500))  # so that there is a limit

    result = run(draw(Scenario(duration=25, routes=specs, changes=outage), seed))

    assert result.summary(15).served == 1


def test_a_process_that_starts_in_a_flood_gets_a_thrashing_cpu_back(seed):
    route = RouteSpec(name="work", bottleneck="cpu", service_time=1.5, spread=0.5, rate=19, timeout=30)
    cpu = Bottleneck(kind="cpu", size=10, thrash=0.1)
    scenario = Scenario(duration=300, bottlenecks={"cpu": cpu}, routes=[route])

    assert run(draw(scenario, seed)).summary(200).goodput >= 0.7 * 10 / 1.5
