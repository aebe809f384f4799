"""A quick, seeded part of `benchmarks.learning`, on small services that the controller was not tuned on."""

from functools import cache
from statistics import median

import pytest

from benchmarks.simulated import families
from benchmarks.simulated.services import Service
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.scenario import Bottleneck, Change
from spillgate.lab.sim.search import best_cap
from spillgate.lab.sim.workload import draw

SERVICES = [Service.draw(number, largest=30) for number in range(2000, 2015)]


def share_of_best_cap(scenario):
    workload = draw(scenario, 0)
    return run(workload).summary().goodput / best_cap(workload)[1].summary().goodput


@cache
def shares(family):
    numbers = range(2000, 2015)
    members = map(family, numbers if family is families.tight else SERVICES)
    return [share_of_best_cap(scenario) for scenario in members]


def missed(reason):
    return pytest.mark.xfail(strict=True, reason=reason)


@pytest.mark.parametrize(
    ("family", "least"),
    [
        (families.flood, 0.95),
        (families.cold_flood, 0.92),
        (families.tight, 0.85),
    ],
)
def test_a_flood_is_served_about_as_well_as_under_the_best_cap(family, least):
    assert median(shares(family)) >= least


@pytest.mark.parametrize(
    ("family", "least"),
    [
        (families.flood, 0.7),
        pytest.param(families.cold_flood, 0.3, marks=missed("0%: on a CPU, work piles up before any ends")),
        (families.tight, 0.3),
    ],
)
def test_the_worst_of_those_floods_does_not_collapse(family, least):
    assert min(shares(family)) >= least


def test_calm_services_refuse_nothing():
    refused = [run(draw(families.calm(service), 0)).summary().refused for service in SERVICES]

    assert sorted(refused)[-2] == 0
    assert max(refused) <= 0.05


def test_refusals_stop_when_the_flood_does():
    for service in SERVICES[:8]:
        scenario = families.recovery(service)
        settled = scenario.measure_from + 8 * service.service_time
        assert run(draw(scenario, 0)).summary(settled).refused <= 0.01


@pytest.mark.parametrize("name", families.DISTURBANCES)
def test_a_service_with_no_bottleneck_is_not_refused_when_it(name):
    scenario = families.unbounded(2001, families.DISTURBANCES[name])

    summary = run(draw(scenario, 0)).summary()

    assert summary.served >= 0.995


@pytest.mark.parametrize("seed", range(3))
def test_a_second_flood_is_refused_without_waiting_for_a_new_proof(seed):
    service = Service(Bottleneck(kind="pool", size=20), 1.0, 0.3, 10, "hang_up", calm=0.5, flood=10)
    scenario = service.scenario((0.5, 30), (10, 40), (0.5, 60), (10, 20), measure_from=130)

    result = run(draw(scenario, seed))

    assert any(change.after is None for _, change in result.limits), "the first limit was never let go"
    assert result.summary().refusal_p99 < 6


def test_a_start_in_which_every_caller_times_out_still_finds_the_knee():
    service = Service(Bottleneck(kind="cpu", size=1, thrash=0.1), 10.0, 1.0, 100, "cancel", calm=0.5, flood=8)

    assert share_of_best_cap(families.cold_flood(service)) >= 0.6


def test_a_flood_long_ago_does_not_make_a_busier_and_slower_service_suspect():
    service = Service(Bottleneck(kind="pool", size=10), 0.2, 0.3, 60, "hang_up", calm=0.5, flood=4)
    scenario = service.scenario((0.5, 50), (4, 50), (0.5, 1500), (4, 100), measure_from=1600)
    scenario = families.changed(scenario, Change(at=30, bottleneck="core", size=50_000))
    scenario = families.changed(scenario, Change(at=325, route="work", service_time=2))

    result = run(draw(scenario, 0))

    assert result.summary(10, 20).refused > 0
    assert result.summary().refused == 0
