"""The demo: the same rising load on one service, first bare and then guarded."""

import os
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from spillgate.config.options import PREFIX
from spillgate.lab.load import Progress, run_load
from spillgate.lab.plan import Step, Stream
from spillgate.lab.process import serve_asgi
from spillgate.lab.records import Run, Summary
from spillgate.lab.report.tables import percent

POOL = 10  # connections
HOLD = 0.05  # seconds for which a request holds a connection
TIMEOUT = 1.0
# Each step's rate, as a multiple of the capacity, POOL / HOLD. The last step shows recovery.
LOADS = (0.5, 0.7, 0.9, 1.5, 2.5, 4.0, 0.5)
SERVICE = (
    f"A FastAPI route holds one of {POOL} pooled connections for {HOLD * 1000:.0f} ms. "
    f"Its callers give up after {TIMEOUT:g} s."
)
METHOD = "Figures are from the second half of each step, once the change of load has taken effect."


@dataclass(frozen=True, slots=True)
class DemoRun:
    """One service under the demo's load."""

    name: str
    run: Run
    steps: list[Summary]  # the second half of each step; fewer steps if Ctrl-C ended the run

    @classmethod
    def of(cls, name: str, run: Run, stream: Stream) -> "DemoRun":
        reached = [
            (start, min(end, run.seconds)) for _, start, end in stream.windows() if start < run.seconds
        ]
        return cls(name, run, [run.summary((start + end) / 2, end) for start, end in reached])

    @property
    def warnings(self) -> list[str]:
        """Overload causes refusals and timeouts. An error means that something else is wrong."""
        errors = [
            f"{count:,} requests ended in an error: {cause}" for cause, count in self.run.errors.items()
        ]
        return [f"{self.name}: {warning}" for warning in (*errors, *self.run.warnings)]

    @property
    def rising(self) -> list[Summary]:
        return self.steps[: len(LOADS) - 1]

    @property
    def peak(self) -> Summary:
        return self.rising[-1]

    @property
    def afterwards(self) -> Summary:
        return self.steps[-1]


def step_names() -> list[str]:
    *rising, last = (f"{load * POOL / HOLD:.0f}/s" for load in LOADS)
    return [*rising, f"back to {last}"]


def run_demo(step_seconds: float, on_progress: Callable[[str, Progress], None]) -> list[DemoRun]:
    """Load the bare service, and then the guarded one. After Ctrl-C, return the runs so far."""
    stream = Stream(path="/orders", steps=[Step(load * POOL / HOLD, step_seconds) for load in LOADS])
    # Blank the user's SPILLGATE_* variables, so the demo runs on the defaults. Empty counts as unset.
    defaults = {name: "" for name in os.environ if name.startswith(PREFIX)}
    trials = []
    for name in ("bare", "guarded"):
        with serve_asgi(f"spillgate.lab.demo_service:{name}", "--factory", env=defaults) as server:
            run = run_load(server.url, [stream], timeout=TIMEOUT, on_progress=partial(on_progress, name))
        trials.append(DemoRun.of(name, run, stream))
        if run.interrupted:
            break
    return trials


def verdict(bare: DemoRun, guarded: DemoRun) -> str:
    return (
        f"Offered {bare.peak.offered:,.0f} requests/s, the bare service served {bare.peak.goodput:,.0f}/s "
        f"and the guarded one {guarded.peak.goodput:,.0f}/s. When the load fell again, they served "
        f"{percent(bare.afterwards.served)} and {percent(guarded.afterwards.served)} of it."
    )
