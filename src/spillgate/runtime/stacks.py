"""Reads from a stack whether its task or thread waits in a known queue. It patches and imports no library.

A library that is unknown, or whose functions have been renamed, matches no entry of `KNOWN`. All use of
asyncio's private parts is here.
"""

import asyncio
import concurrent.futures
import gc
from collections.abc import Hashable, Iterator, Sequence
from contextvars import Context
from functools import partial
from itertools import pairwise
from os.path import basename
from types import AsyncGeneratorType, CoroutineType, FrameType, GeneratorType
from typing import Any, NamedTuple

from spillgate.admission.limit.sight import EVENT

running_loop = asyncio._get_running_loop  # None off a loop, where the public function raises, which is slow


class Known(NamedTuple):
    kind: str  # what is waited for, in the log's words
    package: str
    function: str  # the qualified name of a function that is on a waiter's stack
    calling: str | None = None  # what `function` must be calling, if it does more than wait
    queue: str = "self"  # the local variable that tells one such queue from another


# A waiter is matched with the outermost of its frames that has a line here.
KNOWN = (
    Known("a semaphore", "asyncio", "Semaphore.acquire"),
    Known("a semaphore", "anyio", "Semaphore.acquire"),
    Known("a semaphore", "threading", "Semaphore.acquire"),
    Known(EVENT, "asyncio", "Event.wait"),
    Known("a capacity limiter", "anyio", "CapacityLimiter.acquire_on_behalf_of"),
    Known(
        "a thread",
        "anyio",
        "AsyncIOBackend.run_sync_in_worker_thread",
        "CapacityLimiter.acquire_on_behalf_of",
        "limiter",
    ),
    Known(
        "a thread",
        "anyio",
        "AsyncIOBackend.run_sync_in_worker_thread",
        "CapacityLimiter.__aenter__",
        "limiter",
    ),
    Known("a thread", "asyncio", "to_thread", queue="loop"),
    Known("a SQLAlchemy pool", "sqlalchemy", "QueuePool._do_get", "Queue.get"),
    Known("a SQLAlchemy pool", "sqlalchemy", "QueuePool._do_get", "AsyncAdaptedQueue.get"),
    Known("an asyncpg pool", "asyncpg", "Pool._acquire.<locals>._acquire_impl", "Queue.get"),
    Known("a psycopg pool", "psycopg_pool", "ConnectionPool._getconn_unchecked", "WaitingClient.wait"),
    Known("a psycopg pool", "psycopg_pool", "AsyncConnectionPool._getconn_unchecked", "WaitingClient.wait"),
    Known("an httpx pool", "httpcore", "ConnectionPool.handle_request", "PoolRequest.wait_for_connection"),
    Known(
        "an httpx pool",
        "httpcore",
        "AsyncConnectionPool.handle_async_request",
        "AsyncPoolRequest.wait_for_connection",
    ),
    Known("an aiohttp pool", "aiohttp", "BaseConnector._wait_for_available_connection"),
    Known("a FastA2A worker", "fasta2a", "InMemoryBroker.run_task"),
)
_FUNCTIONS = {known.function for known in KNOWN}
_LIBRARY_FOLDERS = (asyncio.__file__.rpartition("asyncio")[0], __file__.rpartition("runtime")[0], "<")


class Wait(NamedTuple):
    key: Hashable  # the same for all who wait for one object
    kind: str
    place: str | None  # the innermost line of the service's own code
    lasts: bool = True  # whether the wait holds for as long as the task is blocked on the same future


def wait_of_task(task: asyncio.Task[Any], future: asyncio.Future[Any]) -> Wait | None:
    """The known queue in which a task waits, or None. `future` is what the task is blocked on."""
    frames = list(frames_of_coroutine(task.get_coro()))
    if (wait := _match(frames)) is None:
        return None
    if frames[-1].f_code.co_qualname == "to_thread":
        return None if _has_its_thread(future) else wait._replace(lasts=False)
    return wait if wait.kind != EVENT or _is_a_poll(frames) else None


def _is_a_poll(frames: Sequence[FrameType]) -> bool:
    """Whether a wait on an `Event` is a long poll: it has several waiters, in the service's own code.

    Libraries wait on events too, for a socket or for shutdown, and those waits are not queues.
    """
    callers = [
        each for each in frames if not each.f_globals.get("__name__", "").startswith(("asyncio", "anyio"))
    ]
    is_shared = len(getattr(frames[-1].f_locals.get("self"), "_waiters", ())) > 1
    return is_shared and (not callers or _own_line(callers[-1:]) is not None)


