from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest

from spillgate import Shedder
from tests.support.servers import Work
from tests.support.waiting import eventually


class Rig:
    def __init__(self, stack, kind, max_wait=0, **options):
        self.shedder = Shedder(limit=1, max_wait=max_wait)
        self.work = Work(self.shedder)
        self.server = kind(stack, self.work, **options)
        self.call = self.server.call
        self.callers = stack.enter_context(ThreadPoolExecutor(8))
        stack.callback(self.work.release.release, 10)

    def fill(self):
        """Returns the future of the call that holds the slot."""
        held = self.callers.submit(self.call, "hold")
        eventually(lambda: "hold" in self.work.begun)
        return held

    def empties(self):
        return eventually(lambda: self.shedder.snapshot().in_flight + self.shedder.snapshot().stalled == 0)


@pytest.fixture
def rig():
    with ExitStack() as stack:
        yield lambda kind, **options: Rig(stack, kind, **options)
