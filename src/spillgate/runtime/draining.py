"""Waiting for admitted work to finish, and doing so on SIGTERM before the server stops."""

import asyncio
import signal
import threading
import time
from contextlib import suppress
from math import inf
from types import FrameType
from typing import Any

from spillgate.config.checks import is_number, require
from spillgate.runtime.driver import Driver
from spillgate.runtime.stacks import running_loop
from spillgate.system.log import logger
from spillgate.system.workers import port_stays_open

POLL = 0.05  # seconds
# Seconds within which a repeated SIGTERM is ignored. A signal to a whole process group reaches a worker
# twice: directly, and again through its supervisor.
ECHO = 2.0


async def until_idle(driver: Driver, timeout: float) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while driver.busy():
                await asyncio.sleep(POLL)
    driver.waited_to_drain = driver.busy()
    return not driver.waited_to_drain


def _stop_listening(server: Any) -> bool:
    """The first steps of uvicorn's own shutdown. False under another server, which can only refuse.

    A proxy takes a closed port as a reason to try another node, but passes a refusal on to its caller.
    """
    if not type(server).__module__.startswith("uvicorn"):
        return False
    for listener in server.servers:
        listener.close()
    for connection in list(server.server_state.connections):
        connection.shutdown()  # now if it is idle, and otherwise after its answer
    return True


def drain_on_sigterm(driver: Driver, delay: float, timeout: float) -> None:
    """On SIGTERM, fail readiness at once, keep admitting for `delay` seconds, and then drain.

    The server's own handler runs once the work is done, or at a second signal.
    """
    for name, seconds in (("delay", delay), ("timeout", timeout)):
        require(is_number(seconds, 0) and seconds < inf, name, "seconds from 0 up", seconds)
    if (loop := running_loop()) is None:
        raise RuntimeError("drain_on_sigterm() needs the server's event loop; call it in the app's lifespan")
    if threading.current_thread() is not threading.main_thread():  # as under a test client
        logger.warning("SIGTERM will not drain this app, as only the main thread can handle signals")
        return
    servers_handler = signal.getsignal(signal.SIGTERM)
    tasks: list[asyncio.Task[None]] = []
    first_signal = inf

    def pass_on() -> None:
        signal.signal(signal.SIGTERM, servers_handler)
        if callable(servers_handler):
            servers_handler(signal.SIGTERM, None)
        else:
            signal.raise_signal(signal.SIGTERM)

    async def finish() -> None:
        await asyncio.sleep(delay)
        # If a supervisor keeps the port open, closing our listener would leave callers hanging. Such a worker
        # goes on admitting, unless it runs tasks that outlive their requests.
        if driver.runs_tasks or not port_stays_open():
            if not driver.runs_tasks and _stop_listening(getattr(servers_handler, "__self__", None)):
                await asyncio.sleep(2 * POLL)  # let in the requests that the server has already read
            driver.draining = True
        await until_idle(driver, timeout)
        pass_on()

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal first_signal
        if first_signal == inf:
            first_signal, driver.leaving = time.monotonic(), True
            loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(finish())))
        elif time.monotonic() - first_signal > ECHO:
            pass_on()

    signal.signal(signal.SIGTERM, on_signal)
