"""The learned limit against the best fixed cap, in the simulator: python -m benchmarks.learning

The controller was tuned on services numbered below 1000. Figures are reported on others.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

import numpy as np

from benchmarks.simulated import families
from benchmarks.simulated.services import Service
from benchmarks.support.rig import mark, show
from spillgate import Criticality
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.search import best_cap
from spillgate.lab.sim.workload import draw

LARGE = 200  # slots: such a run has hundreds of thousands of requests, and one seed is as good as five


def against_best(scenario, seeds):
    """Median share of the best cap's goodput, and Spillgate's results. The first seed picks the cap."""
    shares, results, cap = [], [], None
    if sum(bottleneck.size for bottleneck in scenario.bottlenecks.values()) > LARGE:
        seeds = 1
    for seed in range(seeds):
        workload = draw(scenario, seed)
        cap, fixed = best_cap(workload) if cap is None else (cap, run(workload, cap))
        results.append(run(workload))
        shares.append(results[-1].summary().goodput / fixed.summary().goodput)
    return median(shares), results


def share_and_latency(seeds, scenario):
    """Also the median latency served, against the same service's with no load."""
    share, results = against_best(scenario, seeds)
    route = scenario.routes[0]
    unloaded = route.service_time / (1 + route.spread**2) ** 0.5  # a lognormal's median
    return share, median(result.summary().p50 or np.inf for result in results) / unloaded


def share_and_drift(seeds, scenario):
    """Also the median latency in the last quarter of the measured time, against the third quarter."""
    share, results = against_best(scenario, seeds)
    edges = np.linspace(scenario.measure_from, scenario.duration, 5)
    return share, median(r.summary(*edges[3:]).p50 / r.summary(*edges[2:4]).p50 for r in results)


def refused(seeds, scenario):
    return median(run(draw(scenario, seed)).summary().refused for seed in range(seeds))


def refused_and_p99(seeds, scenario):
    """Also how much the waiting added to the p99, against no shedder."""
    pairs = [
        (run(load).summary(), run(load, np.inf).summary())
        for load in map(partial(draw, scenario), range(seeds))
    ]
    return median(ours.refused for ours, _ in pairs), median(ours.p99 / bare.p99 for ours, bare in pairs)


def refused_after(seeds, service):
    """The backlog is taken to clear in three service times."""
    scenario = families.recovery(service)
    start = scenario.measure_from + (3 + 5) * service.service_time
    return median(run(draw(scenario, seed)).summary(start).refused for seed in range(seeds))


def pool_share_and_bystander(seeds, scenario):
    """The best cap here guards the pool's routes alone, which no single counter in front of the app could."""
    on_pool = [route for route in scenario.routes if route.bottleneck]
    names = {route.name for route in on_pool}
    changes = [change for change in scenario.changes if change.route in names]
    alone = scenario.model_copy(update={"routes": on_pool, "changes": changes})
    shares, refusals = [], []
    for seed in range(seeds):
        result = run(draw(scenario, seed))
        goodput = sum(result.summary(route=name).goodput for name in names)
        shares.append(goodput / best_cap(draw(alone, seed))[1].summary().goodput)
        refusals.append(result.summary(route="bystander").refused)
    return median(shares), median(refusals)


def critical_served(seeds, scenario):
    return median(run(draw(scenario, s)).summary(tier=Criticality.CRITICAL).served for s in range(seeds))


def at_least(name, value, target):
    return name, mark(f"{value:.1%}", value >= target), f"at least {target:.0%}"


def at_most(name, value, target):
    return name, mark(f"{value:.2%}", value <= target), f"at most {target:.1%}"


