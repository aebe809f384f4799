"""`spillgate check`."""

import time
from functools import partial
from math import inf
from pathlib import Path
from typing import Annotated

import typer
from typer import Option

from spillgate.cli.errors import fail
from spillgate.cli.load_options import (
    Data,
    Headers,
    Insecure,
    Json,
    Method,
    Report,
    Url,
    read_body,
    read_headers,
)
from spillgate.cli.output import INTERRUPTED, check_writable, live_progress, out, save, show, warn
from spillgate.files.reading import InputError, read_bytes
from spillgate.lab.check.mix import read_mix
from spillgate.lab.check.record import record_of
from spillgate.lab.check.report import check_report
from spillgate.lab.check.trial import try_service
from spillgate.lab.check.verdicts import CheckResult
from spillgate.lab.load.target import Target
from spillgate.lab.plan import MAX_RATE, MAX_TIMEOUT, LoadError, Step, Stream
from spillgate.lab.report.page import Table
from spillgate.memory.record import MAX_BYTES, Learned, RecordError

STATUSES = {"pass": 0, "fail": 1, "could not overload it": 3}


def check(
    url: Url,
    method: Method = None,
    header: Headers = None,
    data: Data = None,
    mix: Annotated[Path | None, Option(metavar="FILE", help="Several requests to send, in TOML.")] = None,
    max_rate: Annotated[
        float, Option(metavar="N", min=4, max=MAX_RATE, help="The most requests a second to send.")
    ] = 2000,
    objective: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            min=0.001,
            help="For the p95 of served requests. By default, 3x unloaded plus 0.1.",
        ),
    ] = None,
    timeout: Annotated[
        float | None,
        Option(
            metavar="SECONDS",
            min=0.001,
            max=MAX_TIMEOUT,
            help="When a caller hangs up. By default, 2 or 10x unloaded.",
        ),
    ] = None,
    health: Annotated[
        str | None, Option(metavar="PATH", help="The health check, if not a usual one.")
    ] = None,
    insecure: Insecure = False,
    as_json: Json = False,
    report: Report = Path("spillgate-check.html"),
    memory_file: Annotated[
        Path | None,
        Option(metavar="FILE", help="Add what is measured to this file, for the setting of that name."),
    ] = None,
) -> None:
    """Find a service's capacity, offer it twice that, and pass or fail how it copes. Not for production."""
    check_writable(report)
    earlier = Learned() if memory_file is None else _record_in(memory_file)
    try:
        if mix is not None and (method or data):
            raise LoadError("with --mix, each request's method and body are in that file")
        headers, body = read_headers(header or []), read_body(data or [])
        one = Stream(
            steps=[Step(1, 1)], method=method or ("POST" if data else "GET"), headers=headers, body=body
        )
        streams = [one] if mix is None else read_mix(mix, headers)
        with live_progress(None) as update:
            trial = try_service(
                url,
                streams,
                max_rate=max_rate,
                timeout=timeout,
                health=health,
                verify=not insecure,
                on_progress=partial(update, "check"),
            )
    except (LoadError, InputError) as error:
        fail(error)
    except KeyboardInterrupt:
        raise typer.Exit(INTERRUPTED) from None

    outcome = CheckResult.of(trial, objective)
    steps, *checks = outcome.tables()
    show((steps, Table("The service", ("", ""), outcome.figures()), *checks), outcome.as_json(), as_json)
    if not as_json:
        out.print(": ".join(filter(None, (outcome.result, trial.survey.obstacle))), style="bold")

    if memory_file is not None:
        if record := record_of(trial, Target.parse(url).path, time.time()):
            save("Memory", memory_file, (earlier | record).since(-inf).encode().decode())
        else:
            warn([f"{memory_file} was not written, as the check could not overload the service"])

    save("Report", report, check_report(outcome, str(Target.parse(url))))
    raise typer.Exit(STATUSES[outcome.result])


def _record_in(path: Path) -> Learned:
    """The other routes that the file has. If it is no record, exit rather than write over it."""
    check_writable(path)
    try:
        return Learned.decode(read_bytes(path, MAX_BYTES), time.time(), inf) if path.exists() else Learned()
    except InputError as error:
        fail(error)
    except RecordError as error:
        fail(f"{path} {error}; delete it, or name another file")
