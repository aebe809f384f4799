"""What a proxy remembers of the names that pass through it, such as which server holds each."""

from collections import OrderedDict
from collections.abc import Hashable, Sequence
from typing import Generic, TypeVar

MOST_NAMES = 100_000  # past which the one used longest ago is forgotten

V = TypeVar("V")


class Recent(Generic[V]):
    """A bounded map of recently used names. It keeps only their hashes, as callers choose some names."""

    def __init__(self) -> None:
        self._table: OrderedDict[int, V] = OrderedDict()

    def find(self, name: Hashable) -> V | None:
        if (value := self._table.get(key := hash(name))) is not None:
            self._table.move_to_end(key)
        return value

    def note(self, name: Hashable, value: V) -> None:
        if name is not None:
            self._table[key := hash(name)] = value
            self._table.move_to_end(key)
            if len(self._table) > MOST_NAMES:
                self._table.popitem(last=False)

    def forget(self, name: Hashable) -> None:
        self._table.pop(hash(name), None)


class Prefixes(Generic[V]):
    """Which servers have been sent which prefixes. A prompt is the keys of its prefixes, shortest first."""

    def __init__(self) -> None:
        self._holders = Recent[tuple[V, ...]]()
        self._continued = Recent[bool]()

    def holders_of(self, prompt: Sequence[int]) -> tuple[tuple[V, ...], bool]:
        """Those of its longest known prefix, and whether another prompt has gone on from there before.

        A conversation's last turn is continued once. A system prompt or a document is continued many times.
        """
        for key in reversed(prompt):
            if holders := self._holders.find(key):
                is_common = bool(self._continued.find(key))
                self._continued.note(key, True)
                return holders, is_common
        return (), False

    def forget(self, prompt: Sequence[int], server: V) -> None:
        for key in prompt:
            self._holders.note(
                key, tuple(each for each in self._holders.find(key) or () if each is not server)
            )

    def note(self, prompt: Sequence[int], server: V, servers: Sequence[V]) -> None:
        """`servers` are all that there are now."""
        alone = (server,)
        for key in reversed(prompt):
            if server in (holders := self._holders.find(key) or ()):
                break
            self._holders.note(
                key, (*(each for each in holders if each in servers), server) if holders else alone
            )
