"""The `spillgate` command.

This module needs none of the `cli` extra's packages, so it can tell a user who lacks them what to install.
"""

import sys
from importlib.util import find_spec

from spillgate.extras import how_to_install

_NEEDED = (
    "charset_normalizer",
    "clevercsv",
    "dateutil",
    "fastapi",
    "httptools",
    "jinja2",
    "matplotlib",
    "numpy",
    "prometheus_client",
    "pydantic",
    "rich",
    "typer",
    "uvicorn",
)
_NEEDED_ON_UNIX = () if sys.platform == "win32" else ("uvloop",)


def main() -> None:
    if not all(map(find_spec, _NEEDED + _NEEDED_ON_UNIX)):
        sys.exit(f"The spillgate command needs its extra; {how_to_install('cli')}")
    from spillgate.cli.app import app

    app(prog_name="spillgate")
