"""What Spillgate costs on uvicorn: python -m benchmarks.cost (needs wrk, and Linux)"""

import re
import subprocess
import time
from itertools import product
from pathlib import Path
from random import Random
from statistics import median

from benchmarks.support.rig import (
    DOOR,
    LOAD_CORE,
    capacity,
    chosen,
    mark,
    offer,
    run_command,
    server,
    show,
    stream,
)
from spillgate.admission.gate import Gate
from spillgate.admission.policy import Policy
from spillgate.admission.request import Request
from spillgate.lab.process import pinned

ROUNDS, SECONDS = 7, 1


def wrk(url, seconds=SECONDS):
    """Answers per second, and how many of them were not a success."""
    with pinned(LOAD_CORE):
        command = ["wrk", "--threads=1", "--connections=64", f"--duration={seconds}s", url]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    failed = re.search(r"Non-2xx or 3xx responses: (\d+)", output)
    return float(re.search(r"Requests/sec:\s+([\d.]+)", output)[1]), int(failed[1]) if failed else 0


def alternate(first, second, path, rounds=ROUNDS):
    """The median of the second server's rate over the first's; the first's rate; the second's failures."""
    with first as one, second as two:
        runs = [(wrk(one.url + path), wrk(two.url + path)) for _ in range(rounds + 1)]
    ratio = median(ours / bare for (bare, _), (ours, _) in runs[1:])
    return ratio, median(bare for (bare, _), _ in runs), sum(failed for _, (_, failed) in runs)


def throughput():
    bare = "benchmarks.apps.services:bare"
    ways = {
        "middleware": lambda: server("benchmarks.apps.services:guarded"),
        "spillgate run": lambda: run_command(bare),
    }
    for (name, start), path in product(ways.items(), ("/cheap", "/cheap-def")):
        ratio, rate, refused = alternate(server(bare), start(), path)
        figure = f"{ratio:.0%} of {rate:,.0f}/s, {refused} refused"
        yield f"{path}, {name}", mark(figure, ratio >= 0.9 and not refused), "90%, none refused"
    ratio, rate, _ = alternate(server(bare), server("benchmarks.apps.services:least"), "/cheap")
    yield "/cheap behind a middleware that decides nothing", f"{ratio:.0%} of {rate:,.0f}/s", ""


def refusals():
    def refuser(app, *options):
        return server(f"benchmarks.apps.refusers:{app}", "--lifespan", "off", *options)

    ways = {"middleware": ((), 0.8), "door": (DOOR, 1.75)}
    for (name, (options, target)), app in product(ways.items(), ("no_queue", "shedding")):
        ratio, rate, _ = alternate(refuser("bare"), refuser(app, *options), "/work")
        yield (
            f"refusals, {app}, {name}",
            mark(f"{ratio:.2f}x of {rate:,.0f}/s", ratio >= target),
            f"{target}x",
        )


def trivial_overload():
    """Capacity is taken over the same 1,500 connections, which cost the server more than wrk's 64."""
    shares = {"bare": [], "guarded": []}
    for seed in range(3):
        with server("benchmarks.apps.services:bare") as bare:
            most = capacity(bare.url, "cheap", 0.95 * wrk(bare.url + "/cheap")[0])
        for app, found in shares.items():
            with server(f"benchmarks.apps.services:{app}") as service:
                run = offer(service.url, stream("cheap", (0.5 * most, 1), (1.3 * most, 10)), seed=seed)
            found.append(run.summary(4).goodput / most)
    ours, theirs = median(shares["guarded"]), median(shares["bare"])
    yield "/cheap offered 1.3x", mark(f"{ours:.0%} served; bare {theirs:.0%}", ours >= 0.8), "80%"


def background():
    for route, rate in (("cheap", 500), ("pool", 140), ("cpu", 50)):
        with server("benchmarks.apps.services:busy") as busy:
            refused = offer(busy.url, stream(route, (rate, 6), connections=100)).summary().refused
        yield (
            f"/{route} at {rate}/s beside a busy task",
            mark(f"{refused:.2%} refused", refused <= 0.005),
            "0.5%",
        )
    with server("benchmarks.apps.services:busy") as busy:
        refused = offer(busy.url, stream("cpu", (400, 4), (50, 5), connections=300)).summary(5).refused
    yield (
        "/cpu at 50/s beside it, 1 s after a flood",
        mark(f"{refused:.2%} refused", refused <= 0.005),
        "0.5%",
    )


def cpu_seconds(pid):
    return int(Path(f"/proc/{pid}/schedstat").read_text().split()[0]) / 1e9


def floor():
    """What the server alone spends on a refusal, which bounds the goodput of a CPU-bound route at 10x."""
    for name, keep_alive in (("kept", True), ("new", False)):
        with server("benchmarks.apps.refusers:bare", "--lifespan", "off") as bare:
            before = cpu_seconds(bare.pid)
            run = offer(bare.url, stream("work", (1900, 4), keep_alive=keep_alive, connections=50))
            each = (cpu_seconds(bare.pid) - before) / len(run.records)
        yield f"uvicorn's own CPU for a refusal, {name} connection", f"{each * 1e6:.0f} µs", ""


def idle():
    with (
        server("benchmarks.apps.services:bare") as bare,
        server("benchmarks.apps.services:guarded") as guarded,
    ):
        for service in (bare, guarded):
            offer(service.url, stream("pool", (100, 1), connections=10))
        before = cpu_seconds(bare.pid), cpu_seconds(guarded.pid)
        time.sleep(5)
        theirs, ours = cpu_seconds(bare.pid) - before[0], cpu_seconds(guarded.pid) - before[1]
    figure = f"{ours * 1000:.1f} ms in 5 s; bare {theirs * 1000:.1f} ms"
    yield "CPU while idle", mark(figure, ours < theirs + 0.005), "under 5 ms more than bare"


def decision_time(waiting):
    """Seconds for one request to queue and another to be released and replaced."""
    gate = Gate(Policy(limit=1, max_wait=60), Random(0).random)
    permit = gate.offer(Request(), 0.0)
    for _ in range(waiting):
        gate.offer(Request(), 0.0)
    began = time.perf_counter()
    for _ in range(20_000):
        gate.offer(Request(), 0.0)
        gate.release(permit, 0.0)
        permit = gate.outbox.pop().answer
    return (time.perf_counter() - began) / 20_000


def long_queue():
    pairs = [(decision_time(10), decision_time(10_000)) for _ in range(ROUNDS)]
    ratio = median(long / short for short, long in pairs)
    figure = f"{ratio:.2f}x of {median(short for short, _ in pairs) * 1e6:.1f} µs"
    yield "a decision with 10,000 waiting, against 10", mark(figure, ratio <= 2), "2x"


def main():
    for part in chosen(__doc__, throughput, refusals, floor, trivial_overload, background, idle, long_queue):
        show(part.__name__, ["", "measured", "target"], list(part()))


if __name__ == "__main__":
    main()
