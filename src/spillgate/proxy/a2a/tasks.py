"""Holds a message's slot for as long as its task runs in the upstream, and knows where each task is.

Once a task's own answer has ended, the proxy asks after it as its caller could, with the same credentials. It
does not subscribe: some agents store a task's events once more for each subscriber.
"""

import asyncio
from collections.abc import Awaitable, Callable
from contextvars import Context
from math import inf
from typing import NamedTuple

from spillgate.admission.lane import Permit, Ticket
from spillgate.proxy.attempts import ANY
from spillgate.proxy.upstreams import Upstream, Upstreams
from spillgate.recent import Recent
from spillgate.runtime.driver import Driver
from spillgate.server.handover import LONGEST_ELSEWHERE
from spillgate.terms import Outcome
from spillgate.wire.a2a import PAUSED, TERMINAL
from spillgate.wire.a2a_calls import TaskReport, is_running

PACE = 1 / 8  # of a task's age: the pause between polls, and so the most that its slot is held too long
SHORTEST_PAUSE, LONGEST_PAUSE = 0.025, 5.0  # seconds
MOST_MISSES = 5  # polls in a row that do not find the task
STALE_PAUSE = 60.0  # seconds after a follow-up in which its task may still show the old paused state
DRIFT = 1 / 16  # the share of the gap by which `Tasks._quickest` rises towards a slower task's time


class Polled(NamedTuple):
    report: TaskReport | None  # None if the upstream does not know the task, will not tell, or is gone
    digest: int = 0  # of the answer, to notice any progress


Poll = Callable[[], Awaitable[Polled | None]]  # None if the upstream is too busy to tell


class Slot:
    """A message's permit, held while its task runs and released when the task pauses or ends.

    It is lost for good once the task has shown no progress for `timeout` seconds, or has run for very long.
    """

    on_lost: Callable[[], object]  # whoever is watching the task sets this

    def __init__(self, driver: Driver, permit: Permit, timeout: float, earlier_stamp: str | None) -> None:
        """For a follow-up, `earlier_stamp` is the timestamp of the task's state before the message."""
        self._driver, self._permit, self._timeout = driver, permit, timeout
        self._earlier_stamp, self.hung_up = earlier_stamp, permit.hang_up
        self._ticket: Ticket | None = None
        self._timer: asyncio.TimerHandle | None = None
        self.is_lost = False
        self.began = self._progress_at = driver.clock()
        self._check_progress()

    @property
    def is_held(self) -> bool:
        return self._permit.route is not None

    @property
    def has_failed(self) -> bool:
        return self._permit.outcome is Outcome.FAILED

    def note_progress(self) -> None:
        self._progress_at = self._driver.clock()

    def is_old_news(self, report: TaskReport) -> bool:
        """Whether the report still shows the paused state from before this follow-up was sent."""
        is_same = report.stamp is not None and report.stamp == self._earlier_stamp
        return is_same and report.state in PAUSED and self._driver.clock() < self.began + STALE_PAUSE

    def take_state(self, state: str) -> None:
        if not is_running(state):
            self.release(TERMINAL.get(state, Outcome.SERVED))
        elif not (self.is_held or self.is_lost):
            if isinstance(answer := self._driver.reenter(self._permit), Ticket):
                self._ticket = answer  # the work has resumed already, so it only takes the next free slot
            self._check_progress()

    def release(self, outcome: Outcome | None = None) -> None:
        ticket, self._ticket = self._ticket, None
        if ticket is not None and ticket.answer is None:
            self._driver.withdraw(ticket)
        if self._timer is not None:
            self._timer.cancel()
        self._permit.outcome = outcome or self._permit.outcome
        self._driver.release(self._permit)

    def _check_progress(self) -> None:
        due = min(self._progress_at + self._timeout, self.began + max(self._timeout, LONGEST_ELSEWHERE))
        if (left := due - self._driver.clock()) > 0:
            self._timer = asyncio.get_running_loop().call_later(left, self._check_progress)
        else:
            self.is_lost = True
            self.release(Outcome.DECLINED)  # so that the time held does not count as latency
            self.on_lost()


class Tasks:
    """What the proxy knows of tasks: their upstreams, which are open, and which are being polled."""

    def __init__(self, clock: Callable[[], float], upstreams: Upstreams) -> None:
        self._upstreams = upstreams
        self.homes, self.contexts = Recent[Upstream](), Recent[Upstream]()
        # Only tasks that an upstream reports as open: a made-up id must not earn a follow-up's priority.
        self.open = Recent[str]()  # each with the stamp of its last state, which may be empty
        self._clock = clock
        self._followers: dict[str, tuple[Slot, asyncio.Task[None]]] = {}
        self._quickest = inf  # seconds: the low end of how long polled tasks have taken

    def note(self, report: TaskReport, upstream: Upstream) -> None:
        """Record what an answer says of a task. A task that has ended gives up the slot held for it."""
        if self._upstreams.may_be_several:
            self.homes.note(report.task_id, upstream)
            self.contexts.note(report.context_id, upstream)
        if report.state not in TERMINAL:
            self.open.note(report.task_id, report.stamp or "")
        else:
            self.open.forget(report.task_id)
            if (follower := self._followers.get(report.task_id or "")) is not None:
                follower[0].take_state(report.state)

    def follow(self, task_id: str, slot: Slot, upstream: Upstream, poll: Poll) -> None:
        """Hold the slot and poll until the task stops running. A task that has a slot gets no second."""
        if task_id in self._followers and self._followers[task_id][0].is_held:
            return slot.release(Outcome.DECLINED)

        def end(_: object) -> None:
            upstream.in_flight -= 1
            slot.release(Outcome.DECLINED)
            if slot.is_lost:
                upstream.log("has not reported on a task in time, so that loses its slot")
            if self._followers.get(task_id, [None])[0] is slot:
                del self._followers[task_id]

        upstream.in_flight += 1
        following = asyncio.create_task(self._follow(slot, upstream, poll), context=Context())
        following.add_done_callback(end)
        self._followers[task_id], slot.on_lost = (slot, following), following.cancel
        return None

    async def _follow(self, slot: Slot, upstream: Upstream, poll: Poll) -> None:
        digest = misses = 0
        while slot.is_held:
            await asyncio.sleep(self._pause(self._clock() - slot.began))
            if not slot.is_held or (polled := await poll()) is None:
                continue
            if polled.report is None:
                if (misses := misses + 1) >= MOST_MISSES:
                    return upstream.log("does not tell of a task when asked, so that loses its slot")
                continue
            if polled.digest != digest:
                slot.note_progress()
            digest, misses = polled.digest, 0
            self.note(polled.report, upstream)
            if polled.report.state in PAUSED and not slot.is_old_news(polled.report):
                slot.take_state(polled.report.state)
        if slot.has_failed:
            self._upstreams.judge(upstream, True, ANY, self._clock())
        took = self._clock() - slot.began
        self._quickest = took if took < self._quickest else self._quickest + (took - self._quickest) * DRIFT
        return None

    def _pause(self, age: float) -> float:
        """Seconds until the next poll: `PACE` of the task's age, within bounds.

        While the task is well short of the time that the quickest recent ones took, the pause may be its
        whole age.
        """
        until_likely = 0.0 if self._quickest == inf else 0.75 * self._quickest - age
        return min(LONGEST_PAUSE, max(SHORTEST_PAUSE, PACE * age, min(age, until_likely)))

    async def close(self) -> None:
        followers = [following for _, following in self._followers.values()]
        for following in followers:
            following.cancel()
        await asyncio.gather(*followers, return_exceptions=True)
