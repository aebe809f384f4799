"""Finds the other workers of the server that runs this process: `spillgate run`, gunicorn or uvicorn."""

import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import gettempdir
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

WORKERS = "_SPILLGATE_WORKERS"  # `spillgate run` sets it to "<how many>:<a private folder>"
PREFIX = "spillgate-workers-"  # of the workers' shared folder, whose name ends in their master's pid


class Siblings(NamedTuple):
    folder: Path  # shared by the workers; see `make_private`
    workers: int | None  # how many, where the server tells
    master: int | None  # the master's pid, if the master may have loaded the app itself


def gunicorn_master() -> Any:
    """gunicorn's `Arbiter`, or None. It is on the main thread's stack in the master and in its workers."""
    return next(
        (each.f_locals["self"] for each in _main_frames("gunicorn.arbiter") if "self" in each.f_locals), None
    )


def _main_frames(module: str) -> Iterator[FrameType]:
    innermost = sys._current_frames().get(threading.main_thread().ident or 0)
    for frame, _ in walk_stack(innermost) if module in sys.modules else ():
        if frame.f_globals.get("__name__") == module:
            yield frame


def port_stays_open() -> bool:
    """Whether a supervisor keeps the port open until this worker exits. `spillgate run` does not."""
    is_spawned = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process()
    return WORKERS not in os.environ and bool(is_spawned or gunicorn_master())


def find_siblings() -> Siblings | None:
    """None where this process is its server's only worker."""
    if (master := gunicorn_master()) is not None:  # it learns its own id only after it has preloaded the app
        pid = getattr(master, "pid", None) or os.getpid()
        found = Siblings(Path(gettempdir(), f"{PREFIX}{pid}"), master.cfg.workers, pid)
    elif WORKERS in os.environ:
        workers, _, folder = os.environ[WORKERS].partition(":")
        found = Siblings(Path(folder), int(workers), None)
    elif any(_main_frames("uvicorn._subprocess")):
        found = Siblings(Path(gettempdir(), f"{PREFIX}{os.getppid()}"), None, None)
    else:
        return None
    return None if found.workers == 1 else found


def make_private(folder: Path) -> Path:
    """Create the folder if need be. Its name can be guessed, so raise unless it is private to this user."""
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        _remove_leftovers(folder.parent)
    status = folder.lstat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise PermissionError(f"{folder} is not private to this user")
    return folder


def _remove_leftovers(parent: Path) -> None:
    """Delete the folders of masters that have exited. A master runs none of our code, so it cannot."""
    for folder in parent.glob(f"{PREFIX}*") if os.name == "posix" else ():
        try:
            os.kill(int(folder.name.removeprefix(PREFIX)), 0)
        except ProcessLookupError:
            shutil.rmtree(folder, ignore_errors=True)
        except (PermissionError, ValueError):
            continue
