"""`admit(wait=True)` waits its turn, where a refusal would lose a job."""

import asyncio

import pytest
from arq import create_pool
from arq.connections import RedisSettings
from arq.worker import Worker

import spillgate
from benchmarks.support.redis_server import RedisServer
from spillgate import Reason, Refused, Shedder, Tenant
from tests.support.programs import program
from tests.support.virtual import now, virtual


@pytest.mark.parametrize(
    "options",
    [{}, {"limit": 4}, {"limit": 4, "max_wait": 0}, {"limit": 4, "max_queue": 5}, {"pressure": lambda: 1.0}],
    ids=range(5),
)
@virtual
async def test_a_flood_of_jobs_all_run_and_in_order(options):
    shedder, pool, begun, jobs = Shedder(clock=now, **options), asyncio.Semaphore(4), [], []

    @shedder.admit(wait=True)
    async def job(number):
        begun.append(number)
        async with pool:
            await asyncio.sleep(2)

    for number in range(1000):
        jobs.append(asyncio.create_task(job(number)))
        await asyncio.sleep(1 if number < 50 else 0.1)
    await asyncio.gather(*jobs)

    assert (begun, shedder.snapshot().refused) == (list(range(1000)), 0)
    assert now() < 1.15 * (50 + 950 * 2 / 4)


@virtual
async def test_it_waits_for_its_quota_and_only_a_deadline_refuses_it():
    shedder = Shedder(tenants={"*": Tenant(quotas={"tokens": 10})}, clock=now)
    async with shedder.admit():
        spillgate.charge(tokens=6010)

    with pytest.raises(Refused):
        await shedder.admit(wait=True, time_left=5)(asyncio.sleep)(0)
    shedder.drain()
    await shedder.admit(wait=True)(asyncio.sleep)(0)

    assert 600 <= now() <= 602 and shedder.snapshot().by_reason == {Reason.QUOTA: 1}


def test_an_arq_worker_loses_no_job():
    shedder, running, crowds = Shedder(limit=2, max_wait=0.01), [], []

    @shedder.admit(wait=True)
    async def resize(context):
        running.append(1)
        await asyncio.sleep(0.005)
        crowds.append(len(running))
        running.pop()

    async def work_off(settings):
        queue = await create_pool(settings)
        for _ in range(200):
            await queue.enqueue_job(resize.__qualname__)
        worker = Worker(
            [resize], redis_pool=queue, burst=True, max_jobs=50, poll_delay=0.01, handle_signals=False
        )
        await worker.main()
        await queue.aclose()
        return worker.jobs_complete, worker.jobs_failed

    with RedisServer(program("redis-server")) as server:
        assert asyncio.run(work_off(RedisSettings(port=server.port))) == (200, 0)
    assert max(crowds) == 2


@virtual
async def test_consumers_take_turns_at_a_quota():
    shedder, begun = Shedder(tenants={"*": Tenant(quotas={"requests": 5})}, clock=now), []
    jobs = iter(range(300))

    async def consume():
        for number in jobs:
            async with shedder.admit(wait=True):
                begun.append(number)
                await asyncio.sleep(0.1)

    await asyncio.gather(*(consume() for _ in range(20)))

    assert begun == list(range(300)) and now() == pytest.approx(59, abs=1)
