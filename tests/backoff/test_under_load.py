"""The caller's core against the server's, in the simulator."""

import pytest

from spillgate.backoff.channel import MAX_CHANNELS, Channels, Key
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.scenario import Bottleneck, Change, RouteSpec, Scenario
from spillgate.lab.sim.workload import draw
from spillgate.terms import Criticality


def flood(behaviour, slots, time, cap=None):
    """0.7x for 10 s, 4x for 40 s, and 0.7x again."""
    capacity = slots / time
    shape = {"name": "work", "bottleneck": "pool", "service_time": time, "timeout": max(2, 10 * time)}
    scenario = Scenario(
        duration=70,
        bottlenecks={"pool": Bottleneck(kind="pool", size=slots)},
        routes=[RouteSpec(**shape, rate=0.7 * capacity, behaviour=behaviour)],
        changes=[Change(at=at, route="work", rate=load * capacity) for at, load in ((10, 4), (50, 0.7))],
    )
    return run(draw(scenario, 0), cap), capacity


@pytest.mark.parametrize(
    ("slots", "time", "cap"), [(10, 0.05, None), (5, 0.2, None), (50, 1, None), (10, 0.1, 20)]
)
def test_the_server_stays_full_on_twice_its_capacity_and_recovers(slots, time, cap):
    result, capacity = flood("spillgate", slots, time, cap)

    settled = result.summary(30, 50)
    assert result.summary(0, 10).served == 1
    assert settled.sent <= 2.2 * capacity
    assert settled.goodput >= 0.95 * capacity
    assert result.summary(55).served >= 0.99


def test_hammering_callers_send_more_than_patient_ones_who_send_more_than_they_are_asked():
    hammering, patient = (flood(each, 5, 0.1)[0].summary(30, 50) for each in ("hammering", "patient"))

    assert hammering.sent > 2 * patient.sent > 2.2 * patient.offered


def test_the_table_of_destinations_is_bounded_and_keeps_what_is_in_use():
    channels, busy = Channels(), Key("busy", Criticality.CRITICAL, None, "")
    first = channels.open(busy, 0)

    for number in range(3 * MAX_CHANNELS):
        channels.open(busy._replace(destination=str(number)), 0)
        assert channels.open(busy, 0) is first

    assert len(list(channels)) == MAX_CHANNELS
