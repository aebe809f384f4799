"""Narrows an app's routes down to the few that a request could match, in a time that hardly grows with them.

Each route is one bit of an integer. For each position in a path, a table gives the routes that accept a word
there, and the shortlist is what all of the path's words leave. It may be too long, but is never too short.
"""

import re
from collections.abc import Collection, Iterable, Sequence
from functools import reduce
from operator import and_
from typing import NamedTuple

# A hole is a path parameter. These match no slash, as Starlette, Flask and Django spell them.
_NARROW_HOLE = re.compile(r"\{\w+(:(str|int|float|uuid))?\}|<((str|string|int|float|uuid|slug):)?\w+>")
_ANY_HOLE = re.compile(r"[{<*]")


class Outline(NamedTuple):
    methods: frozenset[str]  # all, if none is named
    words: list[str | None]  # the segments that its paths begin with; None for a hole
    whole: bool  # no further ones follow


def outline_of(methods: frozenset[str], template: str) -> Outline:
    words: list[str | None] = []
    for segment in template.rstrip("/").split("/"):
        rest, holes = _NARROW_HOLE.subn("", segment)
        if _ANY_HOLE.search(rest):
            return Outline(methods, words, False)
        words.append(None if holes else segment)
    return Outline(methods, words, True)


class Shortlist:
    def __init__(self, outlines: Sequence[Outline]) -> None:
        self._depth = max((len(each.words) for each in outlines), default=0) + 1
        self._by_length = [
            _bits(
                len(each.words) == length or (len(each.words) < length and not each.whole)
                for each in outlines
            )
            for length in range(self._depth + 2)
        ]
        self._methods, self._any_method = _table([each.methods for each in outlines])
        self._words, self._any_word = zip(
            *(
                _table([[word for word in each.words[at : at + 1] if word is not None] for each in outlines])
                for at in range(self._depth)
            ),
            strict=True,
        )

    def of(self, method: str, path: str) -> int:
        """The routes that may match, as bits. The lowest bit stands for the first route."""
        words = path.rstrip("/").split("/", self._depth)
        found = self._by_length[len(words)] & self._methods.get(method, self._any_method)
        return reduce(and_, map(dict.get, self._words, words, self._any_word), found)


def _table(wanted: Sequence[Collection[str]]) -> tuple[dict[str, int], int]:
    """Returns the bits of the routes that accept each word, and of those that accept any word.

    A route whose entry in `wanted` is empty accepts any word.
    """
    otherwise, table = _bits(not each for each in wanted), dict[str, int]()
    for number, words in enumerate(wanted):
        for word in words:
            table[word] = table.get(word, otherwise) | 1 << number
    return table, otherwise


def _bits(flags: Iterable[bool]) -> int:
    return sum(flag << number for number, flag in enumerate(flags))
