"""`spillgate run`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option
from uvicorn.importer import import_from_string

from spillgate.cli import serving
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.middleware import ShedMiddleware
from spillgate.server.asgi.types import App
from spillgate.server.http.wrapping import shed_middleware_of


def run(
    arguments: Annotated[
        list[str], Argument(metavar="MODULE:APP", help="The ASGI app, and any of uvicorn's own options.")
    ],
    host: serving.Host = "127.0.0.1",
    port: serving.Port = 8000,
    workers: serving.Workers = 1,
    factory: Annotated[bool, Option("--factory", help="APP is a function that returns the app.")] = False,
    settings: serving.SettingsFile = None,
    metrics: serving.MetricsPath = None,
    status: serving.StatusPath = None,
    drain_delay: serving.DrainDelay = 5,
) -> None:
    """Serve an ASGI app behind the shedder on uvicorn, with no change to its code.

    uvicorn's own options are passed on, such as --uds, --root-path, --ssl-certfile and --log-level.
    With --access-log, served requests are logged.
    """
    options = serving.uvicorn_options(arguments)
    options |= {"host": host, "port": port, "workers": workers}
    sys.path.insert(0, str(Path(options["app_dir"] or "").resolve()))
    if options["http"] == "auto":
        # Imported only here, because the import warns if the door cannot work with this uvicorn.
        from spillgate.server.uvicorn import Door

        options["http"] = Door
    plan = {"settings": settings, "metrics": metrics, "status": status, "drain_delay": drain_delay}
    serving.serve(guard, _try_out, plan | {"app": options["app"], "factory": factory}, options)


def _try_out(plan: serving.Plan, shedder: Shedder) -> None:
    if ShedMiddleware(import_from_string(plan["app"]), shedder=shedder).options.tenant == "user":
        raise ValueError(
            'tenant = "user" needs the middleware inside the app\'s authentication; use a header here'
        )


def guard(plan: serving.Plan, shedder: Shedder) -> tuple[App, Shedder]:
    """Import the app, and return it guarded, together with the shedder that guards it.

    If the app already has the middleware, that one is used, since two would each react to the other's queue.
    The exception is an app with a shedder of its own when --settings is given: the settings belong to our
    shedder, so the app is wrapped all the same.
    """
    app = import_from_string(plan["app"])
    app = app() if plan["factory"] else app
    if (own := shed_middleware_of(app)) is not None:
        if isinstance(own, ShedMiddleware):
            in_use = own.shedder
        else:  # `add_middleware` has only noted the arguments, so we can still add our shedder to them
            in_use = own.kwargs["shedder"] = own.kwargs.get("shedder") or shedder
        if in_use is shedder or plan["settings"] is None:
            return app, in_use
    return ShedMiddleware(app, shedder=shedder), shedder
