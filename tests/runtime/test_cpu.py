"""The CPU meter changes nothing about how tasks and pooled calls run."""

import asyncio
import sys
from concurrent.futures import ThreadPoolExecutor

import anyio.to_thread
import pytest

from spillgate.runtime.cpu import Meter

needs_eager_tasks = pytest.mark.skipif(sys.version_info < (3, 12), reason="needs eager tasks")


@pytest.fixture
def bills():
    return []


@pytest.fixture
def meter(monkeypatch, bills):
    for owner, name in ((ThreadPoolExecutor, "submit"), (anyio.to_thread, "run_sync")):
        monkeypatch.setattr(owner, name, getattr(owner, name))  # so that the meter's wrappers are undone
    return Meter(lambda: bills.append)


def run_eagerly(meter, work):
    async def main():
        asyncio.get_running_loop().set_task_factory(asyncio.eager_task_factory)
        meter.install()
        return await asyncio.create_task(work())

    return asyncio.run(main())


def test_a_pooled_call_may_give_its_arguments_any_name(meter):
    meter.install()

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(dict, function=1, bill=2, self=3).result() == {"function": 1, "bill": 2, "self": 3}


@needs_eager_tasks
def test_the_time_around_an_eager_child_is_billed_once(monkeypatch, meter, bills):
    spent = []
    monkeypatch.setattr("spillgate.runtime.cpu.thread_time", lambda: sum(spent))

    async def child():
        spent.append(2)

    async def parent():
        spent.append(1)
        task = asyncio.create_task(child())
        spent.append(4)
        await task

    run_eagerly(meter, parent)

    assert [bill for bill in bills if bill] == [2, 5]


@needs_eager_tasks
def test_anyio_task_groups_work_on_a_loop_with_eager_tasks(meter):
    async def child():
        with anyio.CancelScope():
            await anyio.sleep(0)

    async def parent():
        async with anyio.create_task_group() as group:
            group.start_soon(child)
        return "done"

    assert run_eagerly(meter, parent) == "done"
