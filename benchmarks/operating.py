"""`spillgate check`, shadow mode, the metrics' truth and their cost: python -m benchmarks.operating"""

import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack
from functools import partial
from operator import le
from statistics import mean
from unittest.mock import patch

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.apps.services import NOMINAL
from benchmarks.behind_nginx import nginx
from benchmarks.cost import alternate
from benchmarks.memory import remote_pool, work
from benchmarks.simulated import kinds
from benchmarks.support import contenders
from benchmarks.support.checks import check_row, run_check
from benchmarks.support.rig import SERVER_CORE, capacity, chosen, mark, offer, server, show, stream
from spillgate.admission.gate import Gate
from spillgate.admission.policy import Policy
from spillgate.lab.load import run_load
from spillgate.lab.process import serve
from spillgate.lab.records import Fate
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.workload import draw

SEEDS = range(10_000, 10_020)  # shadow mode was tuned on seeds below 1000


def check():
    for route, nominal in NOMINAL.items():
        with server("benchmarks.apps.services:bare") as bare:
            truth = capacity(bare.url, route, nominal)
        for app, expected in (("bare", "fail"), ("guarded", "pass")):
            with server(f"benchmarks.apps.services:{app}") as service:
                yield check_row(f"{route}, {app}", run_check(f"{service.url}/{route}"), truth, expected)


def haproxy():
    with contenders.haproxy(10) as service:
        yield check_row(
            "pool behind HAProxy's maxconn", run_check(service.url + "/pool"), NOMINAL["pool"], "fail"
        )


def _played(family, seed, mode):
    """The share of attempts that is refused, or would be; and the most spells of any process."""
    gates = []

    class Counting(Gate):
        def __init__(self, policy, chance):
            super().__init__(Policy(shadow=mode == "shadow"), chance)
            self.offered, self.spells = 0, set()
            gates.append(self)

        def offer(self, *request):
            answer, self.offered = super().offer(*request), self.offered + 1
            self.spells |= {self.tally.spell_began} - {0}
            return answer

    with patch("spillgate.lab.sim.replicas.Gate", Counting):
        run(draw(family(seed), seed))
    refused = sum(
        sum(tier.values()) for each in gates for tier in each.tally.refused + each.tally.would_refuse
    )
    return refused / sum(each.offered for each in gates), max(len(each.spells) for each in gates)


def _compared(family, seed):
    (real, real_spells), (share, spells) = (_played(family, seed, mode) for mode in ("enforce", "shadow"))
    return abs(share - real), spells, real_spells


def shadow():
    """Simulated, on the league's families."""
    with ProcessPoolExecutor() as pool:
        for family in kinds.FAMILIES:
            gaps, spells, real = zip(*pool.map(partial(_compared, family), SEEDS), strict=True)
            if family in kinds.HEALTHY:
                found = (
                    f"a spell in {sum(map(bool, spells))} of {len(SEEDS)}; enforcing, {sum(map(bool, real))}"
                )
                yield family.__name__, mark(found, not any(spells)), "none"
            else:
                close, alike = (
                    mean(each <= 0.1 for each in gaps),
                    mean(map(le, spells, (max(1, each) for each in real))),
                )
                found = f"{close:.0%} within 10 points, worst {100 * max(gaps):.0f}; spells {alike:.0%}"
                yield family.__name__, mark(found, close >= 0.9), "90%"


def counts():
    """Two nodes of two workers behind the nginx recipe. Callers wait 2 s, and hasty ones 0.12 s."""
    with remote_pool() as env, ExitStack() as stack:
        command = [
            sys.executable,
            "-m",
            "spillgate",
            "run",
            "benchmarks.apps.remote:bare",
            "--port",
            "{port}",
        ]
        command += ["--workers", "2", "--metrics", "/metrics", "--drain-delay", "0"]
        nodes = [stack.enter_context(serve(command, env=env, core=SERVER_CORE)) for _ in range(2)]
        front = stack.enter_context(nginx([each.port for each in nodes]))
        time.sleep(2)
        with ThreadPoolExecutor() as threads:
            loads = {2.0: work((0.4, 8), (2, 30)), 0.12: work((0.2, 8), (1, 30))}
            runs = [
                threads.submit(run_load, front.url, [load], timeout=wait, seed=wait)
                for wait, load in loads.items()
            ]
            time.sleep(36)
            demand = mean(_total(each.url, "demand") / 2 for each in nodes)
        records = [each for one in runs for each in one.result().records]
        time.sleep(6)
        theirs = {"offered": len(records), "good": sum(each.fate is Fate.SERVED for each in records)}
        left = sum(each.fate is Fate.NO_ANSWER for each in records)
        for name, count in theirs.items():
            ours = sum(_total(each.url, f"route_{name}_total") for each in nodes)
            found = mark(f"{ours:,.0f} to {count:,}", abs(ours / count - 1) <= 0.02)
            yield f"{name}, to the tester's, with {left:,} hang-ups", found, "within 2%"
        yield "demand at 3x", mark(f"{demand:.2f}", abs(demand / 3 - 1) <= 0.2), "within 20%"


def _total(url, name):
    families = text_string_to_metric_families(httpx.get(url + "/metrics/").text)
    return sum(
        sample.value for family in families for sample in family.samples if sample.name == f"spillgate_{name}"
    )


def signal():
    """One reading at the end of each of two 10 s steps."""
    for route, nominal in NOMINAL.items():
        with server("benchmarks.apps.services:bare") as bare:
            most = capacity(bare.url, route, nominal)
        with server("benchmarks.apps.observed:prometheus") as service:
            readings = []
            timers = [
                threading.Timer(at, lambda r=readings: r.append(_total(service.url, "demand")))
                for at in (12, 22)
            ]
            for timer in timers:
                timer.start()
            result = offer(
                service.url, stream(route, (most / 2, 2), (2 * most, 10), (4 * most, 11), connections=300)
            )
            ours = [_total(service.url, f"requests_{name}_total") for name in ("offered", "refused")]
        for load, reading in zip((2, 4), readings, strict=True):
            yield (
                f"{route}: demand at {load}x",
                mark(f"{reading:.2f}", abs(reading / load - 1) <= 0.2),
                "within 20%",
            )
        theirs = [len(result.records), sum(record.fate is Fate.REFUSED for record in result.records)]
        yield "  offered and refused, to the tester's", mark(f"{ours} to {theirs}", ours == theirs), "equal"


def cost():
    for exporter in ("prometheus", "otel"):
        servers = (
            server("benchmarks.apps.observed:unobserved"),
            server(f"benchmarks.apps.observed:{exporter}"),
        )
        ratio, rate, _ = alternate(*servers, "/cheap", rounds=15)
        yield f"/cheap with {exporter} on, to off", mark(f"{ratio:.1%} of {rate:,.0f}/s", ratio > 0.97), "97%"


def main():
    for part in chosen(__doc__, check, haproxy, shadow, signal, counts, cost):
        show(part.__name__, ["", "measured", "target"], list(part()))


if __name__ == "__main__":
    main()
