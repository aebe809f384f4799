"""Cuts an answer into its JSON documents as it passes: the data of each server-sent event, or the whole body.

Files and long texts make a document large, and say nothing that a proxy needs. So once a document is large,
its long strings are left out.
"""

import re
from collections.abc import Callable

LARGE = 256 * 1024  # bytes
LONGEST_STRING = 1024
LARGEST_DOCUMENT = 4 * 2**20  # without its long strings; a larger one is passed over

_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_DATA = re.compile(rb"(?:^|[\r\n])data: ?([^\r\n]*)")
_STRING = re.compile(rb'"(?:[^"\\\r\n]++|\\.)*+("|\\?)')  # the group lacks the quote if it has not ended yet


def _shortened(string: re.Match[bytes]) -> bytes:
    """One that has not ended stays just too long, so that its rest will be left out too."""
    if string.end() - string.start() <= LONGEST_STRING:
        return bytes(string[0])
    return b'""' if string[1] == b'"' else b'"' + b"." * LONGEST_STRING + string[1]


class DocumentReader:
    def __init__(self, is_event_stream: bool, report: Callable[[bytes], None]) -> None:
        self._is_event_stream = is_event_stream
        self._report = report
        self._held = bytearray()
        self._room = LARGE  # for what is held, until it is next shortened
        self._too_large = False

    def feed(self, piece: bytes) -> None:
        held, start = self._held, max(0, len(self._held) - 3)
        held += piece
        taken = 0
        while self._is_event_stream and (end := _END_OF_EVENT.search(held, start)):
            self._deliver(bytes(held[taken : end.start()]))
            taken = start = end.end()
        del held[:taken]
        if len(held) > self._room and not self._too_large:
            held[:] = _STRING.sub(_shortened, bytes(held))
            self._room, self._too_large = LARGE + 2 * len(held), len(held) > LARGEST_DOCUMENT
        if self._too_large:
            del held[:-3]  # these may begin the end of the event

    def end(self) -> None:
        self._deliver(bytes(self._held))
        self._held.clear()

    def _deliver(self, text: bytes) -> None:
        text = text if self._room == LARGE else _STRING.sub(_shortened, text)
        document = b"\n".join(_DATA.findall(text)) if self._is_event_stream else text
        if document and not self._too_large:
            self._report(document)
        self._room, self._too_large = LARGE, False
