"""Holds a message's slot for as long as its task runs in the upstream, and knows where each task is.

Once a task's own answer has ended, the proxy asks after it as its caller could, with the same credentials. It
does not subscribe: some agents store a task's events once more for each subscriber.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from math import inf
from typing import NamedTuple

from spillgate.admission.lane import Permit, Ticket
from spillgate.proxy.homes import Homes
from spillgate.proxy.upstreams import Upstream
from spillgate.runtime.driver import Driver
from spillgate.server.handover import LONGEST_ELSEWHERE
from spillgate.terms import Outcome
from spillgate.wire.a2a import PAUSED, TERMINAL
from spillgate.wire.a2a_calls import Report, is_running

PACE = 1 / 8  # of a task's age: the pause between polls, and so the most that its slot is held too long
SHORTEST_PAUSE, LONGEST_PAUSE = 0.025, 5.0  # seconds
MOST_MISSES = 5  # polls in a row that do not find the task
DRIFT = 1 / 16


class Polled(NamedTuple):
    report: Report | None  # None if the upstream does not know the task, will not tell, or is gone
    digest: int = 0  # of the answer, to notice any progress


Poll = Callable[[], Awaitable[Polled | None]]  # None if the upstream is too busy to tell


class Slot:
    """A message's permit, which its task's states take and give back."""

    def __init__(self, driver: Driver, permit: Permit) -> None:
        self._driver, self._permit = driver, permit
        self._ticket: Ticket | None = None
        self.began = driver.clock()

    @property
    def is_held(self) -> bool:
        return self._permit.route is not None

    def follow(self, state: str) -> None:
        if not is_running(state):
            self.release(TERMINAL.get(state, Outcome.SERVED))
        elif not self.is_held and isinstance(answer := self._driver.reenter(self._permit), Ticket):
            self._ticket = answer  # the work has resumed already, so it only takes the next free slot

    def hung_up(self) -> None:
        self._driver.hung_up(self._permit)

    def release(self, outcome: Outcome | None = None) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is not None and ticket.answer is None:
            self._driver.withdraw(ticket)
        self._permit.outcome = outcome or self._permit.outcome
        self._driver.release(self._permit)


class Tasks:
    def __init__(self, timeout: float, clock: Callable[[], float]) -> None:
        """A task whose polls show no change for `timeout` seconds loses its slot."""
        self.homes, self.contexts = Homes(), Homes()
        self._open = Homes()
        self._timeout = timeout
        self._clock = clock
        self._followers: dict[str, tuple[Slot, asyncio.Task[None]]] = {}
        self._quickest = inf  # tracks the low end of how long the tasks that were followed took

    def is_open(self, task_id: str | None) -> bool:
        """Anyone can write a task id, so only an upstream's word earns a follow-up its place in front."""
        return self._open.find(task_id) is not None

    def note(self, report: Report, upstream: Upstream) -> None:
        """Call for whatever any answer says of a task."""
        self.homes.note(report.task_id, upstream)
        self.contexts.note(report.context_id, upstream)
        if report.state not in TERMINAL:
            self._open.note(report.task_id, upstream)
        else:
            self._open.forget(report.task_id)
            if (follower := self._followers.get(report.task_id or "")) is not None:
                follower[0].follow(report.state)

    def follow(self, task_id: str, slot: Slot, upstream: Upstream, poll: Poll) -> None:
        """Take over the slot of a task that still runs. A task that has one already needs no second."""
        if task_id in self._followers and self._followers[task_id][0].is_held:
            return slot.release(Outcome.DECLINED)

        def end(_: object) -> None:
            upstream.in_flight -= 1
            slot.release(Outcome.DECLINED)  # if it is still held, the time for which it was is no latency
            if self._followers.get(task_id, [None])[0] is slot:
                del self._followers[task_id]

        upstream.in_flight += 1
        following = asyncio.create_task(self._follow(slot, upstream, poll), context=Context())
        following.add_done_callback(end)
        self._followers[task_id] = slot, following
        return None

    async def _follow(self, slot: Slot, upstream: Upstream, poll: Poll) -> None:
        changed_at, digest, misses = self._clock(), 0, 0
        if self._quickest != inf:  # asking before any task has lately ended would only load the agent
            await asyncio.sleep(min(LONGEST_PAUSE, slot.began + 0.75 * self._quickest - changed_at))
        while slot.is_held and misses < MOST_MISSES:
            age = self._clock() - slot.began
            await asyncio.sleep(min(LONGEST_PAUSE, max(SHORTEST_PAUSE, PACE * age)))
            patience = min(changed_at + self._timeout, slot.began + max(self._timeout, LONGEST_ELSEWHERE))
            if (left := patience - self._clock()) <= 0:
                return upstream.log("has not reported on a task in time, so that loses its slot")
            polled = None
            with suppress(TimeoutError):
                async with asyncio.timeout(left):
                    polled = await poll() if slot.is_held else None
            if polled is not None and polled.report is None:
                misses += 1
            elif polled is not None and polled.report is not None:
                if polled.digest != digest:
                    changed_at, digest = self._clock(), polled.digest
                misses = 0
                self.note(polled.report, upstream)
                if polled.report.state in PAUSED:
                    slot.follow(polled.report.state)
        if slot.is_held:
            return upstream.log("does not tell of a task when asked, so that loses its slot")
        took = self._clock() - slot.began
        self._quickest = took if took < self._quickest else self._quickest + (took - self._quickest) * DRIFT
        return None

    async def close(self) -> None:
        followers = [following for _, following in self._followers.values()]
        for following in followers:
            following.cancel()
        await asyncio.gather(*followers, return_exceptions=True)
