"""What `spillgate run` and `spillgate proxy` share: their options, and serving on uvicorn.

Each worker process builds its own app. So a command puts what that takes in a dict, its plan, which reaches
the workers as JSON in an environment variable.
"""

import gc
import json
import logging
import os
import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import click
from typer import Option
from uvicorn.importer import ImportFromStringError, import_from_string
from uvicorn.main import main as uvicorn_command

from spillgate.cli.errors import fail
from spillgate.observe.status import StatusPage
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.pages import Pages
from spillgate.server.asgi.types import App
from spillgate.system.descriptors import raise_file_limit
from spillgate.system.uvicorn_server import close_port_on_shutdown
from spillgate.system.workers import WORKERS, scratch

PLAN, SETTINGS = "_SPILLGATE_RUN", "SPILLGATE_SETTINGS"
LOG_FORMAT = "%(asctime)s [%(process)d] %(levelname)s %(name)s: %(message)s"

HOST = Option(help="The address to listen on.", show_default="127.0.0.1")
PORT = Option(min=0, max=65535, show_default="8000")
WORKERS_OPTION = Option(min=1, help="Processes, each with its own limit.", show_default="1")
SettingsFile = Annotated[
    Path | None, Option(metavar="FILE", help="Settings in TOML, which may change while it runs.")
]
MetricsPath = Annotated[str | None, Option(metavar="PATH", help="Serve Prometheus metrics here.")]
StatusPath = Annotated[str | None, Option(metavar="PATH", help="Serve the status page here.")]
DrainDelay = Annotated[
    float,
    Option(metavar="SECONDS", min=0, help="After SIGTERM, fail readiness but go on serving for this long."),
]

Plan = dict[str, Any]
# Returns a command's guarded app, and the shedder that guards it. Workers import it by name, so it must be a
# function at the top level of a module.
Guard = Callable[[Plan, Shedder], tuple[App, Shedder]]


def uvicorn_options(arguments: list[str], **defaults: object) -> dict[str, Any]:
    # The access log is off by default, since logging a refusal would cost more than making it.
    defaults |= {"access_log": False}
    try:
        options = uvicorn_command.make_context("uvicorn", arguments, default_map=defaults).params
    except click.ClickException as error:
        fail(error.format_message())
    except click.exceptions.Exit:  # as after --version
        sys.exit()
    if options["interface"] not in ("auto", "asgi3"):
        fail(f"it serves ASGI 3 apps only, got --interface {options['interface']}")
    # Load the file now. uvicorn would load it only after `serve` has tried out the app, which may need it.
    if options["env_file"] is not None:
        if find_spec("dotenv") is None:
            fail("--env-file needs python-dotenv, as it does for uvicorn; pip install python-dotenv")
        import_from_string("dotenv:load_dotenv")(options["env_file"])
    return options


def serve(
    guard: Guard, try_out: Callable[[Plan, Shedder], object], plan: Plan, options: dict[str, Any]
) -> None:
    """Check the plan with `try_out`, and then run uvicorn until it stops.

    `plan` has the command's own keys, and "settings", "metrics", "status" and "drain_delay".
    """
    for path in (plan["metrics"], plan["status"]):
        if path is not None and not path.startswith("/"):
            fail(f"a path must start with '/', got {path!r}")
    plan["guard"], workers = f"{guard.__module__}:{guard.__name__}", options["workers"]
    if options["reload"]:
        plan["drain_delay"] = 0
    # The user's time for a shutdown is for the work, which is waited for before uvicorn hears the signal.
    if (seconds := options["timeout_graceful_shutdown"]) is not None:
        options["timeout_graceful_shutdown"] = 0
    plan["drain_timeout"] = seconds
    plan["settings"] = plan["settings"] and str(plan["settings"].absolute())
    raise_file_limit()
    _set_up_the_log()
    os.environ[PLAN] = json.dumps(plan, default=str)
    with ExitStack() as stack:
        if plan["settings"] is not None:  # this way it also reaches a shedder that the app makes
            os.environ[SETTINGS] = plan["settings"]
            stack.callback(os.environ.pop, SETTINGS)
        if (
            (plan["metrics"] or plan.get("admin_port"))
            and workers > 1
            and not os.environ.get("PROMETHEUS_MULTIPROC_DIR")
        ):
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(
                TemporaryDirectory(prefix="spillgate-", dir=scratch())
            )
        if workers > 1:
            os.environ[WORKERS] = (
                f"{workers}:{stack.enter_context(TemporaryDirectory(prefix='spillgate-', dir=scratch()))}"
            )
            close_port_on_shutdown()
        # Find mistakes before any worker starts, since uvicorn would keep restarting one that fails.
        try:
            try_out(plan, Shedder(memory=False))
        except (ValueError, ImportFromStringError) as error:
            fail(error)
        gc.collect()  # free the shedder made for `try_out`, or it would keep watching the settings file
        ours = {"app": f"{__name__}:build", "factory": True}
        click.Context(uvicorn_command).invoke(uvicorn_command, **options | ours)


def _set_up_the_log() -> None:
    """Python uses this handler only if the app has set up none."""
    if logging.lastResort is not None:
        logging.lastResort.setFormatter(logging.Formatter(LOG_FORMAT, "%Y-%m-%dT%H:%M:%S%z"))


@cache
def metrics_of(shedder: Shedder) -> App:
    # Imported late, because prometheus_client reads PROMETHEUS_MULTIPROC_DIR when it is imported.
    from spillgate.observe import prometheus

    prometheus.export(shedder)
    app: App = prometheus.metrics_app()
    return app


def build() -> App:
    """Build one worker's app from the plan.

    uvicorn calls this on its event loop, after it has installed its signal handlers. `drain_on_sigterm` needs
    both, since it passes the signal on to uvicorn's handler once the work has drained.
    """
    plan = json.loads(os.environ[PLAN])
    _set_up_the_log()
    guard: Guard = import_from_string(plan["guard"])
    guarded, shedder = guard(plan, Shedder())
    pages: dict[str, App] = {}
    if plan["metrics"]:
        pages[plan["metrics"]] = metrics_of(shedder)
    if plan["status"]:
        pages[plan["status"]] = StatusPage(shedder)
    shedder.drain_on_sigterm(delay=plan["drain_delay"], timeout=plan["drain_timeout"])
    return Pages(guarded, pages) if pages else guarded
