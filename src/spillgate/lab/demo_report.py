"""The demo's HTML report and its main chart."""

from spillgate.lab.demo import METHOD, SERVICE, DemoRun, step_names, verdict
from spillgate.lab.load.report import OFFERED, all_served, timeline_chart
from spillgate.lab.report.charts import GREEN, RED, Series, line_chart
from spillgate.lab.report.page import Chart, render_page
from spillgate.lab.report.tables import duration, milliseconds, number, summary_table


def goodput_chart(bare: DemoRun, guarded: DemoRun) -> str:
    series = [
        all_served(bare.peak.offered),
        Series("bare", [(step.offered, step.goodput) for step in bare.rising], RED),
        Series("guarded by Spillgate", [(step.offered, step.goodput) for step in guarded.rising], GREEN),
    ]
    return line_chart(series, x_label=OFFERED, y_label="goodput (answers in time/s)", markers=True)


def demo_report(bare: DemoRun, guarded: DemoRun) -> str:
    trials = (bare, guarded)
    return render_page(
        "One service, bare and guarded",
        [
            Chart("Goodput against offered load", goodput_chart(bare, guarded), verdict(bare, guarded)),
            *(timeline_chart(f"{trial.name.title()}, over time", trial.run, wide=False) for trial in trials),
            _latency(bare, guarded),
            *(
                summary_table(trial.name.title(), "step", zip(step_names(), trial.steps, strict=True), METHOD)
                for trial in trials
            ),
        ],
        lead=f"{SERVICE} The guarded copy adds one line: app.add_middleware(ShedMiddleware).",
        figures=[
            ("offered at the peak", f"{number(bare.peak.offered)}/s"),
            ("goodput then, bare", f"{number(bare.peak.goodput)}/s"),
            ("goodput then, guarded", f"{number(guarded.peak.goodput)}/s"),
            ("p99 served then, guarded", duration(guarded.peak.p99)),
        ],
        warnings=[warning for trial in trials for warning in trial.warnings],
    )


def _latency(bare: DemoRun, guarded: DemoRun) -> Chart:
    series = [
        Series(trial.name, [(step.offered, milliseconds(step.p99)) for step in trial.rising], color)
        for trial, color in ((bare, RED), (guarded, GREEN))
    ]
    svg = line_chart(series, x_label=OFFERED, y_label="p99 latency (ms)", markers=True)
    return Chart("Latency of served requests", svg, "A line stops where nothing was served.")
