"""The public face of the caller's core."""

import time
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, TypeVar

from spillgate.backoff.call import Rules
from spillgate.backoff.places import Address, Places
from spillgate.runtime.callables import guard_callable
from spillgate.runtime.caller import Caller
from spillgate.runtime.checks import is_count, is_number, require
from spillgate.terms import Refused

F = TypeVar("F", bound=Callable[..., Any])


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
        places = Places(
            [_addresses("endpoints", group) for group in (endpoints if nested else [endpoints])],
            _addresses("shared", shared, names=True),
            _addresses("safe_on_429", safe_on_429),
        )
        self.sleep = sleep
        self.caller = Caller(Rules(attempts, max_wait, places), clock)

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
        if "://" not in text:  # it may well be a host's name
            addresses += [Address(f"{scheme}://{text.lower()}") for scheme in ("https", "http")]
    return list(dict.fromkeys(addresses))
