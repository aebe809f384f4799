"""The calls of one job share a fate, in shedders that know nothing of each other."""

import asyncio
from random import Random

import pytest

from spillgate import Refused, Shedder
from tests.support.virtual import now, virtual

SLOTS, FAN_OUT, SECONDS, SETTLE = 20, 3, 120, 20


async def whole_jobs(limit, name, load=3, seed=0):
    """As a share of the most that two workers could complete."""
    random, whole = Random(seed), []
    workers = [(Shedder(limit=limit, clock=now), asyncio.Semaphore(SLOTS)) for _ in range(2)]
    capacity = 2 * SLOTS / FAN_OUT

    async def subtask(number, job):
        shedder, model = workers[number % 2]
        try:
            async with shedder.admit(job=job), model:
                await asyncio.sleep(random.uniform(0.5, 1.5))
        except Refused:
            return False
        return True

    async def job(number):
        began = now()
        if all(await asyncio.gather(*(subtask(number + n, name(number)) for n in range(FAN_OUT)))):
            whole.append(now() if now() - began < 5 else 0)

    async with asyncio.TaskGroup() as jobs:
        for number in range(10**6):
            await asyncio.sleep(random.expovariate(load * capacity))
            if now() > SECONDS:
                break
            jobs.create_task(job(number))
    return sum(SETTLE < at <= SECONDS for at in whole) / (SECONDS - SETTLE) / capacity


@pytest.fixture(autouse=True)
def fixed_date(monkeypatch):
    monkeypatch.setattr("time.time", lambda: 1e9)


@pytest.mark.parametrize("limit", [None, SLOTS])
@pytest.mark.parametrize("load", [1.5, 3, 6])
@virtual
async def test_most_of_the_capacity_goes_to_whole_jobs(limit, load):
    assert await whole_jobs(limit, str, load) >= 0.85


@virtual
async def test_without_names_much_is_wasted():
    assert await whole_jobs(SLOTS, lambda number: None) <= 0.6


@pytest.mark.parametrize("share_named", [1, 0.5])
@virtual
async def test_one_large_job_neither_idles_the_lane_nor_shuts_out_other_work(share_named):
    shedder, random, served = Shedder(limit=10, clock=now), Random(0), []

    async def work(job):
        async with shedder.admit(job=job):
            await asyncio.sleep(random.uniform(0.05, 0.15))
        served.append(job)

    tasks = []
    while now() < 20:
        await asyncio.sleep(random.expovariate(300))
        tasks.append(asyncio.create_task(work("batch" if random.random() < share_named else None)))
    await asyncio.gather(*tasks, return_exceptions=True)

    assert len(served) >= 0.9 * 100 * 20
    assert served.count(None) >= (1 - share_named) * len(served) / 2
