"""Makes a decorator, for plain and async functions alike, out of a context manager."""

import inspect
from collections.abc import Callable
from functools import wraps
from typing import Any, TypeVar, cast

F = TypeVar("F", bound=Callable[..., Any])


def decorate(function: F, name: str, manager: Callable[[], Any]) -> F:
    """`manager` makes one for each call, which must work with both `with` and `async with`."""
    if inspect.isgeneratorfunction(function) or inspect.isasyncgenfunction(function):
        raise TypeError(f"{name} cannot decorate a generator; use it as a `with` block inside the generator")

    @wraps(function)
    async def within_async(*args: Any, **kwargs: Any) -> Any:
        async with manager():
            return await function(*args, **kwargs)

    @wraps(function)
    def within(*args: Any, **kwargs: Any) -> Any:
        with manager():
            return function(*args, **kwargs)

    return cast(F, within_async if inspect.iscoroutinefunction(function) else within)
