"""Runs the pacing policy on one asyncio loop. Once the loop is quiet, nothing here runs.

While the loop is behind, new requests are *parked*: held in a queue, and let go in batches between turns.
"""

import asyncio
from collections import deque
from collections.abc import Callable
from typing import Any

from spillgate.admission.gate import Gate
from spillgate.admission.lane import BRIEF, Ticket
from spillgate.admission.loop.pacing import Pacing
from spillgate.admission.request import Request
from spillgate.runtime.listeners import Listeners


class Pacer:
    def __init__(
        self,
        gate: Gate,
        clock: Callable[[], float],
        call: Callable[..., Any],
        loop: asyncio.AbstractEventLoop,
    ) -> None:
        """`call` is the driver's: it runs a step of the gate under the lock, and wakes the waiters."""
        self._listeners = Listeners(loop)
        self._gate = gate
        self._clock = clock
        self._call = call
        self._loop = loop
        self._lane = gate.parking.lane
        self._pacing = Pacing()
        self._to_wake: deque[Ticket] = deque()
        self._batch_began = self._last_turn = 0.0
        self._pausing = False
        self._next_turn: asyncio.Handle | None = None

    def must_park(self, request: Request, now: float) -> bool:
        """Whether a new request must wait for the loop to catch up. Call for each arrival."""
        pacing = self._pacing
        if not pacing.watching:
            if pacing.is_lone(now) and self._gate.is_quick(request):
                return False
            self._last_turn = now
            self._next_turn = self._loop.call_soon(self._turn)
        return pacing.must_park(now, self._lane.queue.size) or self._lane.waits.shed_below > 0

    def let_tasks_go_first(self) -> None:
        """Move the next turn behind the tasks that are already scheduled.

        Call when a request is parked before its task has begun: that task must be waiting by the next batch.
        """
        if self._next_turn is not None:
            self._next_turn.cancel()
            self._next_turn = self._loop.call_soon(self._turn)

    def wake_soon(self, ticket: Ticket) -> None:
        """Wake the ticket's waiter if it is still queued after a brief wait. All share one timer."""
        if not self._to_wake:
            self._loop.call_later(BRIEF / 2, self._wake_overdue)
        self._to_wake.append(ticket)

    def _wake_overdue(self) -> None:
        tickets, now = self._to_wake, self._clock()
        while tickets and (tickets[0].route is None or now - tickets[0].since >= BRIEF):
            if (ticket := tickets.popleft()).route is not None and ticket.wake is not None:
                ticket.wake()
        if tickets:
            self._loop.call_later(BRIEF / 2, self._wake_overdue)

    def _turn(self) -> None:
        gate, pacing, now = self._gate, self._pacing, self._clock()
        if (recorder := gate.recorder) is not None:
            recorder.longest_turn = max(recorder.longest_turn, now - self._last_turn)
        self._last_turn, self._next_turn = now, None
        more_to_accept = self._listeners.turn(self._pausing)
        count = pacing.turn(now, self._lane.queue.size, gate.tally.refusing(now), more_to_accept)
        pausing = not count and self._lane.queue.size > 0 and pacing.trickling
        if pausing != self._pausing:
            self._pausing = pausing
            self._call(gate.parking.pause_backlogs if pausing else gate.parking.resume_backlogs)
        if count:
            # The loop runs callbacks in order, so only the requests woken here run between these two.
            self._loop.call_soon(self._before_batch)
            started = self._call(gate.parking.clear, count, pacing.cost, pacing.cycle, pacing.roomy)
            self._loop.call_soon(self._after_batch, started)
        elif pacing.watching:
            self._next_turn = self._loop.call_soon(self._turn)

    def _before_batch(self) -> None:
        self._batch_began = self._clock()

    def _after_batch(self, started: int) -> None:
        now = self._clock()
        self._pacing.note_batch(started, now - self._batch_began, now)
        self._next_turn = self._loop.call_soon(self._turn)
