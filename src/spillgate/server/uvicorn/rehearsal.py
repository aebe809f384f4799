"""The door leans on uvicorn's insides. So it must first serve and refuse on a pair of sockets."""

import asyncio
import socket
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from typing import Any

from uvicorn import Config
from uvicorn.server import ServerState

from spillgate.terms import Reason, Refusal
from spillgate.wire.refusals import RefusalWriter

PATIENCE = 10.0  # seconds


def fault_in(door: Any, more_headers: bytes = b"") -> str | None:
    """What goes wrong with this protocol class on the uvicorn that is installed, if anything does."""
    try:
        with ThreadPoolExecutor(1) as thread:  # this one may be running a loop
            thread.submit(asyncio.run, asyncio.wait_for(_rehearse(door, more_headers), PATIENCE)).result()
    except Exception as error:
        return repr(error)
    return None


async def _echo(scope: Any, receive: Any, send: Any) -> None:
    body = (await receive())["body"]
    await send(
        {"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(body))]}
    )
    await send({"type": "http.response.body", "body": body})


async def _rehearse(door: Any, more_headers: bytes) -> None:
    def offer(scope: Any) -> Any:
        return (Refusal(Reason.OVERLOAD, 1.0), None, None, None) if scope["path"] == "/503" else None

    keeper = SimpleNamespace(offer=offer, writer=RefusalWriter(503), last_lines=bytes)
    keeper.tally = SimpleNamespace(spell_ends=0.0)
    config, (ours, theirs) = Config(_echo, log_config=None, ws="none"), socket.socketpair()
    stand_in = type("Rehearsing", (door,), {"new_keeper": staticmethod(lambda *_: keeper)})
    protocol = stand_in(config, ServerState(), {})
    protocol.access_log = False
    served, _ = await asyncio.get_running_loop().connect_accepted_socket(lambda: protocol, theirs)
    reader, writer = await asyncio.open_connection(sock=ours)
    try:
        for status, end in ((b"503", b"}"), (b"200", b"body"), (b"503", b"}")):
            writer.write(
                b"POST /%b HTTP/1.1\r\nHost: a\r\n%bContent-Length: 4\r\n\r\nbody" % (status, more_headers)
            )
            if not (answer := await reader.readuntil(end)).startswith(b"HTTP/1.1 " + status):
                raise ValueError(f"expected {status.decode()}, got {answer[:40]!r}")
    finally:
        writer.close()
        served.close()
