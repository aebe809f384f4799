"""A thread pool whose work keeps the criticality, job and deadline of the code that submits it."""

from collections.abc import Callable
from concurrent import futures
from contextvars import copy_context
from functools import partial
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
T = TypeVar("T")


class ThreadPoolExecutor(futures.ThreadPoolExecutor):
    """The standard one loses context variables, which `asyncio.to_thread` and anyio's threads keep."""

    def submit(self, fn: Callable[P, T], /, *args: P.args, **kwargs: P.kwargs) -> futures.Future[T]:
        return super().submit(copy_context().run, partial(fn, *args, **kwargs))
