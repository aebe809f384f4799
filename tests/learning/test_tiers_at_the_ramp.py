"""Before a limit is set, the ramp keeps a lower tier from piling up in front of a higher one."""

import asyncio
from contextlib import suppress
from random import Random

import pytest

from spillgate import Refused, Shedder
from tests.support.virtual import now, virtual


async def latencies(seed, slots, sheddable_rate):
    """Of each tier's served requests. Work takes about 1 s, and its queue is out of sight."""
    random, shedder, free_at = Random(seed), Shedder(clock=now), [0.0] * slots
    served, calls = {"critical": [], "sheddable": []}, []

    async def call(tier):
        began = now()
        with suppress(Refused):
            async with shedder.admit(criticality=tier):
                free_at.sort()
                free_at[0] = max(now(), free_at[0]) + random.uniform(0.5, 1.5)
                await asyncio.sleep(free_at[0] - now())
            served[tier].append(now() - began)

    async def offer(tier, rate):
        while now() < 25:
            await asyncio.sleep(random.expovariate(rate()))
            calls.append(asyncio.create_task(call(tier)))

    await asyncio.gather(
        offer("critical", lambda: 10), offer("sheddable", lambda: 4 if now() < 10 else sheddable_rate)
    )
    await asyncio.gather(*calls)
    return served, shedder.snapshot().refused


@pytest.mark.parametrize("seed", range(6))
@virtual
async def test_critical_work_does_not_wait_behind_the_start_of_a_sheddable_flood(seed):
    served, refused = await latencies(seed, 20, 50)

    assert refused and max(served["critical"]) < 5


@pytest.mark.parametrize("seed", range(6))
@virtual
async def test_a_sheddable_surge_that_the_service_can_bear_is_delayed_by_one_service_time(seed):
    served, refused = await latencies(seed, 1000, 100)

    assert not refused and max(served["sheddable"]) < 1.5 + 1.3
