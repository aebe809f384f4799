from heapq import heappop, heappush
from random import Random

import pytest

from spillgate.admission.tenancy.pool_waits import PoolWaits

SLOTS, LIMIT, QUICKEST = 10, 15, 0.05


def inferred_to_true_wait(length, bypasses=0.0):
    """Keeps LIMIT requests in a real first-come pool of SLOTS, and compares the waits of the later ones."""
    random, pool, now = Random(0), PoolWaits(), 0.0
    free_at, inside, waits = [0.0] * SLOTS, [], []
    for _ in range(3000):
        while len(inside) < LIMIT:
            if random.random() < bypasses:
                start, end = now, now + 0.001
            else:
                start = max(now, heappop(free_at))
                heappush(free_at, end := start + length(random))
            heappush(inside, (end, pool.enter(now), now, start))
        now, number, admitted, start = heappop(inside)
        least = 0.001 if bypasses else QUICKEST
        waits.append((pool.leave(number, now - admitted, True, least, now), start - admitted))
    inferred, true = zip(*waits[1000:], strict=True)
    return sum(inferred) / sum(true)


@pytest.mark.parametrize(
    "length",
    [
        lambda random: QUICKEST if random.random() < 0.9 else 1.0,
        lambda random: QUICKEST * random.uniform(1, 1.2),
        lambda random: QUICKEST + random.expovariate(5),
    ],
)
def test_the_wait_inside_is_inferred_however_the_work_varies(length):
    assert inferred_to_true_wait(length) == pytest.approx(1, abs=0.05)


def test_cache_hits_that_overtake_the_others_do_not_hide_the_wait():
    ratio = inferred_to_true_wait(lambda random: random.expovariate(5), bypasses=0.2)

    assert ratio == pytest.approx(1, abs=0.05)


def test_hardly_any_wait_is_inferred_where_any_request_can_overtake_all_others():
    random, pool, waits = Random(0), PoolWaits(), []
    inside = [(pool.enter(0.0), 0.0) for _ in range(LIMIT)]
    for now in range(1, 1000):
        number, admitted = inside.pop(random.randrange(LIMIT))
        waits.append(pool.leave(number, now - admitted, True, 1.0, now))
        inside.append((pool.enter(now), now))

    assert sum(waits[500:]) / 500 < 0.1 * LIMIT  # which is the mean hold
