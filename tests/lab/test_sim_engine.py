from math import factorial, inf

import pytest
from pytest import approx

from spillgate import Criticality
from spillgate.files.reading import InputError
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.scenario import Scenario
from spillgate.lab.sim.search import fair_cap
from spillgate.lab.sim.workload import draw


def workload(bottleneck=None, *, duration=1000, changes=(), others=(), seed=1, **keys):
    route = {"name": "work", "service_time": 1, "spread": 0, "timeout": 1000, **keys}
    scenario = Scenario(
        duration=duration,
        bottlenecks={"core": bottleneck} if bottleneck else {},
        routes=[{**route, "bottleneck": "core" if bottleneck else None}, *others],
        changes=changes,
    )
    return draw(scenario, seed)


def pool(size):
    return {"kind": "pool", "size": size}


def mean_latency(load):
    latencies = run(load, inf)._latencies
    return latencies.mean()


@pytest.mark.parametrize("spread", [0, 1])
def test_one_slot_follows_pollaczek_khinchine(spread):
    load = workload(pool(1), rate=0.5, spread=spread, duration=80_000)

    assert mean_latency(load) == approx(1 + 0.5 * (1 + spread**2) / (2 * (1 - 0.5)), rel=0.05)


@pytest.mark.parametrize("spread", [0, 1.5])
def test_a_shared_cpu_has_the_same_mean_latency_at_any_spread(spread):
    load = workload({"kind": "cpu", "size": 1}, rate=0.5, spread=spread, duration=80_000)

    assert mean_latency(load) == approx(1 / (1 - 0.5), rel=0.06)


def test_a_cap_refuses_what_erlang_b_predicts():
    terms = [8**n / factorial(n) for n in range(11)]

    refused = run(workload(rate=8, spread=1, duration=5000), 10).summary().refused

    assert refused == approx(terms[-1] / sum(terms), rel=0.07)


@pytest.mark.parametrize(
    ("bottleneck", "seconds"),
    [
        (None, 1),
        ({"kind": "cpu", "size": 4}, 2),
        ({"kind": "cpu", "size": 4, "thrash": 0.5}, 3),
        ({"kind": "batch", "size": 8, "slowdown": 2.5}, 2.5),
    ],
)
def test_eight_at_once_slow_each_other_as_the_bottleneck_says(bottleneck, seconds):
    assert run(workload(bottleneck, at_once=8), inf).summary().p50 == approx(seconds)


def test_closed_loop_callers_follow_littles_law():
    summary = run(workload(pool(2), callers=10, think=1), inf).summary()

    assert summary.goodput == approx(2, rel=0.01)
    assert summary.p50 == approx(10 / 2 - 1)


def test_work_that_outlives_its_caller_blocks_the_pool_unless_it_is_cancelled():
    def goodput(on_timeout):
        load = workload(pool(1), rate=2, spread=2, timeout=3, on_timeout=on_timeout)
        return run(load, inf).summary(500).goodput

    assert goodput("hang_up") == 0
    assert goodput("cancel") > 0.5


@pytest.mark.parametrize("cap", [inf, 5, None])
def test_a_seed_repeats_and_another_differs(cap):
    def summary(seed):
        return run(workload(pool(3), rate=6, spread=1, timeout=10, duration=200, seed=seed), cap).summary()

    assert summary(1) == summary(1)
    assert summary(1) != summary(2)


def test_bursts_keep_the_mean_rate():
    load = workload(rate=20, burst=10)

    assert len(load.times) == 10 * len(set(load.times)) == approx(20_000, rel=0.1)


def test_a_rate_steps_and_ramps():
    changes = [{"at": 100, "route": "work", "rate": 50}, {"at": 200, "over": 100, "route": "work", "rate": 0}]

    result = run(workload(rate=20, duration=400, changes=changes), inf)

    assert [result.summary(at, at + 100).offered for at in (0, 100, 200, 300)] == approx(
        [20, 50, 25, 0], rel=0.1
    )


