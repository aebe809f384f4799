"""Charges the tokens that an answer reports to the tenant being served, while the app reads that answer."""

import inspect
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, closing
from functools import partial
from typing import Any

from spillgate.wire.models import UsageReader


def reader_for(answer: Any, charge: Callable[[int, int], None]) -> UsageReader | None:
    kind = answer.headers.get("content-type", "").lower()
    is_event_stream = kind.startswith("text/event-stream")
    return UsageReader(is_event_stream, charge) if is_event_stream or "json" in kind else None


def tap(answer: Any, methods: Sequence[str], reader: UsageReader) -> None:
    """Show the reader each piece that these methods of the answer yield.

    One may call another, so only the first to be used is tapped.
    """

    def untap() -> None:
        for method in methods:
            vars(answer).pop(method, None)

    def feed(piece: bytes | str) -> None:
        reader.feed(piece.encode(errors="replace") if isinstance(piece, str) else piece)

    def pieces(original: Callable[..., Any], *args: Any, **options: Any) -> Iterator[Any]:
        untap()
        with closing(original(*args, **options)) as source:
            for piece in source:
                feed(piece)
                yield piece
        reader.end()

    async def async_pieces(original: Callable[..., Any], *args: Any, **options: Any) -> AsyncIterator[Any]:
        untap()
        async with aclosing(original(*args, **options)) as source:
            async for piece in source:
                feed(piece)
                yield piece
        reader.end()

    for method in methods:
        original = getattr(answer, method)
        vars(answer)[method] = partial(
            async_pieces if inspect.isasyncgenfunction(original) else pieces, original
        )
