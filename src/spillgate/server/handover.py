"""Detached work on its way through a framework's own queue, to a worker that finds it again by its key."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context

from spillgate.runtime.detached import Detached
from spillgate.system.tasks import in_background

LONGEST_ELSEWHERE = 3600.0  # seconds that a slot is held for work that no worker of this process takes


class Handover:
    def __init__(self) -> None:
        self._waiting: dict[str, Detached] = {}

    async def submit(
        self,
        key: str,
        work: Detached,
        enqueue: Awaitable[object],
        has_ended: Callable[[], Awaitable[bool]] | None,
    ) -> object:
        """Keep `work` under `key` until a worker takes it, and return the result of `enqueue`.

        Give `has_ended` if another process may take or cancel the work. It is polled, to release the slot.
        """
        self._waiting[key] = work
        try:
            result = await enqueue
        except BaseException:
            self._drop(key)
            raise
        if has_ended is not None:
            in_background(self._watch(key, has_ended), Context())
        return result

    def take(self, key: str) -> Detached | None:
        return self._waiting.pop(key, None)

    def _drop(self, key: str) -> None:
        if (work := self.take(key)) is not None:
            work.release()

    async def _watch(self, key: str, has_ended: Callable[[], Awaitable[bool]]) -> None:
        waited = 0.0
        try:
            while waited < LONGEST_ELSEWHERE:
                await asyncio.sleep(pause := min(1.0, max(0.05, waited / 16)))
                waited += pause
                with suppress(Exception):  # the storage may be back at the next look
                    if key not in self._waiting or await has_ended():
                        break
        finally:
            self._drop(key)