class Bench:
    def __init__(self, options, pool):
        self.numbers = range(options.first, options.first + options.services)
        self.services = [Service.draw(number, options.largest) for number in self.numbers]
        self.traces = options.traces
        self.each = lambda measure, items: np.array(list(pool.map(partial(measure, options.seeds), items)))

    def floods(self):
        shares, latencies = self.each(share_and_latency, map(families.flood, self.services)).T
        yield at_least("calm, then flooded: median", np.median(shares), 0.98)
        yield at_least("  tenth percentile", np.percentile(shares, 10), 0.92)
        yield at_least("  worst", shares.min(), 0.7)
        latency = np.median(latencies)
        yield "  latency served, to unloaded: median", mark(f"{latency:.2f}x", latency <= 2.5), "at most 2.5x"
        yield "  the same, ninetieth percentile", f"{np.percentile(latencies, 90):.2f}x", ""

    def cold(self):
        shares = self.each(share_and_latency, map(families.cold_flood, self.services))[:, 0]
        yield at_least("started into overload: median", np.median(shares), 0.95)
        yield at_least("  tenth percentile", np.percentile(shares, 10), 0.7)
        yield "  worst", f"{shares.min():.1%}", ""

    def calm(self):
        shares = self.each(refused, map(families.calm, self.services))
        yield at_most("refused at up to 0.7x: ninetieth percentile", np.percentile(shares, 90), 0.001)
        yield at_most("  worst", shares.max(), 0.05)
        for path in self.traces:
            yield at_most(f"refused of {path.name}", self.each(refused, [families.llm_trace(path)])[0], 0.001)

    def disturbed(self):
        for name, disturb in families.DISTURBANCES.items():
            scenarios = [families.unbounded(number, disturb) for number in self.numbers[:10]]
            shares, delays = self.each(refused_and_p99, scenarios).T
            yield at_most(f"no bottleneck, {name}: most refused", shares.max(), 0.005)
            yield (
                "  p99 latency, to no shedder: median, worst",
                f"{np.median(delays):.2f}x, {delays.max():.2f}x",
                "",
            )

    def long(self):
        for name, build in families.LONG_RUNS.items():
            shares, drifts = self.each(share_and_drift, map(build, self.numbers[:5])).T
            yield at_least(f"{name}: median", np.median(shares), 0.95)
            yield "  worst; most drift in latency", f"{shares.min():.1%}; {drifts.max():.2f}x", ""

    def mixes(self):
        figures = self.each(pool_share_and_bystander, [build() for build, _ in families.MIXES.values()])
        for (name, (_, target)), (share, refusals) in zip(families.MIXES.items(), figures, strict=True):
            yield at_least(name, share, target)
            yield at_most("  bystander refused", refusals, 0.01)

    def tight(self):
        shares = self.each(share_and_latency, map(families.tight, self.numbers))[:, 0]
        yield at_least("capacity 1 to 3, timeout of 3 service times: median", np.median(shares), 0.8)
        yield at_least("  worst", shares.min(), 0.8)

    def bursts(self):
        shares = self.each(refused, [build() for build in families.BURSTS.values()])
        for name, share in zip(families.BURSTS, shares, strict=True):
            yield at_most(f"refused of {name}", share, 0.01)

    def tiers(self):
        shares = self.each(critical_served, [build() for build in families.TIERS.values()])
        for name, share in zip(families.TIERS, shares, strict=True):
            yield at_least(f"served among 60 s sheddable tasks: {name}", share, 0.99)

    def recovery(self):
        shares = self.each(refused_after, [Service.draw(number, LARGE // 2) for number in self.numbers])
        yield at_most("refused after a flood: median", np.median(shares), 0.01)
        yield at_most("  worst", shares.max(), 0.01)


PARTS = ("floods", "cold", "calm", "disturbed", "long", "mixes", "tight", "bursts", "tiers", "recovery")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--first", type=int, default=1000, help="the number of the first random service")
    parser.add_argument("--services", type=int, default=40)
    parser.add_argument("--largest", type=int, default=2000, help="the most slots that a service may have")
    parser.add_argument("--seeds", type=int, default=1, help="for each service; their median counts")
    parser.add_argument("--traces", nargs="*", type=Path, default=[], help="Azure LLM inference traces")
    options = parser.parse_args()
    with ProcessPoolExecutor() as pool:
        bench = Bench(options, pool)
        for part in options.parts:
            show(part, ["", "measured", "target"], list(getattr(bench, part)()))


if __name__ == "__main__":
    main()
