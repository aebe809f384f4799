"""What a scope's headers say."""

from collections.abc import MutableMapping
from typing import Any

Scope = MutableMapping[str, Any]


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


def expects_continue(scope: Scope) -> bool:
    value = header(scope, b"expect")
    return value is not None and value.strip().lower() == b"100-continue"


def has_body(scope: Scope) -> bool:
    length = header(scope, b"content-length") or b"0"
    return length.strip() != b"0" or header(scope, b"transfer-encoding") is not None
