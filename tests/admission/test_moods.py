"""A queue is patient with a burst and strict under standing overload."""

import asyncio

from spillgate import Criticality, Reason, Shedder
from spillgate.admission.request import Request
from tests.support.virtual import now, virtual
from tests.support.work import Job, begin, finish, flood, run


@virtual
async def test_a_burst_that_clears_in_time_is_served_whole_and_in_order():
    shedder = Shedder(limit=10, clock=now)
    jobs = [Job(shedder, 0.05) for _ in range(150)]

    await finish(*jobs)

    assert [job.started for job in jobs] == [round(index // 10 * 0.05, 3) for index in range(150)]


@virtual
async def test_a_waiter_is_refused_as_stale_after_about_a_second():
    shedder = Shedder(limit=1, clock=now)
    await begin(shedder, 60)

    waiter = await run(shedder)

    assert waiter.reason is Reason.STALE
    assert 1 <= waiter.ended < 1.01


@virtual
async def test_patience_grows_with_the_service_time():
    shedder = Shedder(limit=1, clock=now)
    await run(shedder, 10)
    await begin(shedder, 10)

    assert (await run(shedder)).started == 20


@virtual
async def test_standing_overload_keeps_the_slots_busy_and_answers_quickly():
    shedder = Shedder(limit=5, clock=now)
    await flood(shedder, rate=400, duration=2, seconds=0.05)
    began = now()

    jobs = await flood(shedder, rate=400, duration=2, seconds=0.05)
    await finish(*jobs)

    assert sum(job.refused is None for job in jobs) >= 0.95 * 200
    waits = [(job.started or job.ended) - (began + index / 400) for index, job in enumerate(jobs)]
    assert max(waits) < 0.1


@virtual
async def test_a_queue_is_patient_again_once_the_overload_is_over():
    shedder = Shedder(limit=5, clock=now)
    await finish(*await flood(shedder, rate=400, duration=3, seconds=0.05))
    await asyncio.sleep(2)

    burst = [Job(shedder, 0.05) for _ in range(50)]
    await finish(*burst)

    assert not any(job.refused for job in burst)


@virtual
async def test_critical_work_is_served_inside_a_flood_of_sheddable_work():
    shedder = Shedder(limit=10, clock=now)

    lower, upper = await asyncio.gather(
        flood(shedder, rate=400, duration=4, seconds=0.1, criticality="sheddable"),
        flood(shedder, rate=50, duration=4, seconds=0.1),
    )
    await finish(*lower, *upper)

    assert not any(job.refused for job in upper)
    assert 120 < sum(job.refused is None for job in lower) < 300


@virtual
async def test_long_sheddable_work_cannot_take_the_last_slots_under_overload():
    shedder = Shedder(limit=10, clock=now)
    background = asyncio.create_task(
        flood(shedder, rate=10, duration=40, seconds=10, criticality="sheddable")
    )
    await asyncio.sleep(35)

    urgent = await run(shedder)

    assert urgent.started == 35
    await background


def test_a_loop_that_is_kept_busy_stays_strict_though_its_queue_empties():
    gate = Shedder().driver.gate
    lane = gate.parking.lane
    lane.mood.tighten(Criticality.CRITICAL, 0.0, lane)

    for step in range(100):
        gate.offer(Request(), step * 0.005, park=True)
        gate.parking.clear(1, 0.005, 0.0, False, step * 0.005)
    assert lane.mood.strict_below

    gate.offer(Request(), 2.0, park=True)
    assert not lane.mood.strict_below
