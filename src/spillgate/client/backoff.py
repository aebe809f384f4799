"""`Backoff`: how calls retry. Its `guard()` does that for any function, going by what the function raises."""

import inspect
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial, wraps
from math import inf
from typing import Any, NoReturn, TypeVar, cast

from spillgate.backoff.call import Attempt, CallSpec, LocalRefusal, RetryRules
from spillgate.backoff.destinations import Address, Destinations
from spillgate.client.caller import NOTHING, Caller, Sender, finish
from spillgate.config.checks import is_count, is_number, require
from spillgate.runtime.context import current
from spillgate.runtime.refused_calls import reply_in
from spillgate.terms import Heard, Reason, Refused, Reply
from spillgate.wire.jobs import luck_of
from spillgate.wire.promise import is_own_error
from spillgate.wire.replies import ACCEPTED

Fallback = Callable[[Refused], Any] | None

_SETTLED = "spillgate_settled"  # marks an exception that has had its retries
# Connection errors and timeouts, by class name: those of Python, requests, httpx and SDKs built on httpx.
_BROKEN = {"ConnectionError", "NetworkError", "RemoteProtocolError", "APIConnectionError"}
_SILENT = {"TimeoutError", "Timeout", "TimeoutException", "APITimeoutError"}

F = TypeVar("F", bound=Callable[..., Any])


def _was_retried(error: Exception) -> bool:
    try:
        headers = error.request.headers  # type: ignore[attr-defined]
    except (AttributeError, RuntimeError):  # httpx raises the latter for an error with no request
        headers = {}
    return _SETTLED in vars(error) or headers.get("x-stainless-retry-count", "0") != "0"


class _Sender(Sender[list[Any]]):
    """Sends a call by calling a guarded function. `sleep` is None if that function is async.

    Each result is wrapped in a list, since a function may return an exception as its value.
    """

    def __init__(
        self, function: Callable[[], Any], sleep: Callable[[float], object] | None, fallback: Fallback
    ) -> None:
        self._function = function
        self.blocking_sleep = sleep
        self._fallback = fallback

    async def _result_of(self, function: Callable[[], Any]) -> list[Any]:
        result = function()
        if self.blocking_sleep is None:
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

    def refuse(self, local: LocalRefusal) -> NoReturn:
        raise Refused(local.refusal.reason, local.refusal.retry_after, local=True)

    def forbid_retries(self, ending: list[Any] | Exception) -> None:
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
        spec = CallSpec(
            address, idempotent, criticality=context.criticality, tenant=context.tenant, pinned=True
        )
        spec.luck = None if context.job is None else luck_of(context.job, time.time())
        sender = _Sender(partial(function, *args, **kwargs), None if is_async else sleep, fallback)
        try:
            return (await caller.run(spec, context, sender))[0]
        except Refused as refused:
            refused.midway = True  # an outer guard must not take this to mean that its function did nothing
            raise

    @wraps(function)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return finish(guarded_async(*args, **kwargs))

    return cast(F, guarded_async if is_async else guarded)


class Backoff:
    """How calls retry, and what has been learned of their destinations. Clients may share one.

    Args:
        attempts: The most tries for one call; going on to an equivalent endpoint does not count.
        max_wait: The most seconds that one call waits between its attempts, in all.
        endpoints: Base URLs that are equivalent, or several lists of them. All get the call's credentials.
        shared: Base URLs or names of upstreams whose refusals lower the limit of the work that calls them.
        safe_on_429: Base URLs at which a 429 means that no work began, so that a POST may be resent.
        clock: Monotonic seconds.
        sleep: How a blocking call waits.
    """

    def __init__(
        self,
        *,
        attempts: int = 4,
        max_wait: float = 30.0,
        endpoints: Sequence[str] | Sequence[Sequence[str]] = (),
        shared: Sequence[str] = (),
        safe_on_429: Sequence[str] = (),
        clock: Callable[[], float] = time.monotonic,
        sleep: Callable[[float], object] = time.sleep,
    ) -> None:
        require(is_count(attempts), "attempts", "a whole number from 1 up", attempts)
        require(is_number(max_wait, 0) and max_wait < inf, "max_wait", "seconds from 0 up", max_wait)
        require(callable(clock), "clock", "a function that returns seconds", clock)
        require(callable(sleep), "sleep", "a function of seconds", sleep)
        require(isinstance(endpoints, list | tuple), "endpoints", "a list of base URLs", endpoints)
        nested = not any(isinstance(each, str) for each in endpoints)
        destinations = Destinations(
            [_addresses("endpoints", group) for group in (endpoints if nested else [endpoints])],
            _addresses("shared", shared, names=True),
            _addresses("safe_on_429", safe_on_429),
        )
        self.sleep = sleep
        self.caller = Caller(RetryRules(attempts, max_wait, destinations), clock)

    def __getstate__(self) -> tuple[Any, ...]:
        """A copy has the same options, and starts with nothing learned."""
        return self.sleep, self.caller.rules, self.caller.clock

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.sleep, self.caller = state[0], Caller(*state[1:])

    def guard(
        self,
        destination: str,
        *,
        idempotent: bool = False,
        fallback: Callable[[Refused], Any] | None = None,
    ) -> Callable[[F], F]:
        """A decorator for any function, plain or async, that calls `destination`.

        By raising `Refused` itself, the function says that it did nothing and may be called again.

        Args:
            idempotent: It may also be called again after a `ConnectionError`, or an SDK's HTTP error.
            fallback: Given the `Refused` that ends a call, it returns the result to use in its place.
        """
        require(isinstance(destination, str), "destination", 'a name, as in guard("search")', destination)
        require(isinstance(idempotent, bool), "idempotent", "True or False", idempotent)
        require(fallback is None or callable(fallback), "fallback", "a function", fallback)
        address = Address.parse(destination)
        return lambda function: guard_callable(
            function, self.caller, self.sleep, address, idempotent, fallback
        )


def _addresses(option: str, texts: Any, *, names: bool = False) -> list[Address]:
    require(isinstance(texts, list | tuple), option, "a list of base URLs", texts)
    allowed = 'base URLs such as "https://api.example.com/v1", with no user or query'
    addresses = []
    for text in texts:
        require(isinstance(text, str) and (names or "://" in text), option, allowed, text)
        require("@" not in text, option, allowed, text.rpartition("@")[2])  # a password stays out of logs
        require("?" not in text and not text.endswith("://"), option, allowed, text.partition("?")[0])
        try:
            addresses.append(Address.parse(text))
        except ValueError as error:
            raise ValueError(f"{option} must be {allowed}, got {text!r}: {error}") from None
        if "://" not in text:  # a bare name may be a host's, so match its URLs too
            addresses += [Address(f"{scheme}://{text.lower()}") for scheme in ("https", "http")]
    return list(dict.fromkeys(addresses))
