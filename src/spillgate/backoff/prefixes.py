"""Which servers have been sent which prefixes of prompts, and so may have them in their caches."""

from collections.abc import Sequence
from typing import Generic, TypeVar

from spillgate.recent import Recent

V = TypeVar("V")


class Prefixes(Generic[V]):
    """A prompt is the keys of its prefixes, shortest first."""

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
