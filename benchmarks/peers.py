"""Spillgate beside other shedders, on real servers: python -m benchmarks.peers

Every contender meets the same arrivals, from a cold start: 0.7x, 4x and then 10x. They take turns in each
round. Each request opens its own connection, because uvicorn's limit counts connections and would refuse
everything beside a pool of idle ones. A proxy runs on the load's core, so it takes no CPU from the service.
"""

import argparse
from functools import partial
from itertools import pairwise
from shutil import which
from statistics import median

from benchmarks.apps.services import NOMINAL
from benchmarks.support import contenders
from benchmarks.support.rig import capacity, console, offer, show, stream
from spillgate.lab.report.tables import duration, percent

CALM, SETTLE, FLOOD = 6, 3, 8  # seconds; the first SETTLE of each flood are measured apart
TRIAL_CALM, TRIAL_SETTLE, TRIAL_FLOOD = 2, 1, 3
NEAR = 0.02  # a score this close to the best is a tie
WAIT_RATE, WAIT_CAP = 400, 1000  # 160 in flight and no bottleneck, so the best cap is any that never binds

# Caps to try. HAProxy queues the excess, so it needs no room above the knee for bursts.
# On the CPU it needs a second connection, or the service idles while the next request is on its way.
CAPS = {"cpu": (4, 12, 36), "pool": (14, 20, 40), "threads": (46, 60, 120)}
QUEUED_CAPS = {"cpu": (2, 3, 6), "pool": (10, 12, 20), "threads": (40, 46, 60)}

CONTENDERS = {  # a label, a way to start, and the caps to search
    "bare": ("no shedder", contenders.bare, None),
    "counter-200": ("counter, cap 200", partial(contenders.counter, 200), None),
    "counter": ("counter", contenders.counter, CAPS),
    "uvicorn": ("uvicorn --limit-concurrency", contenders.uvicorn, CAPS),
    "haproxy": ("HAProxy maxconn", contenders.haproxy, QUEUED_CAPS),
    "envoy": ("Envoy adaptive concurrency", contenders.envoy, None),
    "middleware": ("Spillgate's middleware", contenders.spillgate, None),
    "door": ("Spillgate's door", contenders.door, None),
    "proxy": ("Spillgate's proxy", contenders.proxy, None),
}


def meet(start, route, *steps, seed=0):
    with start() as service:
        return offer(service.url, stream(route, *steps, keep_alive=False), seed=seed)


def best_cap(start, caps, route, most):
    """The lowest of the caps that serve the most at 4x and refuse the least at 0.7x."""
    scores = {}
    for cap in caps:
        run = meet(partial(start, cap), route, (0.7 * most, TRIAL_CALM), (4 * most, TRIAL_FLOOD))
        goodput = run.summary(TRIAL_CALM + TRIAL_SETTLE).goodput
        scores[cap] = goodput / most - run.summary(0, TRIAL_CALM).refused
    return min(cap for cap, score in scores.items() if score >= max(scores.values()) - NEAR)


def one_run(start, route, most, seed):
    """The summaries of the calm, the onset of 4x, the rest of 4x, and 10x after its onset."""
    run = meet(start, route, (0.7 * most, CALM), (4 * most, FLOOD), (10 * most, FLOOD), seed=seed)
    edges = 0, CALM, CALM + SETTLE, CALM + FLOOD
    return *(run.summary(*span) for span in pairwise(edges)), run.summary(CALM + FLOOD + SETTLE)


def median_time(times):
    known = [each for each in times if each is not None]
    return duration(median(known) if known else None)


def overloaded(route, names, rounds):
    with contenders.bare() as service:
        most = capacity(service.url, route, NOMINAL[route], keep_alive=False)
    starts = {}
    for label, start, caps in map(CONTENDERS.get, names):
        if caps:
            cap = best_cap(start, caps[route], route, most)
            label, start = f"{label}, best cap {cap}", partial(start, cap)
        starts[label] = start
    runs = [[one_run(start, route, most, seed) for start in starts.values()] for seed in range(rounds)]
    rows = []
    for label, *own in zip(starts, *runs, strict=True):
        calm, onset, flood, deluge = zip(*own, strict=True)
        rows.append(
            [
                label,
                percent(max(1 - each.served for each in calm)),
                percent(max(each.no_answer for each in onset)),
                *(f"{min(each.goodput for each in part) / most:.0%}" for part in (flood, deluge)),
                median_time(each.p99 for each in flood),
                median_time(each.refusal_p99 for each in flood),
            ]
        )
    columns = ["", "lost at 0.7x", f"unanswered in the first {SETTLE} s", "goodput at 4x", "at 10x"]
    title = f"{route}: capacity {most:.0f}/s; shares are the worst run's, and times at 4x the median run's"
    show(title, [*columns, "p99 served", "p99 to a refusal"], rows)


def slow_but_healthy(names):
    rows = []
    for label, start, caps in map(CONTENDERS.get, names):
        if caps:
            label, start = f"{label}, cap {WAIT_CAP}", partial(start, WAIT_CAP)
        total = meet(start, "wait", (WAIT_RATE, CALM)).summary()
        rows.append([label, percent(total.refused), percent(total.served), duration(total.p99)])
    show(f"wait: {WAIT_RATE}/s of 400 ms waits, cold", ["", "refused", "served", "p99 served"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=[*CAPS, "wait"], default=["pool", "cpu", "wait"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    missing = [name for name in ("haproxy", "envoy") if name in options.contenders and not which(name)]
    for name in missing:
        console.print(f"skipped: {name} is not on PATH")
    names = [name for name in options.contenders if name not in missing]
    for route in options.routes:
        if route == "wait":
            slow_but_healthy(names)
        else:
            overloaded(route, names, options.rounds)


if __name__ == "__main__":
    main()
