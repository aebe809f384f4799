"""The simulator against a real server: python -m benchmarks.agreement

Both meet the same arrivals, 0.7x and then 3x. The model takes its figures from the source of the routes and
is fitted to nothing. The whole flood is measured, learning included.
"""

import argparse
from dataclasses import replace
from functools import partial
from math import inf, sqrt

from benchmarks.support import contenders
from benchmarks.support.rig import TIMEOUT, offer, show, stream
from spillgate.lab.records import Fate
from spillgate.lab.report.tables import duration, number, percent
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.scenario import Bottleneck, RouteSpec, Scenario
from spillgate.lab.sim.workload import draw

CALM, FLOOD = 4, 10  # seconds
SERVICES = {"pool": (10, 0.05), "threads": (40, 0.2)}  # slots and service time; anyio runs 40 threads
SPREAD = 0.2 / sqrt(3)  # of a time drawn evenly from 20% either side of its mean


def real(start, load, calm):
    """Goodput counts the answers given during the flood, as the simulator's does."""
    with start() as service:
        done = offer(service.url, load)
    flood = done.summary(calm)
    ends = [record.at + record.latency for record in done.records if record.fate is Fate.SERVED]
    return replace(flood, goodput=sum(calm <= end < done.seconds for end in ends) / flood.seconds)


def model(name, load, calm):
    size, time = SERVICES[name]
    arrivals = [at for at, _ in load.arrivals(seed=0)]
    route = RouteSpec(
        name=name,
        bottleneck="slots",
        service_time=time,
        spread=SPREAD,
        timeout=TIMEOUT,
        at_once=len(arrivals),
    )
    slots = {"slots": Bottleneck(kind="pool", size=size)}
    scenario = Scenario(duration=load.seconds, measure_from=calm, bottlenecks=slots, routes=[route])
    return replace(draw(scenario, seed=0), times=arrivals)


def compare(name, scale):
    size, time = SERVICES[name]
    calm, most = scale * CALM, size / time
    load = stream(name, (0.7 * most, calm), (3 * most, scale * FLOOD))
    workload = model(name, load, calm)
    rows = []
    for label, start, cap in (
        ("no shedder", contenders.bare, inf),
        (f"cap {2 * size}", partial(contenders.counter, 2 * size), 2 * size),
        ("Spillgate", contenders.spillgate, None),
    ):
        both = real(start, load, calm), run(workload, cap).summary()
        figures = [(number(part.goodput), percent(part.refused), duration(part.p50)) for part in both]
        rows.append([label, *map(" | ".join, zip(*figures, strict=True))])
    show(f"{name}: real | simulated", ["", "goodput/s", "refused", "median served"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=SERVICES, default=list(SERVICES))
    parser.add_argument("--scale", type=float, default=1, help="multiplies the length of every step")
    options = parser.parse_args()
    for name in options.routes:
        compare(name, options.scale)


if __name__ == "__main__":
    main()
