"""Waiting for admitted work to finish, and doing so on SIGTERM before the server stops."""

import asyncio
import signal
import threading
import time
from contextlib import suppress
from math import inf
from types import FrameType

from spillgate.config.checks import is_number, require
from spillgate.runtime.driver import Driver
from spillgate.runtime.stacks import running_loop
from spillgate.system import uvicorn_server
from spillgate.system.log import logger
from spillgate.system.tasks import in_background
from spillgate.system.workers import port_stays_open

POLL = 0.05  # seconds
# Seconds within which a repeated SIGTERM is ignored. A signal to a whole process group reaches a worker
# twice: directly, and again through its supervisor.
ECHO = 2.0
LINGER = 3.0  # seconds for which subscriptions stay open once the other work has ended


async def until_idle(driver: Driver, timeout: float | None) -> bool:
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            while driver.busy() and not uvicorn_server.is_forced_to_exit():
                await asyncio.sleep(POLL)
    driver.waited_to_drain = driver.busy()
    return not driver.waited_to_drain


async def _wind_up(driver: Driver, timeout: float | None) -> None:
    """Wait for the work, and then end the subscriptions, which would never end by themselves."""
    with suppress(TimeoutError):
        async with asyncio.timeout(timeout):
            await until_idle(driver, None)
            if driver.has_subscriptions():
                await asyncio.sleep(LINGER)
    driver.waited_to_drain = driver.busy()
    await asyncio.gather(*(each.end() for each in list(driver.subscriptions)))


def drain_on_sigterm(driver: Driver, delay: float, timeout: float | None) -> None:
    """On SIGTERM, fail readiness at once, keep admitting for `delay` seconds, and then drain.

    The server's own handler runs once the work is done, or at a second signal.
    """
    for name, seconds in (("delay", delay), ("timeout", timeout or 0)):
        require(is_number(seconds, 0) and seconds < inf, name, "seconds from 0 up", seconds)
    if (loop := running_loop()) is None:
        raise RuntimeError("drain_on_sigterm() needs the server's event loop; call it in the app's lifespan")
    if threading.current_thread() is not threading.main_thread():  # as under a test client
        logger.warning("SIGTERM will not drain this app, as only the main thread can handle signals")
        return
    servers_handler = signal.getsignal(signal.SIGTERM)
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
            if not driver.runs_tasks and uvicorn_server.stop_listening(servers_handler):
                await asyncio.sleep(2 * POLL)  # let in the requests that the server has already read
            driver.draining = True
        await _wind_up(driver, timeout)
        pass_on()

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal first_signal
        if first_signal == inf:
            first_signal, driver.leaving = time.monotonic(), True
            loop.call_soon_threadsafe(in_background, finish())
        elif time.monotonic() - first_signal > ECHO:
            pass_on()

    signal.signal(signal.SIGTERM, on_signal)
