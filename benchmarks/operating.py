"""`spillgate check`, the demand signal and what metrics cost: python -m benchmarks.operating"""

import json
import subprocess
import sys
import threading
from tempfile import TemporaryDirectory

import httpx
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.apps.services import NOMINAL
from benchmarks.cost import alternate
from benchmarks.support import contenders
from benchmarks.support.rig import LOAD_CORE, capacity, chosen, mark, offer, server, show, stream
from spillgate.lab.process import pinned
from spillgate.lab.records import Fate


def run_check(url):
    with TemporaryDirectory() as folder, pinned(LOAD_CORE):
        command = [
            sys.executable,
            "-m",
            "spillgate",
            "check",
            url,
            "--json",
            "--report",
            f"{folder}/report.html",
        ]
        return json.loads(subprocess.run(command, capture_output=True).stdout)


def check_row(name, found, truth, expected):
    failed = "; ".join(
        f"{each['name']}: {each['detail']}" for each in found["checks"] if each["passed"] is False
    )
    share = (found["capacity"] or 0) / truth
    figure = (
        mark(found["result"], found["result"] == expected),
        mark(f"capacity {share:.0%}", abs(share - 1) <= 0.1),
    )
    return name, ", ".join(figure), failed or found["obstacle"] or ""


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
            run = offer(
                service.url, stream(route, (most / 2, 2), (2 * most, 10), (4 * most, 11), connections=300)
            )
            ours = [_total(service.url, f"requests_{name}_total") for name in ("offered", "refused")]
        for load, reading in zip((2, 4), readings, strict=True):
            yield (
                f"{route}: demand at {load}x",
                mark(f"{reading:.2f}", abs(reading / load - 1) <= 0.2),
                "within 20%",
            )
        theirs = [len(run.records), sum(record.fate is Fate.REFUSED for record in run.records)]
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
    for part in chosen(__doc__, check, haproxy, signal, cost):
        show(part.__name__, ["", "measured", "target"], list(part()))


if __name__ == "__main__":
    main()
