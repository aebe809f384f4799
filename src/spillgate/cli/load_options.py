"""The options of the commands that send load, and how their text is read."""

import os
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from spillgate.lab.plan import MAX_BODY, LoadError, Step
from spillgate.terms import Criticality

Url = Annotated[str, Argument(metavar="URL", help="Where to send. With no scheme, http.")]
Method = Annotated[str | None, Option("--request", "-X", metavar="METHOD", help="GET, or POST with a body.")]
Headers = Annotated[
    list[str] | None, Option("--header", "-H", metavar="LINE", help="`'Name: value'`. Repeat for more.")
]
Data = Annotated[
    list[str] | None, Option("--data", "-d", metavar="BODY", help="The body, or `@file` to read it.")
]
Insecure = Annotated[bool, Option("--insecure", "-k", help="Accept any TLS certificate.")]
Json = Annotated[bool, Option("--json", help="Print JSON in place of tables.")]

Report = Annotated[Path, Option(metavar="FILE", help="The HTML report.")]


def read_steps(rates: str, duration: float) -> list[Step]:
    """`100,200:5` is 100/s for `duration`, and then 200/s for 5 s."""
    steps = []
    for item in rates.split(","):
        rate, colon, seconds = item.partition(":")
        if re.fullmatch(r"0\d\d", rate):
            raise LoadError(f"in --rate a comma starts a new step, so write 1000, not 1,000; got {rates!r}")
        try:
            steps.append(Step(float(rate), float(seconds) if colon else duration))
        except ValueError:
            raise LoadError(f"--rate takes RATE or RATE:SECONDS, as in 100,400:5; got {item!r}") from None
    return steps


def read_tiers(tiers: str) -> dict[Criticality, float]:
    """Read a mix of tiers. `critical,sheddable=4` is one critical request for every four sheddable ones."""
    mix: dict[Criticality, float] = {}
    for item in tiers.split(","):
        name, equals, weight = item.partition("=")
        try:
            tier = Criticality.parse(name)
        except ValueError as error:
            raise LoadError(f"--tier: {error}") from None
        if tier in mix:
            raise LoadError(f"--tier names {tier.label} twice")
        try:
            mix[tier] = float(weight) if equals else 1.0
        except ValueError:
            raise LoadError(f"--tier takes NAME or NAME=WEIGHT, as in sheddable=4; got {item!r}") from None
    return mix


def read_headers(lines: Sequence[str]) -> list[tuple[str, str]]:
    headers = []
    for line in lines:
        name, colon, value = line.partition(":")
        if not colon:
            raise LoadError("-H takes 'Name: value', and one was given with no colon")
        headers.append((name, value.strip(" \t")))
    return headers


def read_body(parts: Sequence[str]) -> bytes:
    """Build the body from the `-d` options as curl does.

    Several are joined by `&`, `@name` reads a file, and `@-` reads stdin.
    """
    return b"&".join(_read_file(part[1:]) if part.startswith("@") else os.fsencode(part) for part in parts)


def _read_file(name: str) -> bytes:
    try:
        if name == "-":
            body = sys.stdin.buffer.read(MAX_BODY + 1)
        else:
            with Path(name).open("rb") as file:
                body = file.read(MAX_BODY + 1)
    except OSError as error:
        raise LoadError(f"-d cannot read {name!r}: {error.strerror}") from None
    if len(body) > MAX_BODY:
        raise LoadError(f"-d takes at most {MAX_BODY:,} bytes, and {name!r} has more")
    return body
