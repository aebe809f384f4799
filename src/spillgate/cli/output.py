"""What the commands share: results go to stdout, and everything else to stderr."""

import json
import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import typer
from rich import box, progress, table
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from spillgate.cli.errors import fail
from spillgate.lab.load import Progress
from spillgate.lab.records import Fate
from spillgate.lab.report.page import Table

INTERRUPTED = 130  # the shell's status for Ctrl-C

out = Console(markup=False, highlight=False, emoji=False)
err = Console(markup=False, highlight=False, emoji=False, stderr=True)


def printable(text: str) -> str:
    """Escape control characters in a user's text, and any that the terminal's encoding cannot show."""
    text = "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
    return text.encode(out.encoding, "backslashreplace").decode(out.encoding)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        err.print(Text.assemble(("warning: ", "bold yellow"), warning), soft_wrap=True)


def show_table(source: Table) -> None:
    """Print a table. In a narrow terminal the headings wrap, but figures are never wrapped or cut."""
    shown = table.Table(
        title=source.title, title_justify="left", title_style="bold", box=box.SIMPLE_HEAD, padding=0
    )
    rows = [list(map(printable, row)) for row in source.rows]
    for index, heading in enumerate(source.columns):
        width = max(map(cell_len, [*heading.split(), *(row[index] for row in rows)]))
        shown.add_column(heading, justify="right" if index else "left", min_width=width)
    for row in rows:
        shown.add_row(*row)
    out.print(shown, crop=False)


def show(tables: Iterable[Table], data: object, as_json: bool) -> None:
    if as_json:
        typer.echo(json.dumps(data, indent=2))
    else:
        for each in tables:
            show_table(each)


def check_writable(path: Path) -> None:
    """Exit with an error if `path` cannot be written, so that the user learns it before a long run."""
    try:
        if path.is_dir():
            fail(f"cannot write {path}: it is a directory")
        if not path.parent.is_dir():
            fail(f"cannot write {path}: there is no directory {path.parent}")
        if not os.access(path if path.exists() else path.parent, os.W_OK):
            fail(f"cannot write {path}: permission denied")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")


def save(what: str, path: Path, text: str) -> None:
    try:
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        fail(f"cannot write {path}: {error.strerror}")
    err.print(f"{what}: {path}", soft_wrap=True)


@contextmanager
def live_progress(seconds: float | None) -> Iterator[Callable[[str, Progress], None]]:
    """Show a progress bar for each named run, if stderr is a terminal.

    The bars are redrawn only on an update. A thread to refresh them would take time from the load generator.
    """
    bars = progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(bar_width=12),
        progress.TextColumn("{task.fields[figures]}"),
        console=err,
        auto_refresh=False,
        transient=True,
    )
    if not err.file.isatty():
        yield lambda name, now: None
        return
    tasks: dict[str, progress.TaskID] = {}

    def update(name: str, now: Progress) -> None:
        count = Counter(record.fate for record in now.recent)
        rate = {fate: count[fate] / now.interval for fate in Fate}
        clock = "" if seconds is None else f"{min(now.elapsed, seconds):.0f}/{seconds:.0f} s  "
        figures = (
            f"{clock}served {rate[Fate.SERVED]:,.0f}/s  "
            f"refused {rate[Fate.REFUSED]:,.0f}/s  failed {rate[Fate.ERROR] + rate[Fate.NO_ANSWER]:,.0f}/s"
        )
        if name not in tasks:
            tasks[name] = bars.add_task(name, total=seconds, figures=figures)
        bars.update(tasks[name], completed=now.elapsed, figures=figures, refresh=True)

    with bars:
        yield update
