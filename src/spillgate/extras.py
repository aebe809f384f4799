"""Turns a missing library into one line that says what to install."""

from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f'{error.name} is not installed; run: pip install "spillgate[{extra}]"'
        raise ModuleNotFoundError(advice, name=error.name) from None
