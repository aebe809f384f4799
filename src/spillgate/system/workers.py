"""Finds this process's fellow workers, under `spillgate run`, gunicorn, uvicorn or granian."""

import argparse
import os
import shutil
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from tempfile import gettempdir
from traceback import walk_stack
from types import FrameType
from typing import Any, NamedTuple

WORKERS = "_SPILLGATE_WORKERS"  # `spillgate run` sets it to "<how many>:<a private folder>"
SHARED_MEMORY, _PIDS = Path("/dev/shm"), Path("/proc/self/ns/pid")
# Of the workers' folder, whose name ends in their master's pid. The containers of a pod share /dev/shm, and
# each has pids of its own.
PREFIX = f"spillgate-workers-{_PIDS.stat().st_ino if os.access(_PIDS, os.F_OK) else 0}-"


class Siblings(NamedTuple):
    folder: Path  # shared by the workers; see `make_private`
    workers: int | None  # how many, where the server tells
    master: int | None  # the master's pid, if the master may have loaded the app itself


def gunicorn_master() -> Any:
    """gunicorn's `Arbiter`, or None. It is on the main thread's stack in the master and in its workers."""
    return _local_of("gunicorn.arbiter", "self")


def _local_of(module: str, name: str) -> Any:
    return next((each.f_locals[name] for each in main_frames(module) if name in each.f_locals), None)


def main_frames(module: str) -> Iterator[FrameType]:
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
        found = Siblings(_folder_of(pid), master.cfg.workers, pid)
    elif WORKERS in os.environ:
        workers, _, folder = os.environ[WORKERS].partition(":")
        found = Siblings(Path(folder), int(workers), None)
    elif (config := _local_of("uvicorn._subprocess", "config")) is not None:
        found = Siblings(_folder_of(os.getppid()), config.workers, None)
    elif any(main_frames("granian.server.mp")):  # its workers are not told their number
        parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
        parser.add_argument("--workers", nargs="?", default=os.environ.get("GRANIAN_WORKERS"))
        told = parser.parse_known_args()[0].workers or ""
        found = Siblings(_folder_of(os.getppid()), int(told) if told.isdecimal() else None, None)
    else:
        return None
    return None if found.workers == 1 else found


def _folder_of(master: int) -> Path:
    return scratch() / f"{PREFIX}{master}"


def scratch() -> Path:
    """Where processes leave files for each other: in shared memory, which needs no disk, if there is any.

    If no folder can be written, using this one raises, and its user says so.
    """
    with suppress(FileNotFoundError):
        return SHARED_MEMORY if os.access(SHARED_MEMORY, os.W_OK) else Path(gettempdir())
    return SHARED_MEMORY


def make_private(folder: Path) -> Path:
    """Create the folder if need be. Its name can be guessed, so raise unless it is private to this user."""
    with suppress(FileExistsError):
        folder.mkdir(0o700)
        remove_leftovers(folder.parent)
    status = folder.lstat()
    if os.name == "posix" and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise PermissionError(f"{folder} is not private to this user")
    return folder


@contextmanager
def database_in(folder: Path, name: str, *schema: str) -> Iterator[Any]:
    """One transaction on a file that workers share. It is opened anew each time, so a process may fork."""
    import sqlite3  # a lone process needs none, and some builds of Python lack it

    with closing(sqlite3.connect(make_private(folder) / name, timeout=1.0)) as database, database:
        for statement in ("PRAGMA synchronous = OFF", "BEGIN IMMEDIATE", *schema):
            database.execute(statement)
        yield database


def remove_leftovers(parent: Path) -> None:
    """Delete the folders of masters that have exited. A master runs none of our code, so it cannot."""
    for folder in parent.glob(f"{PREFIX}*"):
        if has_exited(folder.name.removeprefix(PREFIX)):
            shutil.rmtree(folder, ignore_errors=True)


def has_exited(pid: str) -> bool:
    try:
        if os.name == "posix":  # elsewhere, this would end the process
            os.kill(int(pid), 0)
    except (OSError, ValueError) as error:
        return isinstance(error, ProcessLookupError)
    return False
