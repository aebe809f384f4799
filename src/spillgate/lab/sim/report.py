"""The HTML report of a simulation."""

import warnings
from collections.abc import Callable
from itertools import pairwise
from math import inf

import numpy as np

from spillgate.lab.records import Summary
from spillgate.lab.report.charts import AMBER, BLUE, GREEN, GREY, PURPLE, RED, Series, line_chart
from spillgate.lab.report.page import Chart, render_page
from spillgate.lab.report.tables import duration, milliseconds, number
from spillgate.lab.sim.comparison import Comparison, Contender
from spillgate.lab.sim.result import Result

SLICES = 60
TIME = "time (s)"
_LIMIT_COLORS = (GREEN, PURPLE, AMBER)

Points = list[tuple[float, float | None]]


def simulation_report(comparison: Comparison, source: str) -> str:
    scenario = comparison.scenario
    timelines = [_timeline(contender) for contender in comparison.contenders]

    def lines(figure: Callable[[Summary], float | None]) -> list[Series]:
        return [
            Series(contender.name, [(at, figure(part)) for at, part in timeline], color)
            for contender, timeline, color in zip(
                comparison.contenders, timelines, (RED, BLUE, GREEN), strict=True
            )
        ]

    offered = Series("offered", [(at, part.offered) for at, part in timelines[-1]], GREY, dashed=True)
    goodput = line_chart([offered, *lines(lambda part: part.goodput)], x_label=TIME, y_label="requests/s")
    latency = line_chart(
        lines(lambda part: milliseconds(part.p99)), x_label=TIME, y_label="p99 (ms)", wide=False
    )
    refusals = line_chart(
        lines(lambda part: 100 * part.refused if part.requests else None)[1:],
        x_label=TIME,
        y_label="refused (%)",
        wide=False,
    )
    return render_page(
        scenario.title or "Simulation",
        [
            Chart("Goodput", goodput, "Successful answers that came before the caller's timeout."),
            Chart("Latency of served requests", latency, "A gap means that none was served.", wide=False),
            Chart("Refusals", refusals, "The share of the requests sent at each moment.", wide=False),
            _limits(comparison),
            *comparison.tables(),
        ],
        lead="Simulated with no shedder, the best fixed cap in hindsight, and Spillgate's defaults.",
        figures=[
            *(
                (f"goodput, {c.name}", f"{number(c.result.summary().goodput)}/s")
                for c in comparison.contenders
            ),
            ("p99 served, Spillgate", duration(comparison.spillgate.result.summary().p99)),
        ],
        warnings=comparison.warnings(),
        settings=[
            ("Scenario", source),
            *((f"Bottleneck {n}", f"{b.kind} of {b.size:,}") for n, b in scenario.bottlenecks.items()),
            ("Seed", str(comparison.seed)),
        ],
    )


def _timeline(contender: Contender) -> list[tuple[float, Summary]]:
    edges = np.linspace(0, contender.result.scenario.duration, SLICES + 1).tolist()
    return [((start + end) / 2, contender.result.summary(start, end)) for start, end in pairwise(edges)]


def _limits(comparison: Comparison) -> Chart:
    """Chart the learned limit over time. Routes whose limits were the same throughout get one line."""
    names: dict[tuple[tuple[float, float | None], ...], list[str]] = {}
    for name in dict.fromkeys(route.path or route.name for route in comparison.scenario.routes):
        if steps := _steps(comparison.spillgate.result, name):
            names.setdefault(tuple(steps), []).append(name)
    series = [
        # All lines but the first are dashed, so that both show where two overlap.
        Series(_label(routes), steps, color, dashed=color != GREEN)
        for (steps, routes), color in zip(names.items(), _LIMIT_COLORS, strict=False)
    ]
    note = "For each congested route. A gap means no limit." if series else "Spillgate set no limit."
    if comparison.scenario.replicas.count > 1:
        note += " This is the first replica."
    if len(names) > len(series):
        note += f" Only the first {len(series)} of {len(names)} lines are drawn."
    cap = [(0, comparison.cap), (comparison.scenario.duration, comparison.cap)]
    highest = max((limit or 0 for line in series for _, limit in line.points), default=inf)
    if comparison.cap <= 3 * highest:  # a far higher line would flatten the rest
        series.append(Series(comparison.fixed.name, cap, BLUE))
    with warnings.catch_warnings():
        # A glyph that matplotlib's font lacks does no harm, since the browser draws the text.
        warnings.filterwarnings("ignore", "Glyph")
        svg = line_chart(series, x_label=TIME, y_label="requests in flight")
    return Chart("Learned limit", svg, note)


def _label(routes: list[str]) -> str:
    name = "".join(filter(str.isprintable, routes[0]))[:20]
    return f"{name} and {len(routes) - 1} more" if routes[1:] else name


def _steps(result: Result, route: str) -> Points:
    end = result.scenario.duration
    changes = [(at, change.after) for at, change in result.limits if route in change.routes and at < end]
    spans = pairwise([*changes, (end, None)])
    return [(at, limit) for (start, limit), (until, _) in spans for at in (start, until)]
