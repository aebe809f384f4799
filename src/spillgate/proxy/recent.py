"""What the proxy remembers of tasks, contexts and sessions, such as which upstream holds each."""

from collections import OrderedDict
from typing import Generic, TypeVar

MOST_NAMES = 100_000  # past which the one used longest ago is forgotten

V = TypeVar("V")


class Recent(Generic[V]):
    """A bounded map of recently used names. It keeps only their hashes, as callers choose some names."""

    def __init__(self) -> None:
        self._table: OrderedDict[int, V] = OrderedDict()

    def find(self, name: str | None) -> V | None:
        if (value := self._table.get(key := hash(name))) is not None:
            self._table.move_to_end(key)
        return value

    def note(self, name: str | None, value: V) -> None:
        if name is not None:
            self._table[key := hash(name)] = value
            self._table.move_to_end(key)
            if len(self._table) > MOST_NAMES:
                self._table.popitem(last=False)

    def forget(self, name: str | None) -> None:
        self._table.pop(hash(name), None)
