"""Work that is done now and then on a thread of its own, and goes on in a forked child."""

import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack, nullcontext

from spillgate.runtime.chance import chance
from spillgate.runtime.log import Hook


class Chore:
    """It ends when nothing refers to it any more. It takes `own_lock` before any of the shedders' `locks`."""

    def __init__(
        self,
        name: str,
        interval: float,
        work: Callable[[], object],
        *locks: AbstractContextManager[object],
        own_lock: AbstractContextManager[object] | None = None,
    ) -> None:
        self.running = False
        self.in_child: Callable[[], object] = self.start  # what a forked child does first
        self._name = name
        self._interval = interval
        self._work = Hook(name, work, None)
        self._locks = locks
        self._own_lock = own_lock or nullcontext()

    def start(self) -> None:
        self.running = True
        _chores.add(self)
        arguments = weakref.ref(self), self._interval
        threading.Thread(target=_run, args=arguments, name=f"spillgate-{self._name}", daemon=True).start()


def _run(reference: "weakref.ref[Chore]", interval: float) -> None:
    while True:
        time.sleep(interval * (0.8 + 0.4 * chance()))  # so that a fleet does not act in step
        if (chore := reference()) is None:
            return
        chore._work()
        del chore


_chores: "weakref.WeakSet[Chore]" = weakref.WeakSet()
_held = ExitStack()


def _before_fork() -> None:
    """A child must not inherit a lock that one of these threads holds."""
    chores = list(_chores)
    for chore in chores:
        _held.enter_context(chore._own_lock)
    for chore in chores:
        for lock in chore._locks:
            _held.enter_context(lock)


def _in_child() -> None:
    _held.close()
    for chore in list(_chores):
        chore.running = False
        chore.in_child()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_held.close, after_in_child=_in_child)
