"""Queues in sight, with no settings: python -m benchmarks.queues (needs PostgreSQL)

The first four parts are in virtual time, on seeds that the controller was not tuned on.
"""

import asyncio
import sys
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial
from itertools import count, islice
from statistics import median

import httpx
import numpy as np
import uvloop
from fastapi import FastAPI

from benchmarks.apps import database_service, pooled
from benchmarks.apps.pools import POOLS
from benchmarks.apps.services import about
from benchmarks.safety import harm, row, spread
from benchmarks.simulated import modelled, situations
from benchmarks.simulated.modelled import BARE, GUARDED, play
from benchmarks.support.postgres_server import postgres
from benchmarks.support.rig import LOAD_CORE, chosen, mark, offer, server, show, stream
from spillgate import Shedder, ShedMiddleware
from spillgate.lab.process import serve, serve_asgi
from spillgate.lab.records import Fate

FIRST_SEED = 10_000


def each(measure, runs):
    with ProcessPoolExecutor() as pool:
        return np.array(list(pool.map(measure, range(FIRST_SEED, FIRST_SEED + runs)))).T


def one_onset(warm, seed):
    """Goodput is against a cap of twice the pool, which never leaves a slot idle."""
    guards = GUARDED, BARE, lambda size: 2 * size
    ours, bare, capped = (play(modelled.onset(guard, seed, warm)) for guard in guards)
    return ours[0], ours[1], bare[1], ours[2] / capped[2], bare[2] / capped[2]


def onset():
    for name, warm in (("warm", True), ("cold", False)):
        first, silent, bare_silent, ours, bare = each(partial(one_onset, warm), 30)
        for label, pick in (("median", np.median), ("worst", np.max)):
            yield row(f"{name}, first refusal: {label}", pick(first), 2, most=True, shape="{:.1f} S")
        yield row(f"{name}, unanswered: worst", silent.max(), 0.01, bare_silent.max(), most=True)
        yield from spread(f"{name}, goodput", ours, bare, (0.97, 0.97, 0.97))


def served_in(situation, seed):
    return [play(modelled.served_in(situation, guard, seed)) for guard in (GUARDED, BARE)]


def healthy():
    for situation in modelled.HEALTHY:
        ours, bare = each(partial(served_in, situation), 20)
        worst = (bare - ours).argmax()
        yield row(
            f"{situation.__name__}, served: worst against bare", ours[worst], bare[worst] - 0.005, bare[worst]
        )


def harm_in_sight(seed):
    scenario = situations.in_sight(situations.healthy(seed))
    return scenario and harm(seed, lambda _: scenario)


def random_healthy():
    with ProcessPoolExecutor() as pool:
        batches = (pool.map(harm_in_sight, range(start, start + 20)) for start in count(FIRST_SEED, 20))
        harms = np.array(list(islice((one for batch in batches for one in batch if one is not None), 200)))
    yield row(f"of {len(harms)}, lost within 0.5 points of bare", np.mean(harms <= 0.005), 0.95)
    yield row("most lost beyond bare", harms.max(), 0.05, most=True)


def one_chat(options, seed):
    return [figure for guard in (GUARDED, BARE) for figure in play(modelled.chat(guard, seed, **options))[:2]]


def streams():
    cases = {
        "patient users": {"patience": 60},
        "users leave after 5 s": {"patience": 5},
        "the same on 4 workers": {"patience": 5, "workers": 4},
    }
    for name, options in cases.items():
        wait, ours, bare_wait, bare = each(partial(one_chat, options), 20)
        for label, pick in (("median", np.median), ("worst", np.max)):
            title = f"{name}, first piece against unloaded: {label}"
            yield row(title, pick(wait), 3, pick(bare_wait), most=True, shape="{:.1f}x")
        yield from spread(f"{name}, goodput", ours, bare, (0.93, 0.93, 0.93))


