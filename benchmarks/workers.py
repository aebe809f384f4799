"""Several workers that share one PostgreSQL: python -m benchmarks.workers"""

import argparse
import sys
import time
from collections import Counter
from contextlib import contextmanager
from math import ceil
from tempfile import TemporaryDirectory

from benchmarks.apps.database_service import CAPACITY, LOCKS, POOL, READY, SCHEMA
from benchmarks.support.checks import check_row, run_check
from benchmarks.support.postgres_server import postgres
from benchmarks.support.rig import NO_DRIFT, SERVER_CORE, console, mark, offer, show, stream
from spillgate import Criticality
from spillgate.lab.process import serve
from spillgate.lab.records import Fate

CALM, WINDOW = 10, 30  # seconds
TRIAL, SETTLE = 5, 3  # seconds
CAPS = (2, 4, 8)  # to try: all workers' caps together, as a multiple of the database's locks
START_TIMEOUT = 60  # seconds


@contextmanager
def serving(app, workers, cap=0, **env):
    """Yields the URL. Every run gets a fresh database too, as an earlier one may have left a backlog."""
    command = [sys.executable, "-m", "benchmarks.apps.database_service", app, str(workers), "{port}"]
    with (
        postgres(SCHEMA, max_connections=workers * POOL + 10, deadlock_timeout="1h") as database,
        serve(command, env={"DATABASE": database, "CAP": str(cap), **env}, core=SERVER_CORE) as service,
    ):
        deadline = time.monotonic() + START_TIMEOUT
        while service.output().count(READY) < workers:
            if time.monotonic() > deadline:
                raise RuntimeError(f"not all workers started:\n{service.output()}")
            time.sleep(0.1)
        yield service.url


def queries(*steps, **more):
    """Each step is a multiple of the capacity, and its seconds."""
    return stream("query", *((share * CAPACITY, seconds) for share, seconds in steps), **more)


def run_flood(app, workers, calm, seconds, cap=0):
    """The run, and how many requests each worker served."""
    served_by = Counter()
    load = queries((0.7, calm), (3, seconds), judge=lambda pid: served_by.update([pid]))
    with serving(app, workers, cap) as url:
        return offer(url, load), served_by


def best_cap(workers, seconds):
    """The smallest of those within 1% of the best goodput, as a larger one only adds latency."""
    caps = [ceil(multiple * LOCKS / workers) for multiple in CAPS]
    rates = {cap: goodput(run_flood("capped", workers, 1, seconds, cap)[0], 2, 1 + seconds) for cap in caps}
    console.print(f"{workers} workers:", ", ".join(f"cap {cap} serves {rates[cap]:.0f}/s" for cap in caps))
    return min(cap for cap in caps if rates[cap] >= 0.99 * max(rates.values()))


def goodput(run, start, end):
    """By the time of the answer. By the time of the request, filling a long queue would count as speed."""
    answers = (record.at + record.latency for record in run.records if record.fate is Fate.SERVED)
    return sum(start <= answered < end for answered in answers) / (end - start)


def describe(run, start, end):
    summary = run.summary(start, end)
    median = "-" if summary.p50 is None else f"{summary.p50 * 1000:.0f} ms"
    return f"{goodput(run, start, end):.0f}/s", median, f"{summary.no_answer:.1%}"


def flood(options):
    seconds = options.seconds
    for workers in options.workers:
        cap = best_cap(workers, min(seconds, TRIAL))
        bare, _ = run_flood("bare", workers, options.calm, min(seconds, WINDOW))
        capped, _ = run_flood("capped", workers, options.calm, seconds, cap)
        guarded, served_by = run_flood("guarded", workers, options.calm, seconds)
        rows = []
        for start in range(0, seconds, WINDOW):
            end = min(start + WINDOW, seconds)
            window = options.calm + start, options.calm + end
            share = goodput(guarded, *window) / goodput(capped, *window)
            if start == 0:
                rows.append((f"0-{end} s", "bare", *describe(bare, *window), ""))
            rows.append((f"{start}-{end} s", f"cap {cap}", *describe(capped, *window), ""))
            rows.append(("", "Spillgate", *describe(guarded, *window), mark(f"{share:.0%}", share >= 0.95)))
        columns = ["", "", "goodput", "median", "no answer", "goodput, to the cap's (target: 95%)"]
        show(f"{workers} workers at 3x of {CAPACITY:.0f}/s", columns, rows)
        if seconds > WINDOW:  # or else the last window is the first
            drift = guarded.summary(*window).p50 / guarded.summary(options.calm, options.calm + WINDOW).p50
            console.print("Its last median latency, to its first:", mark(f"{drift:.2f}x", drift <= NO_DRIFT))
        shares = (f"{count / served_by.total():.0%}" for _, count in served_by.most_common())
        console.print("Each worker's share of what Spillgate served:", ", ".join(shares))


def tiers(options):
    calm, seconds = options.calm, min(options.seconds, WINDOW)
    with serving("guarded", 4) as url:
        run = offer(
            url,
            queries((0.4, calm), (4, seconds), tier=Criticality.SHEDDABLE),
            queries((0.25, calm + seconds), name="critical", tier=Criticality.CRITICAL, connections=200),
            stream("cheap", (50, calm + seconds), name="no database", connections=200),
        )
    rows = []
    for name in ("critical", "no database"):
        shares = (run.summary(start, stream=name).served for start in (calm, calm + SETTLE))
        rows.append((name, *(mark(f"{served:.1%}", served >= 0.99) for served in shares), "99%"))
    columns = ["", "served in the whole flood", f"after its first {SETTLE} s", "target"]
    show("4 workers, sheddable at 4x and critical at 0.25x", columns, rows)


def check(options):
    """The workers share their memory, as they do by default. It is empty at first."""
    rows = []
    for workers in options.workers:
        with TemporaryDirectory() as memory, serving("guarded", workers, SPILLGATE_MEMORY=memory) as url:
            rows.append(check_row(f"{workers} workers", run_check(f"{url}/query"), CAPACITY, "pass"))
    show("spillgate check", ["", "measured", "what failed"], rows)


def main():
    parts = {part.__name__: part for part in (flood, tiers, check)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--workers", nargs="+", type=int, default=[4, 8], help="for flood and check")
    parser.add_argument("--seconds", type=int, default=180, help="of flood")
    parser.add_argument("--calm", type=int, default=CALM, help="seconds before the flood")
    options = parser.parse_args()
    if options.seconds <= SETTLE or options.calm < 1 or min(options.workers) < 1:
        parser.error(f"--seconds must be over {SETTLE}, and --calm and --workers at least 1")
    for name in options.parts:
        parts[name](options)


if __name__ == "__main__":
    main()
