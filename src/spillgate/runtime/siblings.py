"""Finds the other workers of the server that runs this process: `spillgate run`, or gunicorn."""

import os
import sys
import threading
from collections.abc import Iterator
from itertools import count
from pathlib import Path
from tempfile import gettempdir
from traceback import walk_stack
from typing import Any

from spillgate.runtime.link import Store

WORKERS = "_SPILLGATE_WORKERS"  # `spillgate run` sets it to "<how many>:<a private folder>"

_numbers = count()  # workers make their shedders in the same order


def gunicorn_master() -> Any:
    """Its arbiter. A worker is forked from inside it, so it is on the main thread's stack in both."""
    return next(_arbiters(), None) if "gunicorn.arbiter" in sys.modules else None


def _arbiters() -> Iterator[Any]:
    for frame, _ in walk_stack(sys._current_frames().get(threading.main_thread().ident or 0)):
        if frame.f_globals.get("__name__") == "gunicorn.arbiter" and "self" in frame.f_locals:
            yield frame.f_locals["self"]


def port_stays_open() -> bool:
    """Whether a supervisor holds this worker's port until it has exited. That of `spillgate run` lets go."""
    is_spawned = "multiprocessing" in sys.modules and sys.modules["multiprocessing"].parent_process()
    return WORKERS not in os.environ and bool(is_spawned or gunicorn_master())


def sibling_store() -> tuple[Store, int] | None:
    """A store that only this server's workers share, and their number. None where there is only one."""
    workers, _, folder = os.environ.get(WORKERS, "1:").partition(":")
    if (master := gunicorn_master()) is not None:
        workers = master.cfg.workers
    if int(workers) < 2:
        return None
    from spillgate.fleet.local import PREFIX, LocalStore

    if master is not None:  # it learns its own id only after it has preloaded the app
        folder = f"{gettempdir()}/{PREFIX}{getattr(master, 'pid', None) or os.getpid()}"
    return LocalStore(Path(folder), str(next(_numbers)), int(workers)), int(workers)
