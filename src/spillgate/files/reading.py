"""Reads a user's file up to a size limit, and suggests the right word for a misspelt one."""

from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class InputError(ValueError):
    """What the user gave cannot be used. The message is fit to show to them."""


def read_bytes(path: Path, limit: int) -> bytes:
    try:
        with path.open("rb") as file:
            data = file.read(limit + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except ValueError as error:
        raise InputError(f"cannot read {path}: {error}") from None
    if len(data) > limit:
        raise InputError(f"{path} has more than {limit:,} bytes, which is the limit")
    return data


def suggest(word: str, known: Iterable[str]) -> str:
    """A hint for an error message: the known word nearest to `word`, or all of them if none is near."""
    spellings = {name.casefold(): name for name in known}
    if near := get_close_matches(word.casefold(), spellings, n=1):
        return f"did you mean {spellings[near[0]]!r}?"
    return "choose from " + ", ".join(spellings.values())