def test_a_service_time_and_a_size_change_when_told():
    changes = [{"at": 100, "bottleneck": "core", "size": 6}, {"at": 200, "route": "work", "service_time": 3}]

    result = run(workload(pool(2), callers=10, duration=300, changes=changes), inf)

    assert [result.summary(at, at + 90).goodput for at in (10, 110, 210)] == approx([2, 6, 2], rel=0.03)


def test_a_pause_holds_back_an_answer():
    assert run(workload(at_once=1, changes=[{"at": 0.5, "pause": 2}]), inf).summary().p50 == 2.5


def test_routes_and_tiers_are_summed_apart():
    other = {"name": "other", "service_time": 1, "timeout": 99, "at_once": 3, "criticality": "Sheddable"}

    result = run(workload(at_once=5, others=[other]), inf)

    assert result.summary(route="work").requests == 5
    assert result.summary(tier=Criticality.SHEDDABLE).requests == 3


def test_too_many_requests_are_refused_before_any_is_drawn():
    with pytest.raises(InputError, match="10,000,000"):
        workload(rate=1e6, duration=1e6)


def test_with_no_bottleneck_the_best_cap_refuses_nothing():
    assert fair_cap(workload(rate=50, duration=30))[1].summary().refused == 0


def test_on_a_plateau_the_best_cap_is_near_the_knee():
    cap, result = fair_cap(workload(pool(10), rate=40, timeout=50, duration=200))

    assert 10 <= cap <= 15
    assert result.summary().goodput == approx(10, rel=0.03)


def test_the_search_passes_a_low_peak_to_make_room_for_a_bystander():
    streams = {"name": "streams", "service_time": 5, "timeout": 100, "rate": 20}

    _, result = fair_cap(workload(pool(2), rate=6, timeout=3, duration=100, others=[streams]))

    assert result.summary(route="streams").served > 0.99


def fleet(replicas, changes=(), **keys):
    route = {"name": "work", "service_time": 1, "spread": 0, "timeout": 1000, **keys}
    return draw(Scenario(duration=100, replicas=replicas, routes=[route], changes=changes), 1)


def test_each_replica_has_a_cap_of_its_own_and_its_share_of_the_traffic():
    even, uneven = (fleet({"count": 2, "weights": each}, at_once=1000) for each in ([1, 1], [9, 1]))

    assert run(even, 400).summary().served == 0.8
    assert run(uneven, 400).summary().served == approx(0.5, abs=0.03)


def test_a_replica_gets_no_traffic_until_it_joins():
    result = run(fleet({"count": 2}, [{"at": 50, "join": 2}], rate=200), 10)

    assert result.summary(60, 100).goodput == approx(2 * result.summary(10, 50).goodput, rel=0.05)


@pytest.mark.parametrize("cap", [inf, None])
def test_a_restart_fails_the_work_of_that_replica_alone(cap):
    summary = run(fleet({"count": 2}, [{"at": 0.5, "restart": 1}], at_once=1000), cap).summary()

    assert summary.served == approx(0.5, abs=0.05) and summary.no_answer == 0


def test_a_skewed_clock_does_not_move_a_deadline():
    load = fleet({"count": 4, "clock_skew": 100}, rate=5, timeout=5, send_deadline=True)

    assert run(load).summary().served == 1


def test_a_share_of_the_requests_hangs_for_a_while_and_fails():
    change = {"at": 100, "route": "work", "hang": 30, "lasting": 200, "share": 0.25}
    result = run(workload(rate=20, changes=[change]), inf)

    assert result.summary(100, 300).served == approx(0.75, abs=0.03)
    assert result.summary(0, 100).served == result.summary(300).served == 1


def test_a_stall_stops_all_work_in_a_bottleneck():
    load = workload(pool(1), at_once=2, changes=[{"at": 0.5, "bottleneck": "core", "stall": 10}])

    assert list(run(load, inf)._latencies) == approx([11, 12])


def test_a_pool_fails_those_that_wait_too_long():
    summary = run(workload({**pool(1), "give_up": 2.5}, at_once=10), inf).summary()

    assert (summary.served, summary.no_answer) == (0.3, 0)
