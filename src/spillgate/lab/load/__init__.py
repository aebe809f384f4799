"""An open-loop load generator.

Requests are sent on a schedule that is fixed by the seed, whatever the server does, and latency counts
from the scheduled send. A closed loop would slow down with the server, and so hide its collapse.
"""

import asyncio
import gc
import heapq
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from operator import itemgetter
from time import perf_counter

from spillgate.lab.load.connection import PendingRequest
from spillgate.lab.load.dialer import Dialer
from spillgate.lab.load.pool import ConnectionPool
from spillgate.lab.load.scoreboard import LATE, Scoreboard
from spillgate.lab.load.target import Target
from spillgate.lab.plan import LoadError, Stream, check_run
from spillgate.lab.records import Record, Run
from spillgate.terms import Criticality

TICK = 0.001  # seconds: the resolution of the event loop's timers
SENDS_PER_TURN = 200  # after this many sends in a row, pause to read answers, even if behind schedule
UPKEEP_EVERY = 0.05
PROGRESS_EVERY = 0.5
WARM_UP_TIMEOUT = 10.0
INTERRUPT_GRACE = 2.0  # the wait for open requests after Ctrl-C


@dataclass(frozen=True, slots=True)
class Progress:
    """A run so far."""

    elapsed: float
    recent: Sequence[Record]  # the requests that have ended since the last report
    interval: float  # seconds since the last report


def run_load(
    url: str,
    streams: Sequence[Stream],
    *,
    timeout: float = 2.0,
    seed: int = 0,
    verify: bool = True,
    on_progress: Callable[[Progress], None] | None = None,
) -> Run:
    """Offer all the streams at once to one server, on a loop of its own. Ctrl-C returns the run so far.

    Raises `LoadError` when the plan is out of bounds or the server cannot be reached.
    """
    check_run(streams, timeout)
    generator = _LoadGenerator(Target.parse(url), streams, timeout, verify, on_progress)
    try:
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            return runner.run(generator.run(seed))
    finally:
        gc.unfreeze()


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


class _LoadGenerator:
    def __init__(
        self,
        target: Target,
        streams: Sequence[Stream],
        timeout: float,
        verify: bool,
        on_progress: Callable[[Progress], None] | None,
    ) -> None:
        self._scoreboard = Scoreboard(timeout)
        self._dialer = Dialer(target, verify=verify)
        self._pools = [ConnectionPool(stream, target, self._dialer, self._scoreboard) for stream in streams]
        self._seconds = max(stream.seconds for stream in streams)
        # Oldest first. All requests have the same timeout, so the first is also the next to time out.
        self._sent: deque[tuple[PendingRequest, ConnectionPool]] = deque()
        self._on_progress = on_progress
        self._next_upkeep = self._reported_at = 0.0
        self._reported = 0
        if (kept := sum(stream.connections for stream in streams)) > self._dialer.limit:
            raise LoadError(
                f"the limit on open files allows {self._dialer.limit:,} connections, not {kept:,}"
            )

    async def run(self, seed: int) -> Run:
        scoreboard, seconds, interrupted = self._scoreboard, self._seconds, False
        try:
            await self._dialer.reach()
            with suppress(TimeoutError):  # if time runs out, `_upkeep` opens the rest during the run
                async with asyncio.timeout(WARM_UP_TIMEOUT):
                    for pool in self._pools:
                        await pool.warm_up()
            scoreboard.origin = perf_counter()
            try:
                await self._offer(seed)
                await self._drain(scoreboard.timeout + 1)
            except asyncio.CancelledError:  # on Ctrl-C, `asyncio.Runner` cancels this task
                seconds, interrupted = min(scoreboard.now(), seconds), True
                await self._drain(INTERRUPT_GRACE)
        finally:
            for pool in self._pools:
                await pool.close()
        return scoreboard.close(seconds, interrupted=interrupted, socket_limit=self._dialer.limit)

    async def _offer(self, seed: int) -> None:
        scoreboard, burst = self._scoreboard, 0
        schedule = heapq.merge(*(_arrivals(pool, seed) for pool in self._pools), key=itemgetter(0))
        for at, tier, pool in schedule:
            burst += 1
            while (lag := scoreboard.now() - at) < 0 or burst > SENDS_PER_TURN:
                burst = 0
                await self._pause(-lag)
            scoreboard.due += 1
            if lag > LATE:
                scoreboard.late += 1
                scoreboard.worst_lag = max(scoreboard.worst_lag, lag)
            if lag >= scoreboard.timeout:
                scoreboard.too_late += 1
                continue
            call = PendingRequest(at, tier)
            self._sent.append((call, pool))
            pool.send(call)
        while (left := self._seconds - scoreboard.now()) > 0:
            await self._pause(left)

    async def _drain(self, patience: float) -> None:
        end = self._scoreboard.now() + patience
        while self._scoreboard.waiting and self._scoreboard.now() < end:
            await self._pause(10 * TICK)

    async def _pause(self, seconds: float) -> None:
        """Hang up on requests that have timed out, and then let the loop read answers.

        It sleeps for ten ticks at most, so a caller that wants a longer pause calls it in a loop.
        """
        now, sent = self._scoreboard.now(), self._sent
        while sent and (sent[0][0].settled or now - sent[0][0].at >= self._scoreboard.timeout):
            call, pool = sent.popleft()
            if not call.settled:
                pool.hang_up(call)
        if now >= self._next_upkeep:
            self._next_upkeep = now + UPKEEP_EVERY
            self._upkeep(now)
        await asyncio.sleep(min(max(seconds, TICK), 10 * TICK) if seconds > 0 else 0)

    def _upkeep(self, now: float) -> None:
        # Hide the records from the garbage collector. A full collection would stop the tester while it walked
        # them all, and the pause would be measured as the server's latency.
        gc.freeze()
        for pool in self._pools:
            pool.top_up()
        if self._on_progress and (interval := now - self._reported_at) >= PROGRESS_EVERY:
            records = self._scoreboard.records
            self._on_progress(Progress(now, records[self._reported :], interval))
            self._reported_at, self._reported = now, len(records)


def _arrivals(pool: ConnectionPool, seed: int) -> Iterator[tuple[float, Criticality | None, ConnectionPool]]:
    return ((at, tier, pool) for at, tier in pool.stream.arrivals(seed))
