import pytest

from spillgate import Reason, Shedder
from tests.support.virtual import now, virtual
from tests.support.work import begin, finish, run


@pytest.mark.parametrize("time_left", [0, -1])
@virtual
async def test_work_past_its_deadline_is_refused_with_no_hint_even_when_there_is_room(time_left):
    job = await run(Shedder(clock=now), time_left=time_left)

    assert (job.reason, job.refused.retry_after) == (Reason.EXPIRED, None)


@pytest.mark.parametrize("time_left", [0.2, 20])
@virtual
async def test_a_waiter_is_refused_while_its_caller_can_still_hear_it(time_left):
    shedder = Shedder(limit=1, clock=now)
    await begin(shedder, 60)

    waiter = await run(shedder, time_left=time_left)

    assert waiter.refused
    assert waiter.ended == pytest.approx(time_left * 0.9, abs=0.002)


@virtual
async def test_a_free_slot_is_never_denied_for_how_long_work_has_taken():
    shedder = Shedder(limit=1, clock=now)
    for _ in range(5):
        await run(shedder, 1, route="slow")

    assert (await run(shedder, route="slow", time_left=0.5)).refused is None


@virtual
async def test_work_that_cannot_finish_in_time_does_not_queue():
    shedder = Shedder(limit=1, clock=now)
    for _ in range(5):
        await run(shedder, 1, route="slow")
    await begin(shedder, 0.1)

    assert (await run(shedder, route="slow", time_left=0.5)).reason is Reason.EXPIRED
    assert (await run(shedder, route="other", time_left=0.5)).refused is None


@virtual
async def test_a_waiter_that_can_no_longer_finish_is_refused_when_its_turn_comes():
    shedder = Shedder(limit=1, clock=now)
    for _ in range(5):
        await run(shedder, 1, route="slow")
    await begin(shedder, 0.5)

    assert (await run(shedder, route="slow", time_left=1.2)).reason is Reason.EXPIRED


@virtual
async def test_admitted_work_runs_past_its_deadline():
    job = await run(Shedder(clock=now), 5, time_left=1)

    assert (job.refused, job.ended) == (None, 5)


@virtual
async def test_short_deadlines_do_not_harden_the_queue_for_others():
    shedder = Shedder(limit=1, clock=now)
    await run(shedder, 0.001)
    await begin(shedder, 0.8)
    patient = await begin(shedder, 0.001)

    hasty = [await run(shedder, time_left=0.01) for _ in range(70)]
    await finish(patient)

    assert all(job.refused for job in hasty)
    assert patient.refused is None


@virtual
async def test_a_distant_deadline_does_not_buy_an_endless_place_in_the_queue():
    shedder = Shedder(limit=1, clock=now)
    await begin(shedder, 3000)

    waiter = await run(shedder, time_left=1e9)

    assert waiter.reason is Reason.STALE
