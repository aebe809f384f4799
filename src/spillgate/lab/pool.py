"""One stream's connections, and the sending of its requests over them."""

import asyncio
from collections import OrderedDict

from spillgate.lab.connection import Call, Connection
from spillgate.lab.dialer import OUT_OF_SOCKETS, Dialer, explain
from spillgate.lab.ledger import Ledger
from spillgate.lab.plan import Stream
from spillgate.lab.records import Fate, Record
from spillgate.lab.target import Target

OPENED_AT_ONCE = 100  # by one top-up; fits the smallest usual accept queue


class Pool:
    """Every call that is sent here is settled exactly once."""

    def __init__(self, stream: Stream, target: Target, dialer: Dialer, ledger: Ledger) -> None:
        self.stream = stream
        self._dialer = dialer
        self._ledger = ledger
        self._requests = {tier: target.request(stream, tier) for tier in stream.mix}
        self._open: set[Connection] = set()
        self._idle: OrderedDict[Connection, None] = OrderedDict()  # longest idle first, so all stay warm
        self._opening: set[asyncio.Task[None]] = set()

    def send(self, call: Call) -> None:
        self._ledger.waiting += 1
        if self._idle:
            connection, _ = self._idle.popitem(last=False)
            connection.send(call, self._requests[call.tier], was_idle=True)
        else:
            self.resend(call)

    def hang_up(self, call: Call) -> None:
        carrier = call.carrier
        self._settle(call, Fate.NO_ANSWER)
        if isinstance(carrier, Connection):
            carrier.close()
        elif carrier is not None:
            carrier.cancel()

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

    def answered(self, call: Call, status: int, marked: bool) -> None:
        self._settle(call, Fate.of(status, marked=marked), status)

    def failed(self, call: Call, cause: str) -> None:
        self._settle(call, Fate.ERROR, cause=cause)

    def resend(self, call: Call) -> None:
        """Send on a new connection, where a close can only be the server's answer to this request."""
        if self._dialer.sockets < self._dialer.limit:
            call.carrier = self._start_opening(call)
        else:
            self._settle(call, None)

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

    def _start_opening(self, call: Call | None) -> asyncio.Task[None]:
        self._dialer.sockets += 1
        task = asyncio.create_task(self._connect(call))
        self._opening.add(task)
        task.add_done_callback(self._stop_opening)
        return task

    def _stop_opening(self, task: asyncio.Task[None]) -> None:
        self._opening.remove(task)
        self._dialer.sockets -= 1

    async def _connect(self, call: Call | None) -> None:
        connection = Connection(self, head=self.stream.method == "HEAD")
        try:
            await self._dialer.dial(lambda: connection)
            if not connection.open:
                raise ConnectionResetError
        except OSError as error:
            if call is not None:
                fate = None if error.errno in OUT_OF_SOCKETS else Fate.ERROR
                self._settle(call, fate, cause=explain(error))
            return
        self._open.add(connection)
        self._dialer.sockets += 1
        if call is None:
            self.freed(connection)
        else:
            connection.send(call, self._requests[call.tier], was_idle=False)

    def _settle(self, call: Call, fate: Fate | None, status: int = 0, cause: str = "") -> None:
        """A fate of None means that we had no socket, which says nothing about the server."""
        ledger = self._ledger
        call.settled, call.carrier = True, None
        ledger.waiting -= 1
        if fate is None:
            ledger.no_socket += 1
        else:
            latency = ledger.now() - call.at
            ledger.add(Record(self.stream.name, call.tier, call.at, latency, fate, status), cause)
