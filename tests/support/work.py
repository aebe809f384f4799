"""Work for `Shedder.admit()`, in virtual time."""

import asyncio

from spillgate import Refused
from tests.support.virtual import now, settle


class Job:
    """Asks to be admitted at once, and then holds its slot for `seconds`."""

    def __init__(self, shedder, seconds=1.0, **options):
        self.started = self.ended = self.refused = None
        self.task = asyncio.create_task(self._run(shedder.admit(**options), seconds))

    async def _run(self, guard, seconds):
        try:
            async with guard:
                self.started = round(now(), 3)
                await asyncio.sleep(seconds)
        except Refused as refused:
            self.refused = refused
        self.ended = round(now(), 3)

    @property
    def reason(self):
        return self.refused and self.refused.reason


async def begin(shedder, seconds=1.0, **options):
    job = Job(shedder, seconds, **options)
    await settle()
    return job


async def finish(*jobs):
    await asyncio.gather(*(job.task for job in jobs))


async def run(shedder, seconds=0.0, **options):
    job = Job(shedder, seconds, **options)
    await job.task
    return job


async def flood(shedder, rate, duration, seconds, **options):
    """Start jobs evenly for `duration`. The last ones are still under way on return."""
    jobs = []
    for _ in range(round(rate * duration)):
        jobs.append(Job(shedder, seconds, **options))
        await asyncio.sleep(1 / rate)
    return jobs
