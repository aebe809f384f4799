"""The HTML report of a check."""

from spillgate.lab.check.verdicts import CheckResult
from spillgate.lab.load.report import OFFERED, all_served, timeline_chart
from spillgate.lab.report.charts import GREEN, Series, line_chart
from spillgate.lab.report.page import Chart, Table, render_page


def check_report(outcome: CheckResult, url: str) -> str:
    survey, run = outcome.trial.survey, outcome.trial.run
    points = sorted((each.offered, each.throughput) for each in survey.points)
    series = [all_served(points[-1][0]), Series("answered", points, GREEN)]
    curve = Chart("Finding capacity", line_chart(series, x_label=OFFERED, y_label="answers/s", markers=True))
    steps, *checks = outcome.tables()
    flood = [timeline_chart("Half of capacity, twice capacity, and half again", run)] if run else []
    sections: list[Chart | Table] = [*checks, *flood, curve, steps]
    return render_page(
        f"Overload check: {outcome.result}",
        sections,
        lead=url,
        figures=outcome.figures(),
        warnings=[survey.obstacle] if survey.obstacle else [],
    )
