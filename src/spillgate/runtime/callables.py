"""What `Backoff.guard()` does: a carrier for any function, which tells its fate by what it raises."""

import asyncio
import inspect
from collections.abc import Callable
from functools import partial, wraps
from typing import Any, NoReturn, TypeVar, cast

from spillgate.backoff.call import Attempt, Errand, LocalRefusal
from spillgate.backoff.places import Address
from spillgate.runtime.caller import NOTHING, Caller, finish
from spillgate.runtime.context import current
from spillgate.runtime.escapes import reply_in
from spillgate.terms import Heard, Reason, Refused, Reply
from spillgate.wire.replies import ACCEPTED

F = TypeVar("F", bound=Callable[..., Any])
Fallback = Callable[[Refused], Any] | None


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
        return [await result if self._sleep is None and inspect.isawaitable(result) else result]

    async def send(self, attempt: Attempt, time_left: float) -> list[Any]:
        return await self._result_of(self._function)

    def read(self, answer: list[Any]) -> Reply:
        return ACCEPTED

    def read_error(self, error: Exception) -> Reply:
        if isinstance(error, Refused):
            if error.reason is Reason.EXPIRED:
                return Reply(Heard.NOTHING, reason=error.reason)
            return Reply(Heard.REFUSED, not error.settled, True, error.retry_after, error.reason)
        if isinstance(error, ConnectionError | TimeoutError):
            return Reply(Heard.FAILED, retryable=isinstance(error, ConnectionError))
        return reply_in(error) or NOTHING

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
        if isinstance(ending, Refused):
            ending.settled = True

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
    is_async = any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))
    if not is_async and inspect.iscoroutinefunction(fallback):
        raise TypeError("the fallback of a plain function must be a plain function")

    @wraps(function)
    async def guarded_async(*args: Any, **kwargs: Any) -> Any:
        context = current()
        errand = Errand(
            address, idempotent, criticality=context.criticality, tenant=context.tenant, pinned=True
        )
        carrier = _Carrier(partial(function, *args, **kwargs), None if is_async else sleep, fallback)
        return (await caller.run(errand, context, carrier))[0]

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return finish(guarded_async(*args, **kwargs))

    return cast(F, guarded_async if is_async else guarded)
