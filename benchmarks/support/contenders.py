"""Ways to guard the same service. Each gives a running server for the length of a `with` block."""

from contextlib import contextmanager
from functools import partial

from benchmarks.support import fronts
from benchmarks.support.rig import run_command, server


def bare():
    return server("benchmarks.apps.services:bare")


def spillgate():
    return server("benchmarks.apps.services:guarded")


def door():
    return run_command("benchmarks.apps.services:bare")


def counter(cap):
    return server("benchmarks.apps.counter:capped", "--factory", env={"CAP": str(cap)})


def uvicorn(cap):
    """Its count includes the newcomer's own connection. It logs each refusal unless it is silenced."""
    return server(
        "benchmarks.apps.services:bare", "--limit-concurrency", str(cap + 1), "--log-level", "error"
    )


@contextmanager
def behind(front_of):
    with bare() as upstream, front_of(upstream) as front:
        yield front


def haproxy(cap):
    return behind(partial(fronts.haproxy_with_queue, cap))


def envoy():
    return behind(fronts.envoy)


def proxy():
    return behind(fronts.ours)
