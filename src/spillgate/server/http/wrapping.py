"""Looks through middleware, to the apps that it wraps."""

from collections.abc import Iterator
from typing import Any

DEEPEST = 32


def layers_of(app: object) -> Iterator[Any]:
    """The app, and each one inside it."""
    for _ in range(DEEPEST):
        if app is None:
            return
        yield app
        app = getattr(app, "app", None) or getattr(app, "application", None)
