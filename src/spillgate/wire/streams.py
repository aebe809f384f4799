"""Reads an answer as it passes: whether a piece has any content, and the JSON documents in it.

A document is the data of one server-sent event, or else the whole body. Files and long texts make one large,
and say nothing that a proxy needs. So once a document is large, its long strings are left out.
"""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

LONGEST_FILLER = 4096  # bytes; some servers pad a stream's first comment, to flush proxies

_LINE = rb"[^\r\n]*+"
_ANNOUNCEMENTS = rb"ping|message_start|response\.(?:created|queued|in_progress)"
_NO_TOKEN = rb'"delta": ?\{(?:(?:"role": ?"\w+"|"\w+": ?(?:""|null|\[\])),? ?)*+\}'
# Blank lines; an event stream's comments, retry times and pings; and what models send before any token.
_FILLER = re.compile(
    rb"(?:\s|(?:retry)?:%b|event: ?(?:%b)\r?\n(?:data:%b)?+|data:[^\r\n]*?%b%b)*+"
    % (_LINE, _ANNOUNCEMENTS, _LINE, _NO_TOKEN, _LINE)
)

LARGE = 256 * 1024  # bytes of a document, past which its long strings are left out
LONGEST_STRING = 1024  # bytes of a string that a large document keeps
LARGEST_DOCUMENT = 4 * 2**20  # bytes without its long strings; a larger document is skipped

# Inside a JSON string the quotes would be escaped, so an answer's text cannot be mistaken for these.
_FAILURE = re.compile(
    rb'"(?:error": ?(?:\{|"[^"])|(?:type|object|finish_reason)": ?"(?:error|response\.failed)"'
    rb'|isError": ?true|state": ?"(?:failed|TASK_STATE_FAILED)")|^(?:event: ?)?error\b',
    re.MULTILINE,
)
_END_OF_EVENT = re.compile(rb"\r\n\r\n|\n\r?\n|\r\r")
_DATA = re.compile(rb"(?:^|[\r\n])data: ?([^\r\n]*)")
_STRING = re.compile(rb'"(?:[^"\\\r\n]++|\\.)*+("|\\?)')  # the group lacks the quote if it has not ended yet


def object_in(document: bytes, load: Callable[[bytes], object] = json.loads) -> dict[str, Any]:
    """Its JSON object, or an empty one if it is anything else."""
    with suppress(ValueError, RecursionError):
        if isinstance(found := load(document), dict):
            return found
    return {}


def tells_of_failure(piece: bytes) -> bool:
    """Whether a piece of a 200 has an error of a model, of JSON-RPC or of a tool, or a failed task."""
    return (b"rror" in piece or b"ailed" in piece or b"AILED" in piece) and _FAILURE.search(piece) is not None


def has_content(piece: bytes) -> bool:
    return len(piece) > LONGEST_FILLER or _FILLER.fullmatch(piece) is None


def _shortened(string: re.Match[bytes]) -> bytes:
    """Empty a long JSON string. An unfinished one is left just too long, so its rest is dropped too."""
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
