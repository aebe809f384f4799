"""Which upstream holds a task, a context or a session."""

from collections import OrderedDict

from spillgate.proxy.upstreams import Upstream

MOST_HOMES = 100_000  # past which the one used longest ago is forgotten


class Homes:
    """It keeps only a hash of each name, as callers choose some of those."""

    def __init__(self) -> None:
        self._table: OrderedDict[int, Upstream] = OrderedDict()

    def find(self, name: str | None) -> Upstream | None:
        if (home := self._table.get(key := hash(name))) is not None:
            self._table.move_to_end(key)
        return home

    def note(self, name: str | None, home: Upstream) -> None:
        if name is not None:
            self._table[key := hash(name)] = home
            self._table.move_to_end(key)
            if len(self._table) > MOST_HOMES:
                self._table.popitem(last=False)

    def forget(self, name: str | None) -> None:
        self._table.pop(hash(name), None)
