"""Accepts several connections on each turn of the loop, for as long as they come in crowds.

uvloop accepts one connection a turn for each listening socket. When work that uses the CPU makes the turns
long, callers pile up in the kernel's queue, where nothing can refuse them. Copies of the socket drain it
sooner. Each costs a failed `accept` whenever a caller comes alone, so they are closed again afterwards.
"""

import asyncio
import os
import socket
from functools import partial
from math import inf
from typing import Any

from uvicorn import Config, Server

from spillgate.runtime.pacer import Pacer
from spillgate.system.log import logger

FEWEST, MOST = 8, 128  # listeners for each socket, counting the original; doubled while callers pile up
REVIEW = 0.2  # seconds between reviews of how many copies are needed
KEPT = 25  # reviews with no use for the copies, after which they are closed


class Listeners:
    def __init__(self, config: Config, loop: asyncio.AbstractEventLoop) -> None:
        self._config = config
        self._loop = loop
        self._reviews_left = 0
        self._task: asyncio.Task[None] | None = None
        self._possible = type(loop).__module__ == "uvloop"  # asyncio's own loop accepts all that wait

    def widen(self, pacer: Pacer) -> None:
        self._reviews_left = KEPT
        if self._task is None and self._possible:
            self._task = self._loop.create_task(self._keep_copies(pacer))

    async def _keep_copies(self, pacer: Pacer) -> None:
        if (server := _server_of(self._config)) is None:
            return
        copies: list[asyncio.Server] = []
        listeners = [each for open_one in server.servers for each in open_one.sockets or ()]
        originals, count, wanted = list(server.servers), 1, FEWEST
        try:
            while self._reviews_left and all(each.is_serving() for each in originals):
                for listener in listeners * (wanted - count):
                    copies.append(await _copy(server, listener.fileno()))
                    server.servers.append(copies[-1])  # which it closes when it stops
                pacer.most_accepted = count = wanted
                self._reviews_left -= 1
                await asyncio.sleep(REVIEW)
                wanted = min(MOST, 2 * count) if pacer.found_backlog(REVIEW / 2) else count
            self._task = None
        except OSError as error:
            logger.warning("the door could not copy the listening socket: %s", error)
        finally:
            pacer.most_accepted = inf
            server.servers = [each for each in server.servers if each not in copies]
            for each in copies:
                each.close()


async def _copy(server: Server, listener: int) -> asyncio.Server:
    loop, config = asyncio.get_running_loop(), server.config
    protocol: Any = config.http_protocol_class
    factory = partial(
        protocol, config=config, server_state=server.server_state, app_state=server.lifespan.state
    )
    copy = socket.socket(fileno=os.dup(listener))
    return await loop.create_server(factory, sock=copy, ssl=config.ssl, backlog=config.backlog)


def _server_of(config: Config) -> Server | None:
    """uvicorn tells a connection nothing of its server, so it is looked for in the task that runs it."""
    for task in asyncio.all_tasks():
        step: Any = task.get_coro()
        while (frame := getattr(step, "cr_frame", None)) is not None:
            if frame.f_globals.get("__name__") == Server.__module__:
                server = frame.f_locals.get("self")
                if isinstance(server, Server) and server.config is config:
                    return server
            step = step.cr_await
    return None
