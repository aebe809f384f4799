"""Open-loop callers of `Shedder.admit()`, in virtual time."""

import asyncio
from collections import Counter
from contextlib import nullcontext
from random import Random

import spillgate
from spillgate import Refused
from tests.support.virtual import now


class Traffic:
    """Counts what began after `settle` seconds. `slots` is a pool that the shedder is not told of."""

    def __init__(self, shedder, seconds, settle=0, slots=None):
        self.offered, self.served, self.used = Counter(), Counter(), Counter()
        self.measured = seconds - settle
        self._shedder, self._seconds, self._settle = shedder, seconds, settle
        self._pool = asyncio.Semaphore(slots) if slots else nullcontext()
        self._tasks = []

    def send(self, tenant, rate, cost, start=0, **charges):
        self._tasks.append(asyncio.create_task(self._stream(tenant, rate, cost, start, charges)))

    async def finish(self):
        await asyncio.gather(*self._tasks)

    async def _stream(self, tenant, rate, cost, start, charges):
        random = Random(f"{tenant}{rate}")
        await asyncio.sleep(start)
        async with asyncio.TaskGroup() as calls:
            while now() < self._seconds:
                calls.create_task(self._call(tenant, cost * random.uniform(0.5, 1.5), charges))
                await asyncio.sleep(random.expovariate(rate))

    async def _call(self, tenant, cost, charges):
        counted = now() >= self._settle
        self.offered[tenant] += counted
        try:
            async with self._shedder.admit(tenant=tenant), self._pool:
                await asyncio.sleep(cost)
                spillgate.charge(**charges)
        except Refused:
            return
        self.served[tenant] += counted
        self.used[tenant] += counted * cost
