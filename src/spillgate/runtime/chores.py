"""Work that is done now and then on a thread of its own, and goes on in a forked child."""

import threading
import time
import weakref
from collections.abc import Callable

from spillgate.runtime.chance import chance
from spillgate.runtime.forks import after_fork
from spillgate.runtime.log import Hook


class Chore:
    """It ends when nothing refers to it any more."""

    def __init__(self, name: str, interval: float, work: Callable[[], object]) -> None:
        self.running = False
        self.in_child: Callable[[], object] = self.start  # what a forked child does first
        self._name = name
        self._interval = interval
        self._work = Hook(name, work, None)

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


def _in_child() -> None:
    for chore in list(_chores):
        chore.running = False
        chore.in_child()


after_fork(_in_child)
