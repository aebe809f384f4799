"""`spillgate forget`."""

from pathlib import Path
from typing import Annotated

from typer import Option, echo

from spillgate.cli.errors import fail
from spillgate.config.live import LiveConfig
from spillgate.system.shelf import clear
from spillgate.system.workers import remove_leftovers, scratch


def forget(
    settings: Annotated[
        Path | None, Option(metavar="FILE", help="Settings that name the memory's folder or the fleet.")
    ] = None,
    memory: Annotated[Path | None, Option(metavar="FOLDER", help="As the setting `memory`.")] = None,
    fleet: Annotated[str | None, Option(metavar="URL", help="As the setting `fleet`.")] = None,
) -> None:
    """Clear what this user's services have learned: on this host, and in the fleet if one is named.

    It reads the SPILLGATE_* variables as a service does. Quotas stay as they are.
    """
    given = {name: value for name, value in (("memory", memory), ("fleet", fleet)) if value is not None}
    try:
        options = LiveConfig(given, settings).options
        echo(f"Records cleared on this host: {clear(options.memory_folder)}")
        remove_leftovers(scratch())
        if options.fleet is not None:
            from spillgate.fleet.redis import RedisStore  # an extra

            echo(f"Records cleared in the fleet: {RedisStore(options.fleet).forget()}")
    except (ValueError, OSError, ModuleNotFoundError) as error:
        fail(error)
