"""A quick, seeded part of `benchmarks.safety`. Small situations are chosen, by size alone, to save time."""

from functools import partial
from itertools import count, islice
from statistics import median

from benchmarks import safety
from benchmarks.simulated import situations

FIRST = 5000  # neither tuned on nor reported


def small(build, most_requests):
    def requests(scenario):
        rates = [each.rate or 0 for each in (*scenario.routes, *scenario.changes)]
        loops = sum((route.callers or 0) / (route.think + route.service_time) for route in scenario.routes)
        return (sum(rates) + loops) * scenario.duration

    return (seed for seed in count(FIRST) if requests(build(seed)) <= most_requests)


def test_healthy_situations_lose_no_more_than_with_no_shedder():
    found = (safety.harm(seed) for seed in small(situations.healthy, 10_000))
    harms = list(islice((each for each in found if each is not None), 40))

    assert sum(each <= 0.005 for each in harms) >= 0.9 * len(harms)


def test_replicas_that_share_a_bottleneck_keep_the_goodput_of_the_best_cap():
    seeds = islice(small(situations.replicas, 30_000), 5)

    ours, bare, latency, _ = zip(*map(partial(safety.against_best, situations.replicas), seeds), strict=True)

    assert median(ours) >= 0.97 and min(ours) >= 0.8 and median(bare) < 0.5
    assert median(latency) <= 3


def test_stated_deadlines_lock_nobody_out():
    ours, _, refused_after = zip(
        *map(safety.deadlines, islice(small(situations.deadlines, 20_000), 8)), strict=True
    )

    assert median(ours) >= 0.9 and max(refused_after) <= 0.01


def test_a_flood_of_slow_work_is_refused_within_four_service_times():
    firsts = [safety.slow_onset(seed)[0] for seed in range(FIRST, FIRST + 8)]

    assert max(firsts) <= 4
