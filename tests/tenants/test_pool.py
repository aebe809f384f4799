import pytest

from spillgate.admission.tenancy.pool import Pool


def pool_of_two():
    """Its size has shown, as the second request overtook the first. Four are inside since time 1."""
    pool = Pool()
    first, second = pool.enter(0.0), pool.enter(0.0)
    pool.leave(second, 1.0, True, 1.0)
    pool.leave(first, 1.0, True, 1.0)
    return pool, [pool.enter(1.0) for _ in range(4)]


def waits(pool, inside):
    return [pool.leave(number, end - 1, True, end) for number, end in zip(inside, (2, 3, 4, 5), strict=True)]


def test_a_request_waits_until_all_but_the_pools_size_of_its_elders_have_left():
    assert waits(*pool_of_two()) == [0, 0, 1, 2]


@pytest.mark.parametrize(("held", "served"), [(0.001, True), (0.5, False)])
def test_a_cache_hit_or_an_error_that_overtakes_the_others_says_nothing_of_the_pool(held, served):
    pool, inside = pool_of_two()

    pool.leave(pool.enter(1.0), held, served, 1.0 + held)

    assert waits(pool, inside) == [0, 0, 1, 2]


def test_nothing_waits_where_any_request_can_overtake_all_others():
    pool, inside = pool_of_two()
    for number in reversed(inside):
        pool.leave(number, 1.0, True, 2.0)

    assert [pool.leave(number, 1.0, True, 3.0) for number in [pool.enter(2.0) for _ in range(4)]] == [0] * 4
