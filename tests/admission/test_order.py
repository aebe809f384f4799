"""Who goes next, and who is evicted."""

from spillgate import Criticality, Reason, Shedder
from tests.support.virtual import now, virtual
from tests.support.work import begin, finish


@virtual
async def test_waiters_start_by_tier_whatever_their_order_of_arrival():
    shedder = Shedder(limit=1, clock=now)
    await begin(shedder, 0.1)
    jobs = [await begin(shedder, 0.1, criticality=tier) for tier in Criticality]

    await finish(*jobs)

    assert [job.started for job in jobs] == [0.4, 0.3, 0.2, 0.1]


@virtual
async def test_first_attempts_go_before_retries_but_not_before_a_higher_tier():
    shedder = Shedder(limit=1, clock=now)
    await begin(shedder, 0.1)
    lower = await begin(shedder, 0.1, criticality="sheddable_plus")
    retry = await begin(shedder, 0.1, attempt=2)
    first = await begin(shedder, 0.1)

    await finish(lower, retry, first)

    assert (first.started, retry.started, lower.started) == (0.1, 0.2, 0.3)


@virtual
async def test_a_full_queue_evicts_its_least_valuable_waiter_for_a_better_newcomer():
    shedder = Shedder(limit=1, max_queue=2, clock=now)
    await begin(shedder, 0.1)
    lowest = await begin(shedder, 0.1, criticality="sheddable")
    lower = await begin(shedder, 0.1, criticality="sheddable_plus")
    newcomer = await begin(shedder, 0.1)

    await finish(lowest, lower, newcomer)

    assert (lowest.reason, lowest.ended) == (Reason.OVERLOAD, 0)
    assert (newcomer.started, lower.started) == (0.1, 0.2)


@virtual
async def test_a_full_queue_refuses_a_newcomer_that_is_no_better():
    shedder = Shedder(limit=1, max_queue=1, clock=now)
    jobs = [await begin(shedder, 0.1) for _ in range(3)]

    await finish(*jobs)

    assert [job.reason for job in jobs] == [None, None, Reason.OVERLOAD]
