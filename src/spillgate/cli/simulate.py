"""`spillgate simulate`."""

import json
from pathlib import Path
from typing import Annotated

import typer
from typer import Argument, Option

from spillgate.cli.errors import fail
from spillgate.cli.load_options import Json, Report
from spillgate.cli.output import check_writable, err, out, printable, save, show, warn
from spillgate.files.reading import InputError
from spillgate.lab.sim.comparison import Comparison
from spillgate.lab.sim.files import find_scenario, read_scenario, shipped
from spillgate.lab.sim.report import simulation_report


def simulate(
    scenario: Annotated[
        str | None, Argument(metavar="SCENARIO", help="A TOML file, or the name of a shipped scenario.")
    ] = None,
    list_them: Annotated[bool, Option("--list", help="List the shipped scenarios.")] = False,
    seed: Annotated[int, Option(metavar="N", min=0, help="Fixes the arrivals and their work.")] = 0,
    as_json: Json = False,
    report: Report = Path("spillgate-simulate.html"),
) -> None:
    """Compare no shedder, the best fixed cap and Spillgate on a model of a service."""
    if list_them or scenario is None:
        _list_scenarios(as_json)
        return
    check_writable(report)
    try:
        model = read_scenario(find_scenario(scenario))
        with err.status("Simulating"):
            comparison = Comparison.of(model, seed)
    except InputError as error:
        fail(printable(str(error)))

    if model.title and not as_json:
        out.print(printable(model.title), end="\n\n")
    show(comparison.tables(), comparison.as_json(), as_json)
    warn(comparison.warnings())

    save("Report", report, simulation_report(comparison, printable(scenario)))


def _list_scenarios(as_json: bool) -> None:
    paths = shipped()
    titles = {name: read_scenario(path).title for name, path in paths.items()}
    if as_json:
        typer.echo(json.dumps(titles, indent=2))
        return
    for name, title in titles.items():
        out.print(f"{name:<17}{title}", soft_wrap=True)
    folder = next(iter(paths.values())).parent
    err.print(f"\nRun one with `spillgate simulate NAME`, or copy its file from {folder}", soft_wrap=True)
