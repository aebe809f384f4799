"""A table that forgets its longest idle entries, and never a busy one."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

K = TypeVar("K", bound=Hashable)
V = TypeVar("V")

MOST_IDLE = 20_000


class LruTable(Generic[K, V]):
    def __init__(self, most_idle: int = MOST_IDLE) -> None:
        self._most_idle = most_idle
        self._idle: OrderedDict[K, V] = OrderedDict()
        self._busy: dict[K, V] = {}

    def get(self, key: K) -> V | None:
        if (value := self._idle.get(key)) is None:
            return self._busy.get(key)
        self._idle.move_to_end(key)
        return value

    def rest(self, key: K, value: V) -> None:
        """Store an entry as idle, so that it may be forgotten."""
        self._busy.pop(key, None)
        self._idle[key] = value
        if len(self._idle) > self._most_idle:
            self._idle.popitem(last=False)

    def pin(self, key: K, value: V) -> None:
        """Store an entry as busy, so that it is kept."""
        self._idle.pop(key, None)
        self._busy[key] = value

    def __iter__(self) -> Iterator[V]:
        yield from self._busy.values()
        yield from self._idle.values()
