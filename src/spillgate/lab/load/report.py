"""The HTML report of a load test."""

from collections.abc import Sequence

from spillgate.lab.load.findings import Findings, StepResult
from spillgate.lab.records import Fate, Run, Summary
from spillgate.lab.report.charts import AMBER, BLUE, GREEN, GREY, PURPLE, RED, Series, line_chart
from spillgate.lab.report.page import Chart, render_page
from spillgate.lab.report.tables import duration, milliseconds, number, percent

OFFERED = "offered load (requests/s)"
_FATE_COLORS = {Fate.SERVED: GREEN, Fate.REFUSED: AMBER, Fate.ERROR: PURPLE, Fate.NO_ANSWER: RED}


def load_report(findings: Findings) -> str:
    settings, total = findings.settings, findings.total
    steps = [step for step in findings.steps if step.summary.requests]
    best = max((step.summary.goodput for step in steps), default=0.0)
    rising, falling = _split_by_direction(steps)
    return render_page(
        "Load test",
        [
            _goodput(rising, falling),
            _latency(rising),
            _refusals(rising),
            timeline_chart("Timeline", findings.run),
            *findings.tables(),
        ],
        lead=f"{settings['method']} {settings['url']}: {total.requests:,} requests in {total.seconds:,.1f} s",
        figures=[
            ("goodput in the best step", f"{number(best)}/s"),
            ("served", percent(total.served)),
            ("refused", percent(total.refused)),
            ("p99 of served requests", duration(total.p99)),
        ],
        warnings=findings.run.warnings,
        settings=[
            ("Caller's timeout", f"{settings['timeout']:g} s"),
            ("Caller's behaviour", settings["behaviour"]),
            ("Connections", _connections(settings["keep_alive"], settings["connections"])),
            ("Headers (values withheld)", ", ".join(settings["header_names"]) or "none"),
            ("Body", f"{settings['body_bytes']:,} bytes"),
            ("Seed", str(settings["seed"])),
        ],
    )


def all_served(most: float) -> Series:
    """The line y = x up to `most`: what goodput would be if every offered request were served."""
    return Series("if all were served", [(0, 0), (most, most)], guide=True)


def timeline_chart(title: str, run: Run, *, wide: bool = True) -> Chart:
    """The rate of each fate that occurred, by the time of the scheduled send."""
    slices = run.timeline(min(max(round(run.seconds * 2), 4), 80))
    series = [Series("offered", [(at, part.offered) for at, part in slices], GREY, dashed=True)]
    if any(part.sent != part.offered for _, part in slices):
        series.append(Series("attempts sent", [(at, part.sent) for at, part in slices], BLUE, dashed=True))
    for fate, color in _FATE_COLORS.items():
        points = [(at, part.offered * getattr(part, fate)) for at, part in slices]
        if any(rate for _, rate in points):
            series.append(Series(fate.label, points, color))
    svg = line_chart(series, x_label="time of sending (s)", y_label="requests/s", wide=wide)
    return Chart(title, svg, "What became of the requests sent at each moment.", wide)


def _split_by_direction(steps: Sequence[StepResult]) -> tuple[list[StepResult], list[StepResult]]:
    """Separate the steps in which load rises from those that come after a heavier step.

    With rates of 100, 400 and 200, the step at 200 may meet the backlog left by 400. It would distort the
    curve of goodput against load, so it gets a line of its own.
    """
    rising: list[StepResult] = []
    falling: list[StepResult] = []
    for step in steps:
        (falling if rising and step.rate < rising[-1].rate else rising).append(step)
    return rising, falling


def _goodput(rising: Sequence[StepResult], falling: Sequence[StepResult]) -> Chart:
    most = max((step.summary.offered for step in rising), default=1.0)
    series = [all_served(most)]
    for name, steps, color in (("goodput", rising, GREEN), ("after a heavier step", falling, BLUE)):
        if steps:
            series.append(Series(name, [(s.summary.offered, s.summary.goodput) for s in steps], color))
    svg = line_chart(series, x_label=OFFERED, y_label="goodput (answers/s)", markers=True)
    return Chart("Goodput against offered load", svg, "Successful answers that came before the timeout.")


def _latency(steps: Sequence[StepResult]) -> Chart:
    series = [
        Series("p50", [(step.summary.offered, milliseconds(step.summary.p50)) for step in steps]),
        Series("p99", [(step.summary.offered, milliseconds(step.summary.p99)) for step in steps]),
    ]
    svg = line_chart(series, x_label=OFFERED, y_label="latency (ms)", markers=True, wide=False)
    return Chart("Latency of served requests", svg, "As load rises. Refusals do not count.", wide=False)


def _refusals(steps: Sequence[StepResult]) -> Chart:
    def refused(summary: Summary) -> float | None:
        return 100 * summary.refused if summary.requests else None

    series = [
        Series(tier, [(step.summary.offered, refused(step.tiers[tier])) for step in steps])
        for tier in (steps[0].tiers if steps else ())
    ] or [Series("no tier named", [(step.summary.offered, refused(step.summary)) for step in steps])]
    svg = line_chart(series, x_label=OFFERED, y_label="refused (%)", markers=True, wide=False)
    return Chart("Refusals by tier", svg, "As load rises, the share of each tier refused.", wide=False)


def _connections(keep_alive: bool, kept: int) -> str:
    if not keep_alive:
        return "a new one for each request"
    return f"keep-alive, {kept:,} opened beforehand" if kept else "keep-alive, opened as needed"
