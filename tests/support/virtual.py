"""An event loop in virtual time: when nothing is ready, its clock jumps to the next timer."""

import asyncio
import functools
import selectors

TIME_LIMIT = 7200.0  # virtual seconds


class JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        # The loop's own socket only wakes it for other threads, which is needless while it has work.
        events = [] if timeout == 0 and len(self._fd_to_key) == 1 else super().select(0)
        if not events:
            assert timeout is not None and self.now < TIME_LIMIT, "the test waits for ever"
            self.now += timeout
        return events


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self.selector = JumpingSelector()
        super().__init__(self.selector)

    def time(self):
        return self.selector.now


def now():
    """The running loop's time: a clock for `Shedder`."""
    return asyncio.get_running_loop().time()


def burn(seconds):
    """Let time pass without yielding, as a handler's use of the CPU does."""
    asyncio.get_running_loop().selector.now += seconds


async def settle():
    """Let everything that is ready run to its next real wait."""
    await asyncio.sleep(1e-6)


def virtual(test):
    """Run an async test on a new virtual loop. An error in any callback fails it."""

    @functools.wraps(test)
    def run(*args, **kwargs):
        errors = []
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            runner.get_loop().set_exception_handler(lambda loop, context: errors.append(context))
            runner.run(test(*args, **kwargs))
        assert not errors

    return run
