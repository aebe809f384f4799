"""A report as one HTML page that needs no other file. All text is escaped; only our own SVG is not."""

from collections.abc import Sequence
from dataclasses import dataclass

from jinja2 import Environment, PackageLoader, StrictUndefined


@dataclass(frozen=True, slots=True)
class Chart:
    title: str
    svg: str  # from `charts.line_chart`
    note: str = ""
    wide: bool = True  # if False, it takes half a row, beside another such chart


@dataclass(frozen=True, slots=True)
class Table:
    """Rows of text. The first column names the row; the rest hold figures."""

    title: str
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]
    note: str = ""


def render_page(
    title: str,
    sections: Sequence[Chart | Table],
    *,
    lead: str = "",
    figures: Sequence[tuple[str, str]] = (),
    warnings: Sequence[str] = (),
    settings: Sequence[tuple[str, str]] = (),
) -> str:
    """`figures` (the headline numbers) and `settings` are pairs of a label and a value."""
    environment = Environment(
        loader=PackageLoader("spillgate.lab.report", ""),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=title, sections=sections, lead=lead, figures=figures, warnings=warnings, settings=settings
    )
