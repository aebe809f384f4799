"""Line charts as SVG text. They have no background, and their colours read on light and dark pages."""

from collections.abc import Sequence
from dataclasses import dataclass
from io import StringIO
from itertools import cycle
from math import nan
from typing import Any

GREEN, RED, BLUE, AMBER, PURPLE, GREY = "#1a9e77", "#e5533d", "#3b82f6", "#d08c00", "#a371f7", "#8b949e"
_INK = "#78828c"
_STYLE = {
    "svg.fonttype": "none",  # write labels as text, not as outlines
    "svg.hashsalt": "spillgate",  # a fixed salt for the ids, so the same data gives the same file
    "text.parse_math": False,
    "font.size": 11,
    "font.sans-serif": ["Helvetica", "Arial", "DejaVu Sans"],
    "text.color": _INK,
    "axes.labelcolor": _INK,
    "axes.edgecolor": _INK,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.grid": True,
    "axes.grid.axis": "y",
    "grid.color": _INK,
    "grid.alpha": 0.2,
    "xtick.color": _INK,
    "ytick.color": _INK,
    "ytick.left": False,
}


@dataclass(frozen=True, slots=True)
class Series:
    """A named line. A y of None leaves a gap."""

    name: str
    points: Sequence[tuple[float, float | None]]
    color: str | None = None  # None takes the next in turn
    dashed: bool = False
    guide: bool = False  # a thin line of reference, which may run off the top


def line_chart(
    series: Sequence[Series], *, x_label: str, y_label: str, markers: bool = False, wide: bool = True
) -> str:
    """Draw the series from a zero origin. The result can be saved as a file or placed in a page."""
    from matplotlib import style  # it is slow to import, and a command's work should not wait for that
    from matplotlib.figure import Figure

    narrow_columns = 3 if all(len(line.name) < 10 for line in series) else 2
    with style.context(["default", _STYLE]):
        figure = Figure(figsize=(9.6, 3.9) if wide else (4.7, 3.5), layout="constrained")
        axes = figure.add_subplot(xlabel=x_label, ylabel=y_label)
        _draw(axes, series, markers)
        figure.legend(
            axes.lines,
            [line.name for line in series],
            loc="outside upper right",
            ncols=5 if wide else narrow_columns,
            frameon=False,
            columnspacing=1.2,
        )
        svg = StringIO()
        no_metadata = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(svg, format="svg", transparent=True, metadata=no_metadata)
    return "<svg" + svg.getvalue().partition("<svg")[2]


def _draw(axes: Any, series: Sequence[Series], markers: bool) -> None:
    colors = cycle((BLUE, AMBER, PURPLE, GREEN, RED))
    for line in series:
        axes.plot(
            [x for x, _ in line.points],
            [nan if y is None else y for _, y in line.points],
            color=line.color or (GREY if line.guide else next(colors)),
            linestyle="--" if line.dashed or line.guide else "-",
            linewidth=1.1 if line.guide else 2.2,
            marker="o" if markers and not line.guide else "",
            markersize=5,
            clip_on=line.guide,
            zorder=2.6 if line.guide else 3,
        )
    heights = [y for line in series if not line.guide for _, y in line.points if y is not None]
    widths = [x for line in series for x, _ in line.points]
    axes.set_ylim(0, 1.15 * max(heights, default=0) or 1)
    axes.set_xlim(0, 1.03 * max(widths, default=0) or 1)
    for axis in (axes.xaxis, axes.yaxis):
        axis.set_major_formatter("{x:,g}")
