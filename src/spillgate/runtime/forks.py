"""Locks that a forked child never inherits held. A fork waits until other threads have let go of them."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_registry = threading.RLock()
_held = ExitStack()


def fork_safe_lock() -> threading.RLock:
    """It is re-entrant, because the garbage collector may close a generator that needs it at any moment."""
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def after_fork(in_child: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=in_child)


def _take_all() -> None:
    """A lock's holder may be waiting for one that is taken already, so on a long wait it starts over."""
    while True:
        with ExitStack() as taken:
            taken.enter_context(_registry)
            for lock in list(_locks):
                if not lock.acquire(timeout=0.05):
                    break
                taken.callback(lock.release)
            else:
                _held.enter_context(taken.pop_all())
                return
        time.sleep(0.01)


def _let_go() -> None:
    _held.pop_all().close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_let_go, after_in_child=_let_go)
