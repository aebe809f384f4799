"""`spillgate demo`."""

import signal
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text
from typer import Option

from spillgate.cli.errors import fail
from spillgate.cli.load_options import Report
from spillgate.cli.output import INTERRUPTED, check_writable, err, live_progress, out, save, warn
from spillgate.lab.demo import LOADS, SERVICE, DemoRun, run_demo, step_names, verdict
from spillgate.lab.demo_report import demo_report, goodput_chart
from spillgate.lab.plan import LoadError
from spillgate.lab.process import ServerError
from spillgate.lab.report.tables import milliseconds, number, percent

BAR_WIDTH = 12
MIN_STEP, MAX_STEP = 0.1, 30


def demo(
    duration: Annotated[float, Option(metavar="SECONDS", help="The length of each step.")] = 4,
    report: Report = Path("spillgate-demo.html"),
    svg: Annotated[Path | None, Option(metavar="FILE", help="Also save the main chart.")] = None,
) -> None:
    """Overload a real service on this machine, bare and then guarded, in about a minute."""
    if not MIN_STEP <= duration <= MAX_STEP:
        fail(f"--duration must be from {MIN_STEP} to {MAX_STEP} s, got {duration:g}")
    for path in filter(None, (report, svg)):
        check_writable(path)
    seconds = duration * len(LOADS)
    err.print(SERVICE)
    err.print(f"It meets {seconds:.0f} s of load twice: bare, then with app.add_middleware(ShedMiddleware).")
    try:
        with _unwind_on_signals(), live_progress(seconds) as update:
            trials = run_demo(duration, update)
    except (LoadError, ServerError) as error:
        fail(error)

    out.print(side_by_side(trials))
    warn(warning for trial in trials for warning in trial.warnings)
    if trials[-1].run.interrupted:
        raise typer.Exit(INTERRUPTED)
    out.print(verdict(*trials))

    save("Report", report, demo_report(*trials))
    if svg:
        save("Chart", svg, goodput_chart(*trials))


def side_by_side(trials: Sequence[DemoRun]) -> Table:
    """A row for each step, with each trial's goodput as a bar on one scale."""
    table = Table(box=box.SIMPLE_HEAD, padding=0)
    table.add_column("offered", justify="right", no_wrap=True)
    for trial in trials:
        table.add_column(f" {trial.name.upper()}\n goodput/s", no_wrap=True)
        table.add_column("p99 ms", justify="right")
        table.add_column("timed\nout" if trial.name == "bare" else "refused", justify="right")
    best = max((step.goodput for trial in trials for step in trial.steps), default=0) or 1
    for index, name in enumerate(step_names()[: len(trials[0].steps)]):
        cells = [cell for trial in trials if index < len(trial.steps) for cell in _cells(trial, index, best)]
        table.add_row(name, *cells)
    return table


def _cells(trial: DemoRun, index: int, best: float) -> list[RenderableType]:
    step = trial.steps[index]
    color, unserved = ("red", step.no_answer) if trial.name == "bare" else ("green", step.refused)
    bar = ("#" if out.options.ascii_only else "▇") * round(BAR_WIDTH * step.goodput / best)
    return [
        Text.assemble(f"{step.goodput:4.0f} ", (bar.ljust(BAR_WIDTH), color)),
        number(milliseconds(step.p99)),
        percent(unserved),
    ]


@contextmanager
def _unwind_on_signals() -> Iterator[None]:
    """Turn SIGTERM and SIGHUP into `SystemExit`, so that the `with` block stops the demo's server.

    By default they end this process at once, which would leave the server running.
    """
    signals = [signal.SIGTERM] if sys.platform == "win32" else [signal.SIGTERM, signal.SIGHUP]
    before = {which: signal.signal(which, lambda code, _: sys.exit(128 + code)) for which in signals}
    try:
        yield
    finally:
        for which, handler in before.items():
            signal.signal(which, handler)
