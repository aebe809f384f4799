"""An agent on @a2a-js/sdk behind the proxy: a flood, and the A2A TCK."""

import asyncio
import shutil
import subprocess
import time
from contextlib import contextmanager, nullcontext
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import aiohttp
import uvloop

from benchmarks.support import fronts
from benchmarks.support.rig import SERVER_CORE, mark, stream
from benchmarks.support.tck import compare, tck_results
from spillgate.lab.process import pinned, serve

SLOTS, IN_TIME, POLL = 20, 5.0, 0.25  # the last two in seconds
CALM, SETTLE, FLOOD = 5, 10, 40


@cache
def installed():
    folder = TemporaryDirectory()
    shutil.copy(Path(__file__).with_name("agent.mjs"), folder.name)
    subprocess.run(["npm", "install", "--silent", "@a2a-js/sdk@1", "express"], cwd=folder.name, check=True)
    return folder


@contextmanager
def agent(proxied):
    command = ["node", f"{installed().name}/agent.mjs", "{port}"]
    with (
        serve(command, core=SERVER_CORE) as bare,
        fronts.ours(bare) if proxied else nullcontext(bare) as front,
    ):
        yield front.url


class Caller:
    def __init__(self, session, url, tier="critical"):
        self.session, self.url = session, url
        self.headers = {"a2a-version": "1.0", "spillgate-criticality": tier}

    async def call(self, method, **params):
        """The task, or None for an error."""
        request = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        async with self.session.post(self.url, json=request, headers=self.headers) as answer:
            result = (await answer.json(content_type=None)).get("result")
        return result and result.get("task", result)

    def send(self, seconds, at_once):
        message = {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": str(seconds)}]}
        return self.call("SendMessage", message=message, configuration={"returnImmediately": at_once})

    async def completes_in_time(self, at_once):
        try:
            async with asyncio.timeout(IN_TIME):
                task = await self.send(1, at_once)
                while task and task["status"]["state"] == "TASK_STATE_WORKING":
                    await asyncio.sleep(POLL)
                    task = await self.call("GetTask", id=task["id"]) or task
        except (TimeoutError, aiohttp.ClientError):
            return False
        return bool(task) and task["status"]["state"] == "TASK_STATE_COMPLETED"

    async def offer(self, calm, flood, seed):
        """When each call ended, in seconds into the flood, and whether its task had completed in time."""

        async def call(at_once):
            good = await self.completes_in_time(at_once)
            return time.monotonic() - began - CALM, good

        began, calls = time.monotonic(), []
        plan = stream("", (calm * SLOTS, CALM), (flood * SLOTS, FLOOD), name=str(self.headers))
        for at, _ in plan.arrivals(seed):
            await asyncio.sleep(began + at - time.monotonic())
            calls.append(asyncio.create_task(call(len(calls) % 2 == 0)))
        return await asyncio.gather(*calls)

    async def cancels(self):
        """Each second, start a task and cancel it. Returns whether each cancel was answered."""
        answered, until = [], time.monotonic() + CALM + FLOOD
        while time.monotonic() < until:
            await asyncio.sleep(1)
            if task := await self.send(100, True):
                task = await self.call("CancelTask", id=task["id"])
                answered.append(bool(task) and task["status"]["state"] == "TASK_STATE_CANCELED")
        return answered


def goodput(results, start, end=FLOOD):
    return sum(good for at, good in results if start <= at < end) / (SLOTS * (end - start))


def agents(options):
    async def load(url, tiers):
        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            high, low = Caller(session, url), Caller(session, url, "sheddable")
            if not tiers:
                return await high.offer(0.7, 3, options.seed)
            return await asyncio.gather(
                low.offer(0.2, 2.5, options.seed), high.offer(0.5, 0.5, options.seed), high.cancels()
            )

    def run(proxied, tiers):
        with agent(proxied) as url, pinned(SERVER_CORE):
            return uvloop.run(load(url, tiers))

    bare, ours = run(False, False), run(True, False)
    yield (
        "3x, completed in time, first 10 s",
        *(f"{goodput(each, 0, SETTLE):.0%}" for each in (bare, ours)),
        "",
    )
    share = goodput(ours, SETTLE)
    yield "  the next 30 s", f"{goodput(bare, SETTLE):.0%}", mark(f"{share:.0%}", share >= 0.9), "90%"
    figures = []
    for low, high, answered in (run(False, True), run(True, True)):
        critical = [good for at, good in high if at >= 0]
        figures.append((goodput(low + high, SETTLE), sum(critical) / len(critical), answered))
    (bare_share, bare_critical, bare_answered), (share, critical, answered) = figures
    yield (
        "3x, of which 0.5x critical: from 10 s",
        f"{bare_share:.0%}",
        mark(f"{share:.0%}", share >= 0.9),
        "90%",
    )
    yield (
        "  critical, in the whole flood",
        f"{bare_critical:.1%}",
        mark(f"{critical:.1%}", critical >= 0.99),
        "99%",
    )
    counts = [f"{sum(each)} of {len(each)}" for each in (bare_answered, answered)]
    yield "  cancels answered", counts[0], mark(counts[1], answered and all(answered)), "all"


def tck(options):
    for version in ("1.0", "0.3"):
        if (folder := vars(options)[version]) is not None:
            results = []
            for proxied in (False, True):
                with agent(proxied) as url:
                    results.append(tck_results(folder, version, url))
            passed, different = compare(*results)
            yield f"TCK {version}, passed of {len(results[0])}", *passed, ""
            yield (
                "  with another result",
                "",
                mark(", ".join(different) or "0", passed[0] and not different),
                "0",
            )
