"""`spillgate load`."""

from functools import partial
from pathlib import Path
from typing import Annotated, Any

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
    read_steps,
    read_tiers,
)
from spillgate.cli.output import INTERRUPTED, check_writable, live_progress, save, show, warn
from spillgate.lab.agents import agent_stream
from spillgate.lab.behaviour import Behaviour
from spillgate.lab.load import run_load
from spillgate.lab.load.findings import Findings
from spillgate.lab.load.report import load_report
from spillgate.lab.plan import LoadError, Stream


def load(
    url: Url,
    rate: Annotated[
        str,
        Option(
            "--rate",
            "-r",
            metavar="STEPS",
            help="Requests per second, in steps: `100,200,400`. `400:30` lasts 30 s.",
        ),
    ] = "10",
    duration: Annotated[float, Option(metavar="SECONDS", help="The length of each step.")] = 10,
    method: Method = None,
    header: Headers = None,
    data: Data = None,
    a2a: Annotated[
        bool,
        Option("--a2a", help="URL is an A2A agent: send it `-d` as a message, and count completed tasks."),
    ] = False,
    tier: Annotated[
        list[str] | None, Option(metavar="MIX", help="A criticality, or a mix: `critical=1,sheddable=4`.")
    ] = None,
    timeout: Annotated[float, Option(metavar="SECONDS", help="When a caller hangs up.")] = 2,
    behaviour: Annotated[
        Behaviour, Option(case_sensitive=False, help="What a caller does when it is refused.")
    ] = Behaviour.ONCE,
    connections: Annotated[
        int, Option("--connections", "-c", metavar="N", help="Connections to open first and use in turn.")
    ] = 0,
    no_keepalive: Annotated[bool, Option("--no-keepalive", help="Connect anew for every request.")] = False,
    insecure: Insecure = False,
    seed: Annotated[int, Option(metavar="N", help="Fixes the arrival times and tiers.")] = 0,
    as_json: Json = False,
    report: Report = Path("spillgate-load.html"),
) -> None:
    """Offer a URL load at set rates, however slowly it answers, and report its goodput."""
    check_writable(report)
    try:
        headers, body = read_headers(header or []), read_body(data or [])
        options: dict[str, Any] = {
            "steps": read_steps(rate, duration),
            "headers": headers,
            "tier": read_tiers(",".join(tier)) if tier else None,
            "behaviour": behaviour,
            "keep_alive": not no_keepalive,
            "connections": connections,
        }
        if not a2a:
            stream = Stream(method=method or ("POST" if data else "GET"), body=body, **options)
        elif method is not None or not body:
            raise LoadError("with --a2a, give the message's text with -d, and no -X")
        else:
            stream = agent_stream(url, body.decode(errors="replace"), verify=not insecure, **options)
        with live_progress(stream.seconds) as update:
            progress = partial(update, "load")
            run = run_load(
                url, [stream], timeout=timeout, seed=seed, verify=not insecure, on_progress=progress
            )
    except LoadError as error:
        fail(error)

    findings = Findings.of(run, url, stream, timeout=timeout, seed=seed)
    show(findings.tables(), findings.as_json(), as_json)
    warn(run.warnings)

    save("Report", report, load_report(findings))
    if run.interrupted:
        raise typer.Exit(INTERRUPTED)