def libraries():
    """0.6x for 2 s and then 4x for 7 s, of which the last 4 count. Capacity is that of the bare service."""
    nominal = pooled.SIZE / pooled.HOLD
    flood = stream("work", (0.6 * nominal, 2), (4 * nominal, 7), name="work", connections=300)
    beside = stream("other", (20, 9), name="other", connections=20)
    sleeper = serve_asgi("benchmarks.apps.pooled:upstream", "--lifespan", "off", core=LOAD_CORE)
    with postgres("SELECT") as database, sleeper as upstream:
        for name, (_, kind) in POOLS.items():
            env = {"POOL": name, "DATABASE": database, "UPSTREAM": upstream.url}
            with server("benchmarks.apps.pooled:bare", "--factory", env=env) as bare:
                run = offer(bare.url, stream("work", (1.15 * nominal, 4), (4 * nominal, 4), connections=300))
            ends = [each.at + each.latency for each in run.records if each.fate is Fate.SERVED]
            capacity, collapsed = sum(1 <= end < 4 for end in ends) / 3, run.summary(6).goodput
            with server("benchmarks.apps.pooled:guarded", "--factory", env=env) as guarded:
                run, log = offer(guarded.url, flood, beside), guarded.output()
            goodput, other = (
                run.summary(5, stream="work").goodput / capacity,
                run.summary(stream="other").served,
            )
            named = f"of GET /work wait for {kind}" in log
            figure = (
                f"{goodput:.0%} of {capacity:.0f}/s; other route {other:.0%}; {'' if named else 'not '}named"
            )
            yield (
                name,
                mark(figure, goodput >= 0.95 and other == 1 and named),
                "95%; 100%",
                f"{collapsed / capacity:.0%}",
            )


async def _cost_of_looking(open_ones, flooded):
    """Seconds of looking in each second, in process: open long polls on events, beside work on a pool."""
    shedder, news, slots = Shedder(), asyncio.Event(), asyncio.Semaphore(10)
    app, tasks = FastAPI(), set()

    @app.get("/poll")
    async def poll():
        await news.wait()

    @app.get("/work")
    async def work():
        await modelled.hold(slots, about(0.05))

    transport = httpx.ASGITransport(ShedMiddleware(app, shedder=shedder))
    async with httpx.AsyncClient(transport=transport, base_url="http://service", timeout=None) as client:

        async def call(path, rate, seconds):
            began = time.monotonic()
            for number in range(round(rate * seconds)):
                await asyncio.sleep(began + number / rate - time.monotonic())
                tasks.add(task := asyncio.create_task(client.get(path)))
                task.add_done_callback(tasks.discard)

        await asyncio.gather(call("/poll", open_ones / 20, 20), call("/work", 100, 25))
        lookout, began = shedder.driver.lookout, time.monotonic()
        looks, seconds, in_flight = lookout.looks, lookout.seconds, shedder.snapshot().in_flight
        await asyncio.gather(call("/poll", open_ones / 500, 15), call("/work", 400 if flooded else 100, 15))
        figures = in_flight, lookout.looks - looks, (lookout.seconds - seconds) / (time.monotonic() - began)
        news.set()
        await asyncio.gather(*tasks)
    return figures


def cost():
    for open_ones, flooded in ((0, False), (10_000, False), (10_000, True)):
        in_flight, looks, share = uvloop.run(_cost_of_looking(open_ones, flooded))
        name = f"{in_flight:,} requests open, {'beside a flood' if flooded else 'calm'}"
        figure = f"{share:.2%} of a core, in {looks} looks"
        yield name, mark(figure, share <= 0.02 * bool(open_ones)), "2%" if open_ones else "none", ""


def demand():
    """Four workers on one PostgreSQL. The page is read every second of the last 10 of each step."""
    command = [sys.executable, "-m", "spillgate", "run", "benchmarks.apps.database_service:bare", "--factory"]
    command += ["--workers", "4", "--port", "{port}", "--status", "/status", "--drain-delay", "0"]
    with (
        postgres(database_service.SCHEMA, max_connections=450) as database,
        serve(command, env={"DATABASE": database}) as service,
    ):
        while service.output().count(database_service.READY) < 4:
            time.sleep(0.2)
        steps = [(load * database_service.CAPACITY, 25) for load in (2, 4)]
        with ThreadPoolExecutor() as threads:
            loading = threads.submit(offer, service.url, stream("query", (60, 5), *steps, keep_alive=False))
            began = time.monotonic()
            for number, load in enumerate((2, 4)):
                found = []
                for second in range(10):
                    time.sleep(max(0, began + 19 + 25 * number + second - time.monotonic()))
                    found.append(httpx.get(service.url + "/status?data", verify=False).json()["demand"] or 0)
                figure = f"{median(found):.2f}, from {min(found):.2f} to {max(found):.2f}"
                yield (
                    f"demand at {load}x",
                    mark(figure, all(abs(one / load - 1) <= 0.25 for one in found)),
                    "within 25%",
                    "",
                )
            loading.result()


def main():
    for part in chosen(__doc__, onset, healthy, random_healthy, streams, libraries, cost, demand):
        show(part.__name__, ["", "measured", "target", "bare"], list(part()))


if __name__ == "__main__":
    main()
