"""Default settings against real overload: python -m benchmarks.overload"""

import argparse

from benchmarks.apps.services import NOMINAL
from benchmarks.support.rig import capacity, console, mark, offer, run_command, server, show, stream
from spillgate import Criticality

CALM, SETTLE, FLOOD, AFTER = 4, 3, 9, 3  # seconds
MEASURED = (CALM + SETTLE, CALM + FLOOD)
PARTS = ("bare", "calm", "4x", "10x", "tiers", "bystander", "cold")
# Goodput at 4x and at 10x, by route and whether connections are kept. Other cases aim for 90% and 80%.
TARGETS_AT_THE_DOOR = {("cpu", True): (0.97, 0.95), ("cpu", False): (0.94, 0.85)}


class Case:
    """One route and one way of connecting. Every run gets a fresh server."""

    def __init__(self, route, keep_alive, loop, door):
        self.route, self.keep_alive, self.loop, self.door = route, keep_alive, loop, door
        self.targets = (TARGETS_AT_THE_DOOR if door else {}).get((route, keep_alive), (0.9, 0.8))
        self.figures = {}
        with server("benchmarks.apps.services:bare", "--loop", loop) as bare:
            self.capacity = capacity(bare.url, route, NOMINAL[route], keep_alive)
        self.figures["capacity"] = f"{self.capacity:.0f}/s"
        self.unloaded = self.run("bare", self.load((0.7, FLOOD))).summary()

    def load(self, *steps, **more):
        steps = [(share * self.capacity, seconds) for share, seconds in steps]
        return stream(self.route, *steps, keep_alive=self.keep_alive, **more)

    def run(self, app, *streams):
        start, app = (run_command, "bare") if self.door and app == "guarded" else (server, app)
        with start(f"benchmarks.apps.services:{app}", "--loop", self.loop) as service:
            return offer(service.url, *streams)

    def bare(self):
        run = self.run("bare", self.load((0.7, CALM), (4, FLOOD), (0.7, AFTER)))
        self.figures["bare: goodput at 4x"] = f"{run.summary(*MEASURED).goodput / self.capacity:.0%}"
        self.figures["bare: served afterwards"] = f"{run.summary(CALM + FLOOD + 1).served:.0%}"

    def calm(self):
        calm = self.run("guarded", self.load((0.7, FLOOD))).summary()
        ratio = calm.p50 / self.unloaded.p50
        self.figures["refused at 0.7x"] = mark(f"{calm.refused:.2%}", calm.refused < 0.001)
        self.figures["median at 0.7x, to bare"] = mark(f"{ratio:.2f}x", ratio <= 1.1)

    def flood(self):
        probes = stream("healthz", (0, CALM), (10, FLOOD), keep_alive=False, name="health")
        run = self.run("guarded", self.load((0.7, CALM), (4, FLOOD), (0.7, AFTER)), probes)
        flood, health = run.summary(*MEASURED, stream="load"), run.summary(*MEASURED, stream="health")
        after = run.summary(CALM + FLOOD + 1, stream="load")
        share, p99 = flood.goodput / self.capacity, (flood.p99 or 0) / self.unloaded.p99
        refusal = flood.refusal_p99 or 0
        self.figures |= {
            "goodput at 4x": mark(f"{share:.0%}", share >= self.targets[0]),
            "p99 at 4x, to bare at 0.7x": mark(f"{p99:.2f}x", 0 < p99 <= 2.5),
            "p99 time to a refusal": mark(f"{refusal * 1000:.0f} ms", 0 < refusal <= 0.1),
            "no answer at 4x": mark(f"{flood.no_answer:.2%}", flood.no_answer < 0.01),
            "health answered at 4x": mark(f"{health.served:.0%}", health.served == 1),
            "served 1 s afterwards": mark(f"{after.served:.1%}", after.served >= 0.99),
        }

    def deluge(self):
        run = self.run("guarded", self.load((0.7, CALM), (10, FLOOD)))
        share = run.summary(*MEASURED).goodput / self.capacity
        self.figures["goodput at 10x"] = mark(f"{share:.0%}", share >= self.targets[1])

    def tiers(self):
        flood = self.load((0.2, CALM), (4, FLOOD), tier=Criticality.SHEDDABLE)
        critical = self.load((0.5, CALM + FLOOD), name="critical", connections=100)
        served = self.run("guarded", flood, critical).summary(*MEASURED, stream="critical").served
        self.figures["critical served"] = mark(f"{served:.1%}", served >= 0.99)

    def bystander(self):
        cheap = stream("cheap", (50, CALM + FLOOD), keep_alive=self.keep_alive, name="cheap", connections=50)
        run = self.run("guarded", self.load((0.7, CALM), (4, FLOOD)), cheap)
        served = run.summary(*MEASURED, stream="cheap").served
        self.figures["cheap route served"] = mark(f"{served:.1%}", served >= 0.99)


def cold_start(keep_alive, loop):
    with server("benchmarks.apps.services:guarded", "--loop", loop) as service:
        run = offer(service.url, stream("wait", (1000, FLOOD), keep_alive=keep_alive)).summary()
    refused = mark(f"{round(run.refused * run.requests)} of {run.requests} refused", not run.refused)
    return f"{refused}, p99 {run.p99 * 1000:.0f} ms"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--routes", nargs="+", choices=NOMINAL, default=list(NOMINAL))
    parser.add_argument("--connections", nargs="+", choices=["kept", "new"], default=["kept", "new"])
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--loop", choices=["uvloop", "asyncio"], default="uvloop")
    parser.add_argument(
        "--door", action="store_true", help="under `spillgate run`, in place of the middleware"
    )
    options = parser.parse_args()
    steps = (Case.bare, Case.calm, Case.flood, Case.deluge, Case.tiers, Case.bystander)
    for connections in options.connections:
        cases = [Case(route, connections == "kept", options.loop, options.door) for route in options.routes]
        for case in cases:
            for part, step in zip(PARTS, steps, strict=False):
                if part in options.parts:
                    step(case)
        rows = [[name, *(case.figures[name] for case in cases)] for name in cases[0].figures]
        show(f"{connections} connections, {options.loop}", ["", *options.routes], rows)
        if "cold" in options.parts:
            console.print("1,000/s of 400 ms waits, cold:", cold_start(connections == "kept", options.loop))


if __name__ == "__main__":
    main()
