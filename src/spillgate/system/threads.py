"""Locks and background threads that survive a fork.

A fork waits until other threads have let go of the locks, so a child never inherits one held.
"""

import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ExitStack

from spillgate.system.chance import at_fork, chance
from spillgate.system.log import Hook

_locks: "weakref.WeakSet[threading.RLock]" = weakref.WeakSet()
_registry = threading.RLock()
_held = ExitStack()


def fork_safe_lock() -> threading.RLock:
    """A lock that a forked child never inherits held.

    It is re-entrant, because the garbage collector may at any moment close a generator that needs the lock.
    """
    lock = threading.RLock()
    with _registry:
        _locks.add(lock)
    return lock


def held_here(lock: threading.RLock) -> Callable[[], bool]:
    """A function that tells whether its thread holds the lock. `threading.Condition` relies on the same."""
    return lock._is_owned  # type: ignore[attr-defined, no-any-return]


def _take_all() -> None:
    """Take every lock before a fork.

    A lock's holder may be waiting for one that this has taken. So after a timeout, release all and try again.
    """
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


at_fork(before=_take_all, after_in_parent=_let_go, after_in_child=_let_go)


class PeriodicTask:
    """Runs a function now and then on a thread of its own, also in a forked child.

    It ends when nothing refers to it any more.
    """

    def __init__(self, name: str, interval: float, work: Callable[[], object]) -> None:
        self.running = False
        self.in_child: Callable[[], object] = self.start  # what a forked child does first
        self._name = name
        self._interval = interval
        self._work = Hook(name, work, None)

    def start(self) -> None:
        self.running = True
        _periodics.add(self)
        arguments = weakref.ref(self), self._interval
        threading.Thread(target=_run, args=arguments, name=f"spillgate-{self._name}", daemon=True).start()


def _run(reference: "weakref.ref[PeriodicTask]", interval: float) -> None:
    while True:
        time.sleep(interval * (0.8 + 0.4 * chance()))  # so that a fleet does not act in step
        if (periodic := reference()) is None:
            return
        periodic._work()
        del periodic


_periodics: "weakref.WeakSet[PeriodicTask]" = weakref.WeakSet()


def _in_child() -> None:
    for periodic in list(_periodics):
        periodic.running = False
        periodic.in_child()


at_fork(after_in_child=_in_child)
