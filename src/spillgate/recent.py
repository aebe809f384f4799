"""The bounded table for state that is keyed by what callers send."""

from collections import OrderedDict
from collections.abc import Hashable, Iterator
from typing import Generic, TypeVar

V = TypeVar("V")
MOST_NAMES = 100_000


class Recent(Generic[V]):
    """It forgets the entry that was used longest ago, and never a pinned one.

    It keeps only the hashes of its keys, so that a long name takes no memory.
    """

    def __init__(self, most: int = MOST_NAMES) -> None:
        self._most = most
        self._loose: OrderedDict[int, V] = OrderedDict()
        self._pinned: dict[int, V] = {}

    def find(self, key: Hashable) -> V | None:
        if (value := self._loose.get(digest := hash(key))) is None:
            return self._pinned.get(digest)
        self._loose.move_to_end(digest)
        return value

    def note(self, key: Hashable, value: V) -> V:
        """Store an entry that may be forgotten, and return it. Nothing is stored under None."""
        if key is not None:
            self._pinned.pop(digest := hash(key), None)
            self._loose[digest] = value
            self._loose.move_to_end(digest)
            if len(self._loose) > self._most:
                self._loose.popitem(last=False)
        return value

    def pin(self, key: Hashable, value: V) -> None:
        """Store an entry that is kept until it is noted again."""
        self.forget(key)
        self._pinned[hash(key)] = value

    def forget(self, key: Hashable) -> None:
        self._loose.pop(hash(key), None)

    def __iter__(self) -> Iterator[V]:
        yield from self._pinned.values()
        yield from self._loose.values()
