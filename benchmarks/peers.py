"""Spillgate beside other shedders, on real servers: python -m benchmarks.peers

Every contender meets the same arrivals, from a cold start: 0.7x, and then 4x. Each request opens its own
connection, because uvicorn's limit counts connections and would refuse everything beside a pool of idle ones.
A proxy runs on the load's core, so it takes no CPU from the service.
"""

import argparse
from functools import partial
from shutil import which

from benchmarks.apps.services import NOMINAL
from benchmarks.support import contenders
from benchmarks.support.rig import capacity, console, offer, show, stream
from spillgate.lab.report.tables import duration, percent

CALM, SETTLE, FLOOD = 3, 3, 7  # seconds
TRIAL_CALM, TRIAL_SETTLE, TRIAL_FLOOD = 1, 0.5, 2
NEAR = 0.02  # a score this close to the best is a tie
WAIT_RATE, WAIT_CAP = 400, 1000  # 160 in flight and no bottleneck, so the best cap is any that never binds

# Caps to try. HAProxy queues the excess, so it needs no room above the knee for bursts.
CAPS = {"cpu": (4, 12, 36), "pool": (14, 20, 40), "threads": (46, 60, 120)}
QUEUED_CAPS = {"cpu": (1, 2, 6), "pool": (10, 12, 20), "threads": (40, 46, 60)}

CONTENDERS = {  # a label, a way to start, and the caps to search
    "bare": ("no shedder", contenders.bare, None),
    "counter-200": ("counter, cap 200", partial(contenders.counter, 200), None),
    "counter": ("counter", contenders.counter, CAPS),
    "uvicorn": ("uvicorn --limit-concurrency", contenders.uvicorn, CAPS),
    "haproxy": ("HAProxy maxconn", contenders.haproxy, QUEUED_CAPS),
    "envoy": ("Envoy adaptive concurrency", contenders.envoy, None),
    "spillgate": ("Spillgate, no settings", contenders.spillgate, None),
}


def meet(start, route, *steps):
    with start() as service:
        return offer(service.url, stream(route, *steps, keep_alive=False))


def calm_then_flood(start, route, most, calm, settle, flood):
    run = meet(start, route, (0.7 * most, calm), (4 * most, flood))
    return run.summary(0, calm), run.summary(calm + settle)


def best_cap(start, caps, route, most, scale):
    """The lowest of the caps that serve the most at 4x and refuse the least at 0.7x."""
    seconds = [scale * part for part in (TRIAL_CALM, TRIAL_SETTLE, TRIAL_FLOOD)]
    scores = {}
    for cap in caps:
        calm, flood = calm_then_flood(partial(start, cap), route, most, *seconds)
        scores[cap] = flood.goodput / most - calm.refused
    return min(cap for cap, score in scores.items() if score >= max(scores.values()) - NEAR)


def overloaded(route, names, scale):
    with contenders.bare() as service:
        most = capacity(service.url, route, NOMINAL[route], keep_alive=False)
    rows = []
    for label, start, caps in map(CONTENDERS.get, names):
        if caps:
            cap = best_cap(start, caps[route], route, most, scale)
            label, start = f"{label}, best cap {cap}", partial(start, cap)
        calm, flood = calm_then_flood(start, route, most, scale * CALM, scale * SETTLE, scale * FLOOD)
        times = map(duration, (flood.p99, flood.refusal_p99))
        lost = percent(flood.error + flood.no_answer)
        rows.append([label, percent(calm.refused), f"{flood.goodput / most:.0%}", *times, lost])
    columns = ["", "refused at 0.7x", "goodput at 4x", "p99 served", "p99 to a refusal", "error or no answer"]
    show(f"{route}: capacity {most:.0f}/s", columns, rows)


def slow_but_healthy(names, scale):
    rows = []
    for label, start, caps in map(CONTENDERS.get, names):
        if caps:
            label, start = f"{label}, cap {WAIT_CAP}", partial(start, WAIT_CAP)
        total = meet(start, "wait", (WAIT_RATE, scale * CALM)).summary()
        rows.append([label, percent(total.refused), percent(total.served), duration(total.p99)])
    show(f"wait: {WAIT_RATE}/s of 400 ms waits, cold", ["", "refused", "served", "p99 served"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=[*CAPS, "wait"], default=[*CAPS, "wait"])
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the length of every step")
    options = parser.parse_args()
    missing = [name for name in ("haproxy", "envoy") if name in options.contenders and not which(name)]
    for name in missing:
        console.print(f"skipped: {name} is not on PATH")
    names = [name for name in options.contenders if name not in missing]
    for route in options.routes:
        if route == "wait":
            slow_but_healthy(names, options.scale)
        else:
            overloaded(route, names, options.scale)


if __name__ == "__main__":
    main()
