"""Has uvicorn accept several connections on each turn of the loop, for as long as they come in crowds.

uvloop accepts one connection a turn for each listening socket. When work that uses the CPU makes the turns
long, callers pile up in the kernel's queue, where nothing can refuse them. Copies of the socket drain it
sooner. Each costs a failed `accept` whenever a caller comes alone, so they are closed again afterwards.
"""

import asyncio
import os
import socket
from contextvars import Context
from functools import partial
from math import inf
from typing import Any

from spillgate.admission.loop.pacing import SEVERAL
from spillgate.runtime.stacks import frames_of_coroutine
from spillgate.system.log import logger

FEWEST, MOST = 8, 128  # copies of each socket; doubled while all of them are used in one turn
REVIEW = 0.2  # seconds between reviews of how many copies are needed
KEPT = 25  # reviews with no use for the copies, after which they are closed


class Listeners:
    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self._loop = loop
        self._possible = type(loop).__module__ == "uvloop"  # asyncio's own loop accepts all that wait
        self._task: asyncio.Task[None] | None = None
        self._count, self._accepted, self._reviews_left = inf, 0, 0
        self._were_too_few = False

    def turn(self, is_behind: bool) -> bool:
        """Call on each turn of a busy loop. Returns whether more connections are likely to be waiting."""
        accepted, self._accepted = self._accepted, 0
        if self._possible and (is_behind or accepted > SEVERAL):
            self._reviews_left = KEPT
            self._task = self._task or self._loop.create_task(self._keep_copies(), context=Context())
        self._were_too_few |= accepted >= self._count
        return accepted >= self._count

    async def _keep_copies(self) -> None:
        """After a failure, or under another server, `_task` stays set and this is not tried again."""
        copies: list[tuple[Any, asyncio.Server]] = []
        try:
            originals = [(server, each) for server in _running_servers() for each in server.servers]
            count, wanted = 0, FEWEST
            while self._reviews_left and all(each.is_serving() for _, each in originals):
                for server, original in originals:
                    for listener in list(original.sockets) * (wanted - count):
                        copies.append((server, copy := await self._copy(server, listener.fileno())))
                        server.servers.append(copy)  # which it closes when it stops
                self._count = count = wanted
                self._reviews_left, self._were_too_few = self._reviews_left - 1, False
                await asyncio.sleep(REVIEW)
                wanted = min(MOST, 2 * count) if self._were_too_few else count
            self._task = None if originals else self._task
        except (OSError, AttributeError, TypeError) as error:
            logger.warning("uvicorn's listening socket could not be copied: %s", error)
        finally:
            self._count = inf
            for server, copy in copies:
                server.servers = [each for each in server.servers if each is not copy]
                copy.close()

    async def _copy(self, server: Any, listener: int) -> asyncio.Server:
        config = server.config
        state = {"server_state": server.server_state, "app_state": server.lifespan.state}
        new_protocol = partial(config.http_protocol_class, config=config, **state)
        new_protocol()  # should uvicorn want other arguments, it must fail here and not on a caller

        def accept() -> Any:
            self._accepted += 1
            return new_protocol()

        copy = socket.socket(fileno=os.dup(listener))
        return await self._loop.create_server(accept, sock=copy, ssl=config.ssl, backlog=config.backlog)


def _running_servers() -> set[Any]:
    """uvicorn tells an app nothing of its server, so that is looked for in the task that runs it."""
    frames = (frame for task in asyncio.all_tasks() for frame in frames_of_coroutine(task.get_coro()))
    loops = (each for each in frames if each.f_code.co_qualname == "Server.main_loop")
    return {each.f_locals["self"] for each in loops if each.f_globals["__name__"] == "uvicorn.server"}
