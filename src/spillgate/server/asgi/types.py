"""ASGI's shapes, spelled as Starlette spells them."""

from collections.abc import Awaitable, Callable, MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]
Message = MutableMapping[str, Any]
Receive = Callable[[], Awaitable[Message]]
Send = Callable[[Message], Awaitable[None]]
App = Callable[[Any, Any, Any], Awaitable[None]]  # each framework has its own types for the three


def header(scope: Scope, name: bytes) -> bytes | None:
    for key, value in scope["headers"]:
        if key.lower() == name:
            return bytes(value)
    return None


def last_header(scope: Scope, name: bytes) -> bytes | None:
    """A gateway that adds its value puts it after any that the caller sent."""
    return next(
        (bytes(value) for key, value in reversed(list(scope["headers"])) if key.lower() == name), None
    )


def user_in(scope: Scope) -> object:
    """The name of the user whom Starlette's AuthenticationMiddleware, or one like it, has found."""
    if "user" not in scope:
        raise LookupError("no user is known yet; add the authentication middleware after ShedMiddleware")
    if not (user := scope["user"]).is_authenticated:
        return None
    try:
        return user.identity
    except (NotImplementedError, AttributeError):  # many define only a name
        return user.display_name


def expects_continue(scope: Scope) -> bool:
    value = header(scope, b"expect")
    return value is not None and value.strip().lower() == b"100-continue"


def has_body(scope: Scope) -> bool:
    length = header(scope, b"content-length") or b"0"
    return length.strip() != b"0" or header(scope, b"transfer-encoding") is not None
