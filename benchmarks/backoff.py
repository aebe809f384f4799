"""Our client beside tenacity, stamina and httpx-retries, on real servers: python -m benchmarks.backoff"""

import argparse
import asyncio
import time
from bisect import bisect_left
from contextlib import ExitStack
from itertools import count
from math import inf
from statistics import median

import httpx
import uvloop

from benchmarks.apps import hops
from benchmarks.support.callers import NAMES, getter, within
from benchmarks.support.rig import LOAD_CORE, mark, server, show, stream
from spillgate import Backoff
from spillgate.client.httpx import AsyncClient
from spillgate.lab.load import run_load
from spillgate.lab.process import pinned, serve_asgi

CAPACITY = hops.SLOTS / hops.WORK
TIME_LEFT = 5.0  # seconds for a whole call


async def poisson(get, urls, *steps):
    """Open-loop calls. Returns when they began, and for each call when it succeeded or None."""
    began, calls = time.monotonic(), []
    for number, (at, _) in enumerate(stream("", *steps).arrivals(0)):
        await asyncio.sleep(began + at - time.monotonic())
        calls.append(asyncio.create_task(within(TIME_LEFT, get, f"{urls[number % len(urls)]}?n={number}")))
    return began, await asyncio.gather(*calls)


def rate(times, start, end):
    return sum(start <= at < end for at in times if at is not None) / (end - start)


def judged(name, value, shape, least=-inf, most=inf):
    """A figure, marked if it is ours and misses its target."""
    return mark(format(value, shape), name != "spillgate" or least <= value <= most)


def overload(names):
    """0.7x for 3 s, then 4x for 20 s; the last 12 s count as settled."""
    yield "attempts / calls", "attempts / calls sent", "server sees, settled", "goodput, settled"
    for name in names:
        attempts, steps = [], ((0.7 * CAPACITY, 3), (4 * CAPACITY, 20))
        with server("benchmarks.apps.hops:guarded") as service:
            began, ends = uvloop.run(poisson(getter(name, attempts), [service.url + "/work"], *steps))
        settled = began + 11, began + 23
        yield (
            name,
            f"{len(attempts) / len(ends):.2f}x",
            judged(name, len(attempts) / len({call for _, call in attempts}), ".3f", most=1.1),
            judged(name, rate([at for at, _ in attempts], *settled) / CAPACITY, ".2f", most=2.2),
            judged(name, rate(ends, *settled) / CAPACITY, ".1%", least=0.95),
        )


def crowd(names):
    """1,000 callers at once on 400 slots, with 60 s to spare. Each has a client of its own."""

    async def call_at_once(gets, url):
        return await asyncio.gather(*(within(60, get, f"{url}?n={n}") for n, get in enumerate(gets)))

    yield "finished", "retries", "most in 100 ms", "last done after"
    contenders = [(name, name, None) for name in names] + [("spillgate, one Backoff", "spillgate", Backoff())]
    for label, name, backoff in contenders:
        attempts = []
        gets = [getter(name, attempts, backoff=backoff) for _ in range(hops.CROWD)]
        with server("benchmarks.apps.hops:capped") as service:
            ends = [end for end in uvloop.run(call_at_once(gets, service.url + "/crowd")) if end]
        first = {call: at for at, call in reversed(attempts)}
        retries = [at for at, call in attempts if at != first[call]]
        most = max(bisect_left(retries, at + 0.1) - index for index, at in enumerate(retries))
        took = f"{max(ends) - attempts[0][0]:.1f} s"
        finished = judged(name, len(ends) / hops.CROWD, ".1%", least=0.99)
        yield label, finished, len(retries), judged(name, most / len(retries), ".1%", most=0.1), took


def chain(stack, name, app, last, hop_count):
    """Servers that each call the next, ending in `last`. Returns the first."""
    url = last
    for _ in range(hop_count):
        first = stack.enter_context(server(f"benchmarks.apps.hops:{app}", env={"NEXT": url, "CALLER": name}))
        url = first.url + "/hop"
    return first


