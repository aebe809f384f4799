"""`spillgate run`. Each worker builds its own app, so the options reach it through the environment."""

import gc
import json
import os
import sys
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated, Any

import click
from typer import Argument, Option
from uvicorn.importer import ImportFromStringError, import_from_string
from uvicorn.main import main as uvicorn_command
from uvicorn.supervisors import Multiprocess

from spillgate.cli.output import fail
from spillgate.observe.status import StatusPage
from spillgate.runtime.shedder import Shedder
from spillgate.runtime.siblings import WORKERS
from spillgate.server.asgi.middleware import ShedMiddleware
from spillgate.server.asgi.pages import Pages
from spillgate.server.asgi.types import App

PLAN = "_SPILLGATE_RUN"
LAST_WAIT = 3  # seconds for open connections, such as event streams, once the work has drained


def run(
    arguments: Annotated[
        list[str], Argument(metavar="MODULE:APP", help="The ASGI app, and any of uvicorn's own options.")
    ],
    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, Option(min=0, max=65535)] = 8000,
    workers: Annotated[int, Option(min=1, help="Processes, each with its own limit.")] = 1,
    factory: Annotated[bool, Option("--factory", help="APP is a function that returns the app.")] = False,
    settings: Annotated[
        Path | None, Option(metavar="FILE", help="Settings in TOML, which may change while it runs.")
    ] = None,
    metrics: Annotated[str | None, Option(metavar="PATH", help="Serve Prometheus metrics here.")] = None,
    status: Annotated[
        str | None, Option(metavar="PATH", help="Serve the status page here, to anyone.")
    ] = None,
    drain_delay: Annotated[
        float,
        Option(
            metavar="SECONDS", min=0, help="After SIGTERM, fail readiness but go on serving for this long."
        ),
    ] = 5,
) -> None:
    """Serve an ASGI app behind the shedder on uvicorn, with no change to its code.

    uvicorn's own options are passed on, such as --uds, --root-path, --ssl-certfile and --log-level.
    With --access-log, served requests are logged.
    """
    for path in (metrics, status):
        if path is not None and not path.startswith("/"):
            fail(f"a path must start with '/', got {path!r}")
    options = _uvicorn_options(arguments)
    app = options["app"]
    sys.path.insert(0, str(Path(options["app_dir"] or "").resolve()))
    if options["env_file"] is not None:  # uvicorn would read it only after the app has been tried out
        if find_spec("dotenv") is None:
            fail("--env-file needs python-dotenv, as it does for uvicorn; pip install python-dotenv")
        import_from_string("dotenv:load_dotenv")(options["env_file"])
    plan = {
        "app": app,
        "factory": factory,
        "settings": settings and str(settings),
        "metrics": metrics,
        "status": status,
        "drain_delay": 0 if options["reload"] else drain_delay,
    }
    os.environ[PLAN] = json.dumps(plan)
    with ExitStack() as stack:
        if metrics and workers > 1 and not os.environ.get("PROMETHEUS_MULTIPROC_DIR"):
            os.environ["PROMETHEUS_MULTIPROC_DIR"] = stack.enter_context(
                TemporaryDirectory(prefix="spillgate-")
            )
        if workers > 1:
            os.environ[WORKERS] = f"{workers}:{stack.enter_context(TemporaryDirectory(prefix='spillgate-'))}"
            _let_go_of_the_port_on_stopping()
        try:  # now, since a worker that fails to start is started again
            _try_out(import_from_string(app), settings)
        except (ValueError, ImportFromStringError) as error:
            fail(error)
        gc.collect()  # or the trial's shedder would go on watching the file
        if options["http"] == "auto":
            from spillgate.server.uvicorn import Door  # which warns, if it must step aside

            options["http"] = Door
        ours = {"app": f"{__name__}:build", "factory": True, "host": host, "port": port, "workers": workers}
        click.Context(uvicorn_command).invoke(uvicorn_command, **options | ours)


def _uvicorn_options(arguments: list[str]) -> dict[str, Any]:
    # A line for each refusal would cost more than the refusal.
    defaults = {"access_log": False, "timeout_graceful_shutdown": LAST_WAIT}
    try:
        options = uvicorn_command.make_context("uvicorn", arguments, default_map=defaults).params
    except click.ClickException as error:
        fail(error.format_message())
    except click.exceptions.Exit:  # as after --version
        sys.exit()
    if options["interface"] not in ("auto", "asgi3"):
        fail(f"it serves ASGI 3 apps only, got --interface {options['interface']}")
    return options


def _let_go_of_the_port_on_stopping() -> None:
    """Or it stays open once the workers have stopped listening, and callers hang where none will accept."""
    terminate_all = Multiprocess.terminate_all

    def and_close(supervisor: Multiprocess) -> None:
        terminate_all(supervisor)
        for listener in supervisor.sockets:
            listener.close()

    setattr(Multiprocess, "terminate_all", and_close)  # noqa: B010 (type checkers forbid the assignment)


def _try_out(app: App, settings: Path | None) -> None:
    shedder = ShedMiddleware(app, shedder=Shedder(settings=settings)).shedder
    if shedder.tuning.options.http.get("tenant") == "user":
        raise ValueError(
            'tenant = "user" needs the middleware inside the app\'s authentication; use a header here'
        )


def build() -> App:
    """uvicorn calls this on its loop, with its own signal handlers in place."""
    plan = json.loads(os.environ[PLAN])
    app, shedder = import_from_string(plan["app"]), Shedder(settings=plan["settings"])
    guarded = ShedMiddleware(app() if plan["factory"] else app, shedder=shedder)
    pages: dict[str, App] = {}
    if plan["metrics"]:
        from spillgate.observe import prometheus  # the library reads the environment when it is imported

        prometheus.export(shedder)
        pages[plan["metrics"]] = prometheus.metrics_app()
    if plan["status"]:
        pages[plan["status"]] = StatusPage(shedder)
    shedder.drain_on_sigterm(delay=plan["drain_delay"])
    return Pages(guarded, pages) if pages else guarded
