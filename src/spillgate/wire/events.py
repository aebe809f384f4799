"""Cuts an answer into its documents as it passes: the data of each server-sent event, or the whole body."""

import re
from collections.abc import Callable

LARGEST_DOCUMENT = 4 * 2**20  # bytes; a larger one is passed over

_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_DATA = re.compile(rb"(?:^|[\r\n])data: ?([^\r\n]*)")


class DocumentReader:
    def __init__(self, is_event_stream: bool, report: Callable[[bytes], None]) -> None:
        self._is_event_stream = is_event_stream
        self._report = report
        self._held = bytearray()
        self._too_large = False

    def feed(self, piece: bytes) -> None:
        held, start = self._held, max(0, len(self._held) - 3)
        held += piece
        taken = 0
        while self._is_event_stream and (end := _END_OF_EVENT.search(held, start)):
            self._deliver(bytes(held[taken : end.start()]))
            taken = start = end.end()
        del held[:taken]
        if len(held) > LARGEST_DOCUMENT:
            self._too_large = True
            del held[:-3]  # these may begin the end of the event

    def end(self) -> None:
        self._deliver(bytes(self._held))
        self._held.clear()

    def _deliver(self, text: bytes) -> None:
        document = b"\n".join(_DATA.findall(text)) if self._is_event_stream else text
        if document and not self._too_large:
            self._report(document)
        self._too_large = False
