"""Keeps refusals back for a moment. A caller that retries at once can then only do so that often."""

import asyncio

from spillgate.terms import Refusal

MOST_HELD = 1000  # further refusals go out at once
LONGEST_HOLD = 10.0  # seconds


class Holding:
    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._held = 0

    async def keep(self, refusal: Refusal, time_left: float) -> Refusal:
        """Returns the refusal with what is left of its hint. Half of the caller's time stays its own."""
        if refusal.retry_after is None or self._held >= MOST_HELD:
            return refusal
        seconds = max(0.0, min(self._seconds, time_left / 2))
        self._held += 1
        try:
            await asyncio.sleep(seconds)
        finally:
            self._held -= 1
        return Refusal(refusal.reason, max(refusal.retry_after / 4, refusal.retry_after - seconds))