def wait_of_thread(innermost: FrameType) -> Wait | None:
    return _match(_frames_up_to(innermost))


def blocked_on(task: asyncio.Task[Any]) -> asyncio.Future[Any] | None:
    """The future that a task waits for. None if the task is running, or about to."""
    future: asyncio.Future[Any] | None = getattr(task, "_fut_waiter", None)
    return None if future is None or future.done() else future


def context_of_task(task: asyncio.Task[Any], future: asyncio.Future[Any]) -> Context | None:
    if (get_context := getattr(task, "get_context", None)) is not None:
        return get_context()  # type: ignore[no-any-return]
    # Python 3.11 has it only beside the callback that will wake the task.
    return next(
        (context for call, context in _callbacks(future) if getattr(call, "__self__", None) is task), None
    )


def context_of_thread(innermost: FrameType) -> Context | None:
    """The context of the job that a thread of anyio's pool, or of `to_thread`, is running."""
    for frame in _frames_up_to(innermost):
        name, found = frame.f_code.co_qualname, None
        if name in ("WorkerThread.run", "WorkerThread._run_job"):
            found = frame.f_locals.get("context")
        elif name in ("_WorkItem.run", "WorkerContext.run"):  # the latter from Python 3.14 on
            job = frame.f_locals.get("fn") or getattr(frame.f_locals.get("self"), "fn", None)
            found = getattr(job.func, "__self__", None) if isinstance(job, partial) else None
        if isinstance(found, Context):
            return found
    return None


def _match(frames: Sequence[FrameType]) -> Wait | None:
    names = [frame.f_code.co_qualname for frame in frames]
    for depth, (name, inner) in enumerate(pairwise([*names, ""])) if _FUNCTIONS.intersection(names) else ():
        for known in KNOWN if name in _FUNCTIONS else ():
            module = frames[depth].f_globals.get("__name__", "")
            if known.function == name and known.calling in (None, inner) and module.startswith(known.package):
                queue = frames[depth].f_locals.get(known.queue)
                return Wait((known.kind, id(queue)), known.kind, _own_line(frames[:depth]))
    return None


def _own_line(frames: Sequence[FrameType]) -> str | None:
    for frame in reversed(frames):
        file = frame.f_code.co_filename
        if not (file.startswith(_LIBRARY_FOLDERS) or "-packages" in file):
            return f"{basename(file)}:{frame.f_lineno}"  # noqa: PTH119 (a `Path` would cost more than the rest)
    return None


def _frames_up_to(innermost: FrameType | None) -> list[FrameType]:
    frames = []
    while innermost is not None:
        frames.append(innermost)
        innermost = innermost.f_back
    return frames[::-1]


def frames_of_coroutine(awaited: Any) -> Iterator[FrameType]:
    """Outermost first."""
    while awaited is not None:
        if type(awaited) is CoroutineType:
            frame, awaited = awaited.cr_frame, awaited.cr_await
        elif type(awaited) is AsyncGeneratorType:
            frame, awaited = awaited.ag_frame, awaited.ag_await
        elif type(awaited) is GeneratorType:
            frame, awaited = awaited.gi_frame, awaited.gi_yieldfrom
        else:  # what `anext()` and `__await__()` return has no attribute for the generator that it drives
            inside = (each for each in gc.get_referents(awaited) if type(each) in _DRIVEN)
            frame, awaited = None, next(inside, None) if type(awaited).__name__ in _WRAPPERS else None
        if frame is not None:
            yield frame
            if frame.f_code.co_name == "greenlet_spawn":  # SQLAlchemy runs its blocking code in a greenlet
                yield from _frames_up_to(getattr(frame.f_locals.get("context"), "gr_frame", None))


_DRIVEN = CoroutineType, AsyncGeneratorType
_WRAPPERS = "async_generator_asend", "async_generator_athrow", "coroutine_wrapper"


def _callbacks(future: asyncio.Future[Any]) -> Sequence[tuple[Any, Context]]:
    return getattr(future, "_callbacks", None) or ()


def _has_its_thread(future: asyncio.Future[Any]) -> bool:
    """Whether a `to_thread` job has begun. The stack does not show that, but the executor's future does."""
    cells = (cell for call, _ in _callbacks(future) for cell in getattr(call, "__closure__", None) or ())
    jobs = (cell.cell_contents for cell in cells if isinstance(cell.cell_contents, concurrent.futures.Future))
    return all(job.running() or job.done() for job in jobs)
