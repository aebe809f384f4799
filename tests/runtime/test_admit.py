"""`Shedder.admit()` in asyncio."""

import asyncio

import pytest

from spillgate import Criticality, Reason, Refused, Shedder, current
from tests.support.virtual import now, settle, virtual
from tests.support.work import begin, finish, run


@virtual
async def test_an_error_passes_through_and_frees_the_slot():
    shedder = Shedder(limit=1, clock=now)

    with pytest.raises(KeyError):
        async with shedder.admit():
            raise KeyError

    assert shedder.snapshot().in_flight == 0


@virtual
async def test_cancelled_work_and_cancelled_waiters_leave_nothing_behind():
    shedder = Shedder(limit=1, clock=now)
    running, waiting, last = [await begin(shedder, 10) for _ in range(3)]

    waiting.task.cancel()
    running.task.cancel()
    await finish(last)

    assert (waiting.started, last.started) == (None, 0)
    assert shedder.snapshot().in_flight == shedder.snapshot().queued == 0


@pytest.mark.parametrize("cancel_first", [True, False])
@virtual
async def test_a_waiter_cancelled_as_it_is_given_a_slot_passes_the_slot_on(cancel_first):
    shedder = Shedder(limit=1, clock=now)
    async with shedder.admit():
        unlucky, next_up = await begin(shedder), await begin(shedder)
        if cancel_first:
            unlucky.task.cancel()
    unlucky.task.cancel()

    await finish(next_up)

    assert (unlucky.started, next_up.started) == (None, 0)


@virtual
async def test_the_task_that_holds_a_permit_re_enters_for_free():
    shedder = Shedder(limit=1, max_wait=0, clock=now)

    async with shedder.admit():
        async with Shedder(clock=now).admit(), shedder.admit(route="inner"), shedder.admit():
            assert shedder.snapshot().in_flight == 1
        assert shedder.snapshot().in_flight == 1

    assert shedder.snapshot().in_flight == 0


@virtual
async def test_a_child_task_queues_like_any_other():
    shedder = Shedder(limit=1, clock=now)

    async with shedder.admit():
        child = await run(shedder)

    assert child.reason is Reason.STALE


@virtual
async def test_naming_another_lane_takes_a_slot_there():
    shedder = Shedder(limit=1, max_wait=0, clock=now)
    await begin(shedder, lane="database")

    async with shedder.admit():
        with pytest.raises(Refused):
            async with shedder.admit(lane="database"):
                pass


@virtual
async def test_one_guard_serves_many_tasks_at_once():
    shedder = Shedder(limit=2, clock=now)
    guard = shedder.admit()

    async def work(seconds):
        async with guard:
            await asyncio.sleep(seconds)
        return round(now(), 3)

    assert await asyncio.gather(work(0.5), work(0.1), work(0.1)) == [0.5, 0.1, 0.2]
    assert shedder.snapshot().in_flight == 0


@virtual
async def test_a_generator_closed_by_another_task_frees_its_slot():
    shedder = Shedder(limit=1, clock=now)

    async def stream():
        async with shedder.admit():
            yield

    chunks = stream()
    await asyncio.ensure_future(anext(chunks))
    assert shedder.snapshot().in_flight == 1
    await chunks.aclose()

    assert shedder.snapshot().in_flight == 0


@virtual
async def test_a_decorator_guards_each_call_under_the_name_of_the_function():
    shedder = Shedder(limit=1, max_wait=0, clock=now)

    @shedder.admit()
    async def double(number):
        await asyncio.sleep(1)
        return 2 * number

    served, refused = await asyncio.gather(double(2), double(3), return_exceptions=True)

    assert served == 4 and isinstance(refused, Refused)
    assert shedder.snapshot().lanes[0].routes == (double.__qualname__,)


def test_decorating_a_generator_is_an_error():
    with pytest.raises(TypeError, match="generator"):
        Shedder().admit()(lambda: (yield))


@virtual
async def test_plain_with_on_a_loop_is_an_error_even_when_there_is_room():
    shedder = Shedder(clock=now)

    with pytest.raises(RuntimeError, match="async with"), shedder.admit():
        pass

    assert shedder.snapshot().in_flight == 0


@virtual
async def test_inner_work_inherits_the_context_and_cannot_extend_the_deadline():
    shedder = Shedder(clock=now)

    async with shedder.admit(criticality="sheddable", tenant="acme", job="j1", time_left=5):
        await asyncio.sleep(1)
        async with shedder.admit(time_left=60) as inner:
            assert current() is inner
            assert (inner.criticality, inner.tenant, inner.job) == (Criticality.SHEDDABLE, "acme", "j1")
            assert inner.time_left == 4
        await asyncio.sleep(10)
        assert current().time_left == 0

    assert (current().criticality, current().time_left) == (Criticality.CRITICAL, None)


@virtual
async def test_work_can_tell_when_others_are_waiting():
    shedder = Shedder(limit=1, clock=now)

    async with shedder.admit():
        assert not current().under_pressure
        await begin(shedder)
        assert current().under_pressure
    await settle()

    assert not current().under_pressure


@virtual
async def test_a_snapshot_counts_each_fate():
    shedder = Shedder(limit=1, max_queue=1, clock=now)
    for tier in ("critical", "critical", "sheddable"):
        await begin(shedder, criticality=tier)
    await run(shedder, time_left=0)

    snapshot = shedder.snapshot()

    assert (snapshot.in_flight, snapshot.queued, snapshot.admitted, snapshot.refused) == (1, 1, 1, 2)
    assert snapshot.by_reason == {Reason.OVERLOAD: 1, Reason.EXPIRED: 1}
    assert snapshot.by_criticality == {Criticality.SHEDDABLE: 1, Criticality.CRITICAL: 1}
    assert [(lane.name, lane.limit) for lane in snapshot.lanes] == [("default", 1)]
