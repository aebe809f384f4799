"""A model server behind the proxy, called by the openai SDK."""

import asyncio
import time
from contextlib import nullcontext
from statistics import median
from types import SimpleNamespace

import openai
import uvloop

from benchmarks.support import fronts
from benchmarks.support.rig import LOAD_CORE, mark, server, stream
from spillgate.lab.process import pinned

FULL = 24  # callers in a closed loop, which fill the mock's batch
CALM, SETTLE, FLOOD, IN_TIME = 10, 10, 40, 8  # in answers' times


class Chat:
    def __init__(self, url, model, retries=0):
        self.client, self.model = (
            openai.AsyncOpenAI(base_url=url + "/v1", api_key="x", max_retries=retries),
            model,
        )

    async def ask(self, in_time=None):
        """Seconds to the first token; None if the whole answer has not come in time."""
        began, first = time.monotonic(), None
        messages = [{"role": "user", "content": "Tell me a long story."}]
        try:
            async with asyncio.timeout(in_time):
                options = {"model": self.model, "messages": messages, "max_tokens": 24, "stream": True}
                async with await self.client.chat.completions.create(**options) as chunks:
                    async for chunk in chunks:
                        if first is None and chunk.choices and chunk.choices[0].delta.content:
                            first = time.monotonic() - began
        except (openai.OpenAIError, TimeoutError):
            return None
        return first

    async def measure(self, callers, unit):
        """The unloaded time to a first token, and the answers a second when it is full."""

        async def keep_asking():
            while time.monotonic() < began + 25 * unit:
                await self.ask()
                ends.append((time.monotonic() - began) / unit)

        first = median([await self.ask() for _ in range(max(9, int(40 / unit)))])
        began, ends = time.monotonic(), []
        await asyncio.gather(*(keep_asking() for _ in range(callers)))
        return first, sum(5 <= end < 25 for end in ends) / (20 * unit)

    async def flood(self, capacity, unit, seed):
        """Goodput at the flood's start and in its rest, by when answers end; the latter's first tokens."""

        async def ask():
            first = await self.ask(IN_TIME * unit)
            return (time.monotonic() - began) / unit - CALM, first

        began, calls = time.monotonic(), []
        for at, _ in stream("", (0.5 * capacity, CALM * unit), (3 * capacity, FLOOD * unit)).arrivals(seed):
            await asyncio.sleep(began + at - time.monotonic())
            calls.append(asyncio.create_task(ask()))
        firsts = await asyncio.gather(*calls)
        early = [first for at, first in firsts if 0 <= at < SETTLE and first is not None]
        later = [first for at, first in firsts if SETTLE <= at < FLOOD and first is not None]
        return (
            len(early) / (capacity * SETTLE * unit),
            len(later) / (capacity * (FLOOD - SETTLE) * unit),
            later,
        )


def _compare(start, model, callers, unit, seed, kinds):
    """`unit` is about the seconds that an answer takes."""

    def run(proxied, work, retries=0):
        with start() as bare, fronts.ours(bare) if proxied else nullcontext(bare) as front, pinned(LOAD_CORE):
            return uvloop.run(work(Chat(front.url, model, retries)))

    unloaded, capacity = run(False, lambda chat: chat.measure(callers, unit))
    yield "capacity; unloaded first token", f"{capacity:.1f}/s; {unloaded * 1000:.0f} ms", "", ""
    for label, retries in kinds:
        ours, bare = (
            run(way, lambda chat: chat.flood(capacity, unit, seed), retries) for way in (True, False)
        )
        yield f"3x, {label}: goodput, first {SETTLE * unit:g} s", f"{bare[0]:.0%}", f"{ours[0]:.0%}", ""
        yield "  after that", f"{bare[1]:.0%}", mark(f"{ours[1]:.0%}", ours[1] >= 0.93), "93%"
        slower = [median(each[2] or [float("inf")]) / unloaded for each in (bare, ours)]
        yield "  median first token", f"{slower[0]:.1f}x", mark(f"{slower[1]:.1f}x", slower[1] <= 3), "3x"


def model(options):
    kinds = ("no retries", 0), ("the SDK's two retries", 2)
    return _compare(lambda: server("benchmarks.proxy.upstreams:bare"), "mock", FULL, 1, options.seed, kinds)


def real_model(options):
    """A server that is running already. It is the same for all runs, so it must drop work on a hang-up."""
    if options.model_server is not None:
        url, name, callers, unit = options.model_server
        running = nullcontext(SimpleNamespace(url=url))
        yield from _compare(
            lambda: running, name, int(callers), float(unit), options.seed, [("no retries", 0)]
        )
