"""Turns a missing library into one line that says what to install."""

from collections.abc import Iterator
from contextlib import contextmanager


def how_to_install(extra: str) -> str:
    """Spillgate is on no package index, where its name may be another project's."""
    return f'in a clone of Spillgate, run: pip install ".[{extra}]"'


@contextmanager
def needs(extra: str) -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        advice = f"{error.name} is not installed; {how_to_install(extra)}"
        raise ModuleNotFoundError(advice, name=error.name) from None
