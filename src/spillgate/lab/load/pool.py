"""One stream's connections, and the sending of its requests over them."""

import asyncio
from collections import OrderedDict
from secrets import token_hex
from time import time

from spillgate.backoff.call import Attempt, LocalRefusal
from spillgate.lab.behaviour import Behaviour, Callers
from spillgate.lab.load.connection import Connection, PendingRequest, ReadingConnection
from spillgate.lab.load.dialer import OUT_OF_SOCKETS, Dialer, explain
from spillgate.lab.load.scoreboard import Scoreboard
from spillgate.lab.load.target import Target, with_headers
from spillgate.lab.plan import UNIQUE, Stream
from spillgate.lab.records import Fate, Record
from spillgate.system.chance import chance
from spillgate.terms import Criticality, Heard, Reply
from spillgate.wire.claims import write_claims
from spillgate.wire.replies import IDEMPOTENT, read_reply

OPENED_AT_ONCE = 100  # the most that one `top_up` opens, so as not to overflow a server's accept queue


class ConnectionPool:
    """Sends one stream's requests. Each ends in exactly one call of `_settle`, which records its fate."""

    def __init__(self, stream: Stream, target: Target, dialer: Dialer, scoreboard: Scoreboard) -> None:
        self.stream = stream
        self._dialer = dialer
        self._scoreboard = scoreboard
        self._requests = {tier: target.request(stream, tier) for tier in stream.mix}
        self._callers = None
        if stream.behaviour is not Behaviour.ONCE:
            self._callers = Callers(stream.behaviour, stream.method in IDEMPOTENT, chance)
        self._open: set[Connection] = set()
        # The connection that has been idle longest is used next, so all of them stay in use.
        self._idle: OrderedDict[Connection, None] = OrderedDict()
        self._opening: set[asyncio.Task[None]] = set()

    def send(self, call: PendingRequest) -> None:
        self._scoreboard.waiting += 1
        call.request = call.plain = self._requests[call.tier]
        if self.stream.judge is not None:
            call.request = call.plain = call.plain.replace(
                UNIQUE.encode(), token_hex(len(UNIQUE) // 2).encode()
            )
        if self._callers is None:
            call.attempts = 1
            self._transmit(call)
        else:
            tier = Criticality.CRITICAL if call.tier is None else call.tier
            call.course = self._callers.begin(
                tier, call.at + self._scoreboard.timeout, self._scoreboard.now()
            )
            self._next_attempt(call)

    def _next_attempt(self, call: PendingRequest) -> None:
        """Do what the caller's behaviour says: send an attempt, wait, or give up without sending."""
        assert call.course is not None
        now, call.sender = self._scoreboard.now(), None
        step = call.course.next(now)
        if isinstance(step, LocalRefusal):
            self._settle(call, Fate.REFUSED)
        elif not isinstance(step, Attempt):
            call.sender = asyncio.get_running_loop().call_later(step, self._next_attempt, call)
        else:
            call.attempts = step.number
            if self.stream.behaviour is Behaviour.SPILLGATE:
                call.attempt_id = token_hex(8)
                time_left = call.at + self._scoreboard.timeout - now
                claims = write_claims(None, time_left, step.number, call.attempt_id, None)
                call.request = with_headers(call.plain, claims)
            self._transmit(call)

    def _transmit(self, call: PendingRequest) -> None:
        if self._idle:
            connection, _ = self._idle.popitem(last=False)
            connection.send(call, was_idle=True)
        else:
            self._send_afresh(call)

    def hang_up(self, call: PendingRequest) -> None:
        sender = call.sender
        if call.course is not None and isinstance(sender, Connection | asyncio.Task):
            call.course.heard(Reply(Heard.FAILED), self._scoreboard.now())
        self._settle(call, Fate.NO_ANSWER)
        if isinstance(sender, Connection):
            sender.close()
        elif sender is not None:
            sender.cancel()

    def top_up(self) -> None:
        """Start to open the connections that the stream should keep and lacks."""
        lacking = self.stream.connections - len(self._open) - len(self._opening)
        for _ in range(min(lacking, OPENED_AT_ONCE, self._dialer.limit - self._dialer.sockets)):
            self._start_opening(None)

    async def warm_up(self) -> None:
        for _ in range(0, self.stream.connections, OPENED_AT_ONCE):
            self.top_up()
            if self._opening:
                await asyncio.wait(self._opening)

    async def close(self) -> None:
        for connection in list(self._open):
            connection.close()
        for task in self._opening:
            task.cancel()
        await asyncio.gather(*self._opening, return_exceptions=True)

    def answered(self, call: PendingRequest, status: int, headers: dict[str, str]) -> None:
        if call.course is None or not self._retries(
            call, read_reply(status, headers.get, call.attempt_id, time())
        ):
            fate, judge = Fate.of(status, marked="spillgate-refused" in headers), self.stream.judge
            fault = judge(bytes(call.body or b"")) if judge and fate is Fate.SERVED else None
            self._settle(call, Fate.ERROR if fault else fate, status, fault or "", "retry-after" in headers)

    def failed(self, call: PendingRequest, cause: str, fate: Fate | None = Fate.ERROR) -> None:
        if call.course is None or not self._retries(call, Reply(Heard.FAILED, retryable=fate is not None)):
            self._settle(call, fate, cause=cause)

    def cut_off(self, call: PendingRequest, was_idle: bool) -> None:
        # The server may have closed the idle connection just as we sent on it. That is no failure, so send
        # again if the method is safe to repeat.
        if was_idle and self.stream.method in IDEMPOTENT:
            self._send_afresh(call)
        else:
            self.failed(call, "connection closed before a whole answer")

    def _retries(self, call: PendingRequest, reply: Reply) -> bool:
        assert call.course is not None
        if again := call.course.heard(reply, self._scoreboard.now()):
            call.sender = asyncio.get_running_loop().call_soon(self._next_attempt, call)
        return again

    def _send_afresh(self, call: PendingRequest) -> None:
        """Send on a new connection, which the server cannot have closed for being idle."""
        if self._dialer.sockets < self._dialer.limit:
            call.sender = self._start_opening(call)
        else:
            self.failed(call, "", None)

    def freed(self, connection: Connection) -> None:
        if self.stream.keep_alive:
            self._idle[connection] = None
        else:
            connection.close()

    def closed(self, connection: Connection) -> None:
        if connection in self._open:
            self._open.remove(connection)
            self._idle.pop(connection, None)
            self._dialer.sockets -= 1

    def _start_opening(self, call: PendingRequest | None) -> asyncio.Task[None]:
        self._dialer.sockets += 1
        task = asyncio.create_task(self._connect(call))
        self._opening.add(task)
        task.add_done_callback(self._stop_opening)
        return task

    def _stop_opening(self, task: asyncio.Task[None]) -> None:
        self._opening.remove(task)
        self._dialer.sockets -= 1

    async def _connect(self, call: PendingRequest | None) -> None:
        kind = Connection if self.stream.judge is None else ReadingConnection
        connection = kind(self, head=self.stream.method == "HEAD")
        try:
            await self._dialer.dial(lambda: connection)
            if not connection.open:
                raise ConnectionResetError
        except OSError as error:
            if call is not None:
                self.failed(call, explain(error), None if error.errno in OUT_OF_SOCKETS else Fate.ERROR)
            return
        self._open.add(connection)
        self._dialer.sockets += 1
        if call is None:
            self.freed(connection)
        else:
            connection.send(call, was_idle=False)

    def _settle(
        self, call: PendingRequest, fate: Fate | None, status: int = 0, cause: str = "", hinted: bool = False
    ) -> None:
        """Record how a request ended.

        A fate of None means that the tester had no socket for it. That says nothing about the server, so the
        request is counted apart and leaves no record.
        """
        scoreboard = self._scoreboard
        call.settled, call.sender = True, None
        scoreboard.waiting -= 1
        if fate is None:
            scoreboard.no_socket += 1
        else:
            latency = scoreboard.now() - call.at
            scoreboard.add(
                Record(self.stream.name, call.tier, call.at, latency, fate, status, call.attempts, hinted),
                cause,
            )
