"""Counts of all the calls in this process, which outlive the clients that made them."""

from collections import defaultdict
from typing import TYPE_CHECKING
from weakref import WeakSet

from spillgate.runtime.forks import fork_safe_lock

if TYPE_CHECKING:
    from spillgate.runtime.caller import Caller

MOST_DESTINATIONS = 50
OTHERS = "(other)"


class Calls:
    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self.callers: WeakSet[Caller] = WeakSet()
        self._counts: defaultdict[tuple[str, str], int] = defaultdict(int)
        self._named: set[str] = set()

    def label(self, destination: str) -> str:
        return destination if destination in self._named else OTHERS

    def count(self, destination: str, what: str) -> None:
        with self.lock:
            if destination not in self._named:
                if len(self._named) < MOST_DESTINATIONS:
                    self._named.add(destination)
                destination = self.label(destination)
            self._counts[destination, what] += 1

    def copy(self) -> dict[tuple[str, str], int]:
        with self.lock:
            return self._counts.copy()


CALLS = Calls()


def live_callers() -> "list[Caller]":
    with CALLS.lock:
        return list(CALLS.callers)
