"""Threads, loops and processes that share a shedder. A frozen clock keeps waiters from going stale."""

import asyncio
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest

from spillgate import Reason, Refused, Shedder


def frozen():
    return 0.0


def test_threads_and_loops_together_never_pass_the_limit():
    shedder = Shedder(limit=2, clock=frozen)
    seen = []

    @shedder.admit()
    def in_thread():
        seen.append(shedder.snapshot().in_flight)

    @shedder.admit()
    async def in_task():
        await asyncio.sleep(0)
        seen.append(shedder.snapshot().in_flight)

    async def tasks():
        await asyncio.gather(*(in_task() for _ in range(100)))

    with ThreadPoolExecutor(6) as pool:
        futures = [pool.submit(asyncio.run, tasks()) for _ in range(2)]
        futures += [pool.submit(in_thread) for _ in range(200)]
    for future in futures:
        future.result()

    assert (len(seen), max(seen), shedder.snapshot().in_flight) == (400, 2, 0)


def test_a_release_in_a_thread_wakes_a_task_on_a_loop():
    shedder = Shedder(limit=1, max_wait=600, clock=frozen)
    queued = threading.Event()

    async def wait_for_the_slot():
        asyncio.get_running_loop().call_soon(queued.set)
        async with asyncio.timeout(10), shedder.admit():
            return "served"

    with ThreadPoolExecutor(1) as pool, shedder.admit():
        future = pool.submit(asyncio.run, wait_for_the_slot())
        queued.wait(10)
        assert shedder.snapshot().queued == 1

    assert future.result() == "served"


def test_a_thread_re_enters_for_free_while_another_is_refused():
    shedder = Shedder(limit=1, max_wait=0)

    with shedder.admit(), shedder.admit(), ThreadPoolExecutor(1) as pool:
        error = pool.submit(shedder.admit()(list)).exception()

    assert isinstance(error, Refused)
    assert shedder.snapshot().in_flight == 0


def test_a_thread_that_waits_too_long_is_refused():
    shedder = Shedder(limit=1, clock=count(step=1000).__next__)

    with shedder.admit(), ThreadPoolExecutor(1) as pool:
        error = pool.submit(shedder.admit()(list)).exception()

    assert error.reason is Reason.STALE


FORK = """
import asyncio, os
from spillgate import Refused, Shedder

shedder = Shedder(limit=1, max_wait=0, clock=lambda: 0.0)

async def work():
    async with shedder.admit():
        await asyncio.sleep(0)

async def hint():
    served, refused = await asyncio.gather(work(), work(), return_exceptions=True)
    assert served is None
    return refused.retry_after

asyncio.run(hint())
for _ in range(2):
    if os.fork() == 0:
        print(asyncio.run(hint()), flush=True)
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_forked_workers_can_use_the_shedder_and_jitter_differently():
    result = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True, timeout=30)

    assert len(set(result.stdout.split())) == 2, result.stderr
