"""Finds what admitted work is waiting for, such as a connection pool, by reading its stacks.

One such reading is a *look*. The gate asks for looks, and a CPU budget limits how often they happen.
"""

import asyncio
import sys
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from contextvars import Context
from itertools import chain
from math import inf
from typing import Any
from weakref import WeakKeyDictionary, ref

from spillgate.admission.lane import Permit
from spillgate.admission.limit.sight import EVENT, Sighting
from spillgate.runtime import stacks
from spillgate.runtime.stacks import running_loop
from spillgate.system.log import Hook

BUDGET = 0.01  # the share of one core that looks may use
SAVED = 2.0  # seconds of unused budget that can be saved up, for when a flood begins
DELAY = 0.001  # seconds before a look, so that requests that have just begun reach their waits
# The most task stacks of one route that a look reads. The rest count as working until a later look.
MOST_STACKS = 250
MOST_POLLS = 2000  # the most waiters for one event that a look reports, as it only has to show a crowd
SLICE, STRIDE = 0.003, 50  # seconds that a look may hold the loop, checked after this many tasks

Found = tuple[Permit, stacks.Wait]
Sightings = dict[Hashable, Sighting]
_UNREAD = object()


PermitUnder = Callable[
    [Context | None, int | None], Permit | None
]  # of the work in a context, or on a thread


class Lookout:
    def __init__(
        self, clock: Callable[[], float], permit_under: PermitUnder, report: Callable[[list[Sighting]], None]
    ) -> None:
        self.looks = 0
        self.seconds = 0.0  # spent on all looks
        self._clock = clock
        self._permit_under = permit_under
        self._report = report
        self._read = Hook("look", self._gather, None)
        self._looking: asyncio.AbstractEventLoop | None = None  # the loop of a look that is under way
        self._paid_until, self._cost = -inf, 0.0
        self._loop: ref[asyncio.AbstractEventLoop] | None = None  # the last loop to ask for a look
        # A task that is blocked on the same future has not moved, so an open long poll is read only once.
        self._known: WeakKeyDictionary[asyncio.Future[Any], Found | None] = WeakKeyDictionary()

    def look_soon(self) -> None:
        """Start a look if the budget allows: on the event loop if one runs, as only it can read its tasks."""
        now = self._clock()
        if now < self._paid_until:
            return
        self._paid_until = max(self._paid_until, now - SAVED)
        if (loop := running_loop()) is not None:
            self._loop = ref(loop)
        elif self._loop is not None:
            loop = self._loop()
        if loop is None or not loop.is_running():
            self._look()
        else:
            with suppress(RuntimeError):  # it has just closed
                loop.call_soon_threadsafe(loop.call_later, DELAY, self._look, context=Context())

    def _look(self) -> None:
        if self._clock() >= self._paid_until and not self._is_looking():
            self._looking = running_loop()
            self._read_on(chain(self._waiting_tasks(), self._waiting_threads()), {}, 0.0)

    def _is_looking(self) -> bool:
        return self._looking is not None and self._looking.is_running()

    def _read_on(self, unread: Iterator[Found | None], found: Sightings, took: float) -> None:
        """Read one slice. A look at thousands of tasks lets the loop run between its slices."""
        began, loop = self._clock(), self._looking
        is_done = self._read(unread, found, began + SLICE if loop else inf)
        if is_done:
            self._report(list(found.values()))
        took += self._clock() - began
        if loop is not None and is_done is False:
            loop.call_soon(self._read_on, unread, found, took, context=Context())
            return
        self._looking, self.looks, self.seconds = None, self.looks + 1, self.seconds + took
        # A pause, as for garbage collection, can make one look seem costly. Cap the cost at about twice the
        # previous one, so that a single pause does not put off the next look for long.
        self._cost = min(took, 2 * self._cost + SAVED * BUDGET)
        self._paid_until += self._cost / BUDGET

    def _gather(self, unread: Iterator[Found | None], found: Sightings, until: float) -> bool:
        """Add to `found`. Returns whether all was read in time."""
        for count, each in enumerate(unread, 1):
            if each is not None:
                permit, wait = each
                if (sighting := found.get(wait.key)) is None:
                    sighting = found[wait.key] = Sighting(wait.key, wait.kind, wait.place)
                if wait.kind != EVENT or len(sighting.permits) < MOST_POLLS:
                    sighting.permits.add(permit)
            if count % STRIDE == 0 and self._clock() > until:
                return False
        return True

    def _waiting_tasks(self) -> Iterator[Found | None]:
        """A request may run in a child task, so tasks are told apart by their contexts."""
        stacks_read: Counter[object] = Counter()
        for task in asyncio.all_tasks() if running_loop() else ():
            if (future := stacks.blocked_on(task)) is None:
                yield None
            elif isinstance(found := self._known.get(future, _UNREAD), tuple):
                yield found
            else:
                yield None if found is None else self._read_task(task, future, stacks_read)

    def _read_task(
        self, task: asyncio.Task[Any], future: asyncio.Future[Any], read: Counter[object]
    ) -> Found | None:
        context = stacks.context_of_task(task, future)
        if (permit := self._permit_under(context, None)) is None:
            self._known[future] = None
            return None
        read[permit.route] += 1
        if read[permit.route] > MOST_STACKS:
            return None
        wait = stacks.wait_of_task(task, future)
        if wait is None or wait.lasts:
            self._known[future] = wait and (permit, wait)
        return wait and (permit, wait)

    def _waiting_threads(self) -> Iterator[Found]:
        frames = sys._current_frames()
        del frames[threading.get_ident()]  # or this frame would refer to itself
        for ident, frame in frames.items():
            wait = stacks.wait_of_thread(frame)
            if wait and (permit := self._permit_under(stacks.context_of_thread(frame), ident)):
                yield permit, wait
