"""What the benchmarks on real servers share: the server on one core, the load on another."""

import argparse
import sys

from rich.console import Console
from rich.table import Table

from spillgate.lab.load import run_load
from spillgate.lab.plan import Step, Stream
from spillgate.lab.process import pinned, serve, serve_asgi
from spillgate.lab.records import Fate

SERVER_CORE, LOAD_CORE = 0, 1
KEPT_OPEN = 1500
TIMEOUT = 2.0
NO_DRIFT = 1.05  # the most by which latency may grow over a long flood
DOOR = "--http", "spillgate.server.uvicorn:Door"

console = Console(width=170)


def server(app, *options, env=None):
    return serve_asgi(app, *options, env=env, core=SERVER_CORE)


def run_command(app, *options):
    """The app under `spillgate run`."""
    command = [sys.executable, "-m", "spillgate", "run", app, "--port", "{port}", "--drain-delay", "0"]
    return serve(
        [*command, "--log-level", "warning", "--timeout-keep-alive", "3600", *options], core=SERVER_CORE
    )


def stream(route, *steps, keep_alive=True, name="load", connections=KEPT_OPEN, **more):
    return Stream(
        name=name,
        path=f"/{route}",
        steps=[Step(*step) for step in steps],
        keep_alive=keep_alive,
        connections=connections if keep_alive else 0,
        **more,
    )


def offer(url, *streams, seed=0):
    with pinned(LOAD_CORE):
        run = run_load(url, streams, timeout=TIMEOUT, seed=seed)
    for warning in run.warnings:
        console.print(f"note: {warning}", markup=False)
    return run


def capacity(url, route, nominal, keep_alive=True):
    """Answers per second under a slight overload, before any caller gives up."""
    run = offer(url, stream(route, (1.2 * nominal, 4), keep_alive=keep_alive))
    ends = [record.at + record.latency for record in run.records if record.fate is Fate.SERVED]
    return sum(1 <= end < 4 for end in ends) / 3


def show(title, columns, rows):
    table = Table(*columns, title=title)
    for row in rows:
        table.add_row(*map(str, row))
    console.print(table)


def chosen(description, *parts):
    """Those of these functions that the command line names with --parts, or else all."""
    parser, names = argparse.ArgumentParser(description=description), [part.__name__ for part in parts]
    parser.add_argument("--parts", nargs="+", choices=names, default=names)
    return [parts[names.index(name)] for name in parser.parse_args().parts]


def mark(text, met):
    return text if met else f"{text} MISS"