def upstream(names):
    """A guarded service calls a provider with 50 slots, at 3x for 20 s; the last 15 s count."""
    most = hops.PROVIDER_SLOTS / hops.PROVIDER_WORK
    yield "provider's capacity used", "calls to it refused", "goodput"
    for name in names:
        with ExitStack() as stack:
            provider = stack.enter_context(serve_asgi("benchmarks.apps.hops:bare", core=LOAD_CORE))
            service = chain(stack, name, "guarded", provider.url + "/provider", 1)
            run = run_load(service.url, [stream("hop", (3 * most, 20), connections=100)], timeout=TIME_LEFT)
            seen = httpx.get(provider.url + "/healthz").json()
        window = seen["arrivals"][0] + 5, seen["arrivals"][0] + 20
        refused = rate(seen["refusals"], *window) / rate(seen["arrivals"], *window)
        used = rate(seen["answers"], *window) / most
        figures = judged(name, used, ".0%", least=0.9), judged(name, refused, ".1%", most=0.1)
        yield name, *figures, f"{run.summary(5).goodput / most:.0%}"


def mesh(names):
    """Three hops: 0.7x for 3 s, 4x for 8 s, and 0.7x for 15 s. Recovered is 99% served from then on."""
    calm, spike, after = 3, 8, 15
    yield "last hop's load / edge's", "goodput in the spike", "recovered after, s"
    contenders = [(name, name, "guarded") for name in names] + [("tenacity, no shedder", "tenacity", "bare")]
    for label, name, app in contenders:
        with ExitStack() as stack:
            last = stack.enter_context(serve_asgi(f"benchmarks.apps.hops:{app}", core=LOAD_CORE))
            edge = chain(stack, name, app, last.url + "/work", 2)
            steps = (0.7 * CAPACITY, calm), (4 * CAPACITY, spike), (0.7 * CAPACITY, after)
            run = run_load(edge.url, [stream("hop", *steps, connections=50)], timeout=TIME_LEFT)
            seen = httpx.get(last.url + "/healthz", timeout=30).json()["arrivals"]
        flood = run.summary(calm, calm + spike)
        load = rate(seen, seen[0] + calm, seen[0] + calm + spike) / flood.offered
        well = [wait for wait in range(after - 2) if run.summary(calm + spike + wait).served >= 0.99]
        recovery = judged(name, well[0] if well else inf, "g", most=5)
        yield label, judged(name, load, ".2f", most=1.2), f"{flood.goodput / CAPACITY:.0%}", recovery


def endpoints(names):
    """Calls go to three endpoints in turn, at 0.3x each, while other callers flood one at 4x."""

    async def beside_a_flood(get, urls):
        flood = poisson(getter("none", []), urls[:1], (4 * CAPACITY, 12))
        return (await asyncio.gather(flood, poisson(get, urls, (0.9 * CAPACITY, 12))))[1][1]

    yield ("calls that succeed",)
    for name in names:
        with ExitStack() as stack:
            bases = [stack.enter_context(server("benchmarks.apps.hops:guarded")).url for _ in range(3)]
            get = getter(name, [], backoff=Backoff(endpoints=bases))
            ends = uvloop.run(beside_a_flood(get, [base + "/work" for base in bases]))
        yield name, judged(name, sum(end is not None for end in ends) / len(ends), ".1%", least=0.99)


def healthy(names):
    """Calls one after another to a trivial route. The median of 100 alternating runs of 25."""

    async def alternate(url):
        turn, refused = count(), 0
        gets = {name: getter(name, []) for name in ("none", *names)}
        times = {name: [] for name in gets}
        for _ in range(100):
            for name in sorted(gets, reverse=bool(next(turn) % 2)):
                began = time.perf_counter()
                for _ in range(25):
                    await gets[name](url)
                times[name].append((time.perf_counter() - began) / 25)
        async with AsyncClient() as client:
            for _ in range(20):
                answers = await asyncio.gather(*(client.get(url) for _ in range(50)))
                refused += sum("spillgate-local" in answer.headers for answer in answers)
        return times, refused

    yield "time added", "of a plain call's", "local refusals"
    with server("benchmarks.apps.services:guarded") as service:
        times, refused = uvloop.run(alternate(service.url + "/cheap"))
    for name in names:
        ratio = median(ours / plain for ours, plain in zip(times[name], times["none"], strict=True))
        plain = f"{median(times['none']) * 1e6:.0f} µs"
        yield (
            name,
            judged(name, ratio - 1, ".1%", most=0.03),
            plain,
            mark(refused, not refused) if name == "spillgate" else "",
        )


PARTS = {part.__name__: part for part in (overload, crowd, upstream, mesh, endpoints, healthy)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--callers", nargs="+", choices=NAMES, default=NAMES)
    options = parser.parse_args()
    for part in options.parts:
        with pinned(LOAD_CORE):
            columns, *rows = PARTS[part](options.callers)
        show(part, ["", *columns], rows)


if __name__ == "__main__":
    main()
