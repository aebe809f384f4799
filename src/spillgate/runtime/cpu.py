"""Measures each request's CPU time, in its tasks and its worker threads. Only a CPU quota turns this on.

Each thread keeps a mark of its own CPU clock. At the end of a task's step or of a pooled call, and where a
request begins or ends, the time since the mark is billed to the request whose context is current. Python has
no hook for these, so this sets the loop's task factory and wraps the two usual ways into a thread pool.
"""

import asyncio
import sys
import threading
from collections.abc import Callable, Coroutine, Generator
from concurrent.futures import ThreadPoolExecutor
from functools import partial, wraps
from time import thread_time
from typing import Any
from weakref import WeakSet

from spillgate.runtime.stacks import running_loop

Bill = Callable[[float], None]


class _Marks(threading.local):
    mark: float | None = None
    running = False


class Meter:
    """`payer` finds whom to bill for the code that is running."""

    def __init__(self, payer: Callable[[], Bill | None]) -> None:
        self._payer = payer
        self._thread = _Marks()
        self._loops: WeakSet[asyncio.AbstractEventLoop] = WeakSet()
        self._wrapped: set[str] = set()

    def bill_elapsed(self, bill: Bill | None) -> None:
        """Bill the time since this thread's mark, and set the mark anew."""
        mark = self._thread.mark
        now = self._thread.mark = thread_time()
        if bill is not None and mark is not None:
            bill(now - mark)

    def run(self, bill: Bill | None, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call `function` and bill its CPU time: to `bill`, or else to the request current at its end."""
        thread, now = self._thread, thread_time()
        # An eager task takes its first step inside a step of its parent. The parent's unbilled time is set
        # aside here, and restored afterwards.
        unbilled = now - thread.mark if thread.running and thread.mark is not None else None
        thread.mark, thread.running = now, True
        try:
            return function(*args, **kwargs)
        finally:
            self.bill_elapsed(bill or self._payer())
            thread.running = unbilled is not None
            thread.mark = None if unbilled is None else thread_time() - unbilled

    def install(self) -> None:
        loop = running_loop()
        if loop is not None and loop not in self._loops:
            self._loops.add(loop)
            loop.set_task_factory(self._task_factory(loop.get_task_factory()))
        if "futures" not in self._wrapped:
            self._wrapped.add("futures")
            self._wrap_executors()
        if "anyio" not in self._wrapped and (to_thread := sys.modules.get("anyio.to_thread")):
            self._wrapped.add("anyio")
            self._wrap_anyio(to_thread)

    def _task_factory(self, factory: Any) -> Any:
        # anyio's task groups break if their tasks start eagerly. To avoid that, anyio spots an eager factory
        # by its code and calls the constructor inside it, so ours must be such a factory too.
        if sys.version_info >= (3, 12):
            if getattr(factory, "__code__", None) is asyncio.eager_task_factory.__code__:
                new = factory.__closure__[0].cell_contents
                return asyncio.create_eager_task_factory(lambda coro, **more: new(self._timed(coro), **more))
        return partial(self._new_task, factory)

    def _new_task(self, factory: Any, loop: Any, coroutine: Any, **options: Any) -> Any:
        steps = self._timed(coroutine)
        return factory(loop, steps, **options) if factory else asyncio.Task(steps, loop=loop, **options)

    def _timed(self, coroutine: Any) -> Any:
        return _Steps(self, coroutine) if asyncio.iscoroutine(coroutine) else coroutine

    def _metered(self, function: Callable[..., Any]) -> Callable[..., Any]:
        bill = self._payer()
        return function if bill is None else partial(self.run, bill, function)

    def _wrap_executors(self) -> None:
        submit: Any = ThreadPoolExecutor.submit

        @wraps(submit)
        def metered_submit(executor: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
            return submit(executor, self._metered(function), *args, **kwargs)

        ThreadPoolExecutor.submit = metered_submit  # type: ignore[method-assign]

    def _wrap_anyio(self, to_thread: Any) -> None:
        run_sync = to_thread.run_sync

        @wraps(run_sync)
        async def metered_run_sync(func: Any, *args: Any, **options: Any) -> Any:
            return await run_sync(self._metered(func), *args, **options)

        to_thread.run_sync = metered_run_sync


class _Steps(Coroutine[Any, Any, Any]):
    """A task's coroutine, with each of its steps timed."""

    __slots__ = ("_inner", "_meter")

    def __init__(self, meter: Meter, inner: Any) -> None:
        self._meter = meter
        self._inner = inner

    def send(self, value: Any) -> Any:
        return self._meter.run(None, self._inner.send, value)

    def throw(self, *error: Any) -> Any:
        return self._meter.run(None, self._inner.throw, *error)

    def close(self) -> None:
        self._inner.close()

    def __await__(self) -> Generator[Any, Any, Any]:
        return self._inner.__await__()  # type: ignore[no-any-return]

    def __getattr__(self, name: str) -> Any:
        return getattr(self._inner, name)
