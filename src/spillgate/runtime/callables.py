"""What `Backoff.guard()` does: a carrier for any function, which tells its fate by what it raises."""

import asyncio
import inspect
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NoReturn, TypeVar, cast

from spillgate.backoff.call import Attempt, Errand, LocalRefusal
from spillgate.backoff.places import Address
from spillgate.runtime.caller import NOTHING, Caller, finish
from spillgate.runtime.context import current
from spillgate.runtime.escapes import reply_in
from spillgate.terms import Heard, Reason, Refused, Reply
from spillgate.wire.jobs import luck_of
from spillgate.wire.promise import is_own_error
from spillgate.wire.replies import ACCEPTED

F = TypeVar("F", bound=Callable[..., Any])
Fallback = Callable[[Refused], Any] | None

_SETTLED = "spillgate_settled"  # marks an exception that has had its retries
# By the names of their base classes: Python's own, and those of requests, httpx and the SDKs built on it.
_BROKEN = {"ConnectionError", "NetworkError", "RemoteProtocolError", "APIConnectionError"}
_SILENT = {"TimeoutError", "Timeout", "TimeoutException", "APITimeoutError"}


def _was_retried(error: Exception) -> bool:
    try:
        headers = error.request.headers  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # httpx raises the latter for an error with no request
        headers = {}
    return _SETTLED in vars(error) or headers.get("x-stainless-retry-count", "0") != "0"


class _Carrier:
    """`sleep` is None for an async function. Results are boxed, as a function may return an exception."""

    def __init__(
        self, function: Callable[[], Any], sleep: Callable[[float], object] | None, fallback: Fallback
    ) -> None:
        self._function = function
        self._sleep = sleep
        self._fallback = fallback

    async def _result_of(self, function: Callable[[], Any]) -> list[Any]:
        result = function()
        if self._sleep is None:
            return [await result if inspect.isawaitable(result) else result]
        if inspect.iscoroutine(result):
            result.close()
            raise TypeError(
                "guard() was given a plain function that returns a coroutine; make it `async def`"
            )
        return [result]

    async def send(self, attempt: Attempt, time_left: float) -> list[Any]:
        return await self._result_of(self._function)

    def read(self, answer: list[Any]) -> Reply:
        return ACCEPTED

    def read_error(self, error: Exception) -> Reply:
        kinds = {kind.__name__ for kind in type(error).__mro__}
        if isinstance(error, Refused):
            heard = Heard.NOTHING if error.reason is Reason.EXPIRED else Heard.REFUSED
            retryable = heard is Heard.REFUSED and not error.local
            untouched = not error.midway and is_own_error(error)
            reply = Reply(heard, retryable, untouched, error.retry_after, error.reason)
        elif kinds & (_BROKEN | _SILENT):
            reply = Reply(Heard.FAILED, retryable=not kinds & _SILENT)
        else:
            reply = reply_in(error) or NOTHING
        return replace(reply, retryable=False) if reply.retryable and _was_retried(error) else reply

    async def discard(self, answer: list[Any]) -> None:
        pass

    async def sleep(self, seconds: float) -> None:
        if self._sleep is None:
            await asyncio.sleep(seconds)
        else:
            self._sleep(seconds)

    def refuse(self, local: LocalRefusal) -> NoReturn:
        raise Refused(local.refusal.reason, local.refusal.retry_after, local=True)

    def settle(self, ending: list[Any] | Exception) -> None:
        if isinstance(ending, Exception):
            vars(ending)[_SETTLED] = True

    async def fall_back(self, refused: Refused) -> tuple[list[Any]] | None:
        return None if self._fallback is None else (await self._result_of(partial(self._fallback, refused)),)


def guard_callable(
    function: F,
    caller: Caller,
    sleep: Callable[[float], object],
    address: Address,
    idempotent: bool,
    fallback: Fallback,
) -> F:
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError("guard() cannot decorate a generator; guard the call that opens its stream")
    is_async = any(
        map(inspect.iscoroutinefunction, (function, inspect.unwrap(function), type(function).__call__))
    )
    if not is_async and inspect.iscoroutinefunction(fallback):
        raise TypeError("the fallback of a plain function must be a plain function")

    @wraps(function)
    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        context = current()
        errand = Errand(
            address, idempotent, criticality=context.criticality, tenant=context.tenant, pinned=True
        )
        errand.luck = None if context.job is None else luck_of(context.job, time.time())
        carrier = _Carrier(partial(function, *args, **kwargs), None if is_async else sleep, fallback)
        try:
            return (await caller.run(errand, context, carrier))[0]
        except Refused as refused:
            refused.midway = True  # to a guard further out, it says nothing of that one's own function
            raise

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return finish(guarded_async(*args, **kwargs))

    return cast(F, guarded_async if is_async else guarded)
