"""A quick, seeded part of `benchmarks.learning`, on small services that the controller was not tuned on."""

from statistics import median

import pytest

from benchmarks import families
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.search import best_cap
from spillgate.lab.sim.services import Service
from spillgate.lab.sim.workload import draw

SERVICES = [Service.draw(number, largest=30) for number in range(2000, 2015)]


def share_of_best_cap(scenario):
    workload = draw(scenario, 0)
    return run(workload).summary().goodput / best_cap(workload)[1].summary().goodput


def test_a_flood_is_served_about_as_well_as_under_the_best_cap():
    shares = [share_of_best_cap(families.flood(service)) for service in SERVICES]

    assert median(shares) >= 0.95
    assert min(shares) >= 0.7


def test_a_start_straight_into_overload_is_too():
    assert median(share_of_best_cap(families.cold_flood(service)) for service in SERVICES) >= 0.92


def test_a_tight_timeout_on_a_tiny_service_is_too():
    assert median(share_of_best_cap(families.tight(number)) for number in range(2000, 2015)) >= 0.85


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
