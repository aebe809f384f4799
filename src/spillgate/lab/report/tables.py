"""Summaries as rows of text, the same in a terminal and in a report."""

from collections.abc import Iterable

from spillgate.lab.records import Summary
from spillgate.lab.report.page import Table

_SHARES_AND_TIMES = ("refused", "errors", "no answer", "p50 ms", "p99 ms", "refusal p99 ms")


def summary_table(title: str, key: str, rows: Iterable[tuple[str, Summary]], note: str = "") -> Table:
    """One row for each named summary. `key` heads the column of names."""
    rows = list(rows)
    retried = any(summary.sent != summary.offered for _, summary in rows)
    rates = ("offered", "sent", "goodput") if retried else ("offered", "goodput")
    columns = (key, *(f"{rate}/s" for rate in rates), *_SHARES_AND_TIMES)
    return Table(title, columns, [(name, *_cells(summary, rates)) for name, summary in rows], note)


def _cells(summary: Summary, rates: Iterable[str]) -> list[str]:
    return [
        *(number(getattr(summary, rate)) for rate in rates),
        *map(percent, (summary.refused, summary.error, summary.no_answer)),
        *(number(milliseconds(seconds)) for seconds in (summary.p50, summary.p99, summary.refusal_p99)),
    ]


def milliseconds(seconds: float | None) -> float | None:
    return None if seconds is None else seconds * 1000


def number(value: float | None) -> str:
    if value is None:
        return "-"
    return f"{value:.1f}" if 0 < value < 9.95 else f"{value:,.0f}"


def duration(seconds: float | None) -> str:
    return "-" if seconds is None else f"{number(seconds * 1000)} ms"


def percent(share: float) -> str:
    """Format a share. One that is nearly 0 or 1 shows as <0.1% or >99.9%, never as 0.0% or 100.0%."""
    if share in (0, 1):
        return f"{share:.0%}"
    if share < 0.001:
        return "<0.1%"
    return ">99.9%" if share > 0.999 else f"{share:.1%}"
