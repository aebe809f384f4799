"""Waiting for admitted work to finish, and doing so on SIGTERM before the server stops."""

import asyncio
import signal
from types import FrameType

from spillgate.runtime.driver import Driver

POLL = 0.05  # seconds


async def until_idle(driver: Driver, timeout: float) -> bool:
    for _ in range(round(timeout / POLL)):
        if not driver.call(driver.gate.busy):
            return True
        await asyncio.sleep(POLL)
    return not driver.call(driver.gate.busy)


def drain_on_sigterm(driver: Driver, delay: float, timeout: float) -> None:
    """The server's own handler runs once the work is done, or at a second signal."""
    loop, servers = asyncio.get_running_loop(), signal.getsignal(signal.SIGTERM)
    tasks: list[asyncio.Task[None]] = []

    def pass_on() -> None:
        if callable(servers):
            servers(signal.SIGTERM, None)
        else:
            signal.raise_signal(signal.SIGTERM)

    async def finish() -> None:
        await asyncio.sleep(delay)
        await until_idle(driver, timeout)
        pass_on()

    def on_signal(number: int, frame: FrameType | None) -> None:
        signal.signal(signal.SIGTERM, servers)
        driver.gate.draining = True
        loop.call_soon_threadsafe(lambda: tasks.append(loop.create_task(finish())))

    signal.signal(signal.SIGTERM, on_signal)
