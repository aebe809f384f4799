"""The APIs of model servers, in OpenAI's and Anthropic's shapes: their calls, errors and counts of tokens."""

import json
import re
from collections.abc import Callable
from typing import Any

from spillgate.terms import Reason, Refusal
from spillgate.wire.refusals import DETAILS

# Servers mount these under /v1, or elsewhere. The last is Anthropic's, which many of them serve too.
MODEL_CALLS = ("/completions", "/responses", "/embeddings", "/rerank", "/v1/messages")

_FINISHED = re.compile(rb'"finish_reason": ?"|"type": ?"(?:content_block_stop|response\.output_text\.done)"')
_TYPES = {Reason.QUOTA: "rate_limit_error", Reason.EXPIRED: "timeout_error"}

LONGEST_TAIL = 2**20  # bytes from `usage` to the end of its body or line
MOST_TRIES = 4  # occurrences of "usage" that are tried, from the end
MOST_TOKENS = 10**9  # a larger count is ignored

_USAGE = re.compile(rb'"usage"\s*:\s*\{')
_IN_BODY = (b"{",)
_IN_EVENT = (b"{", b'{"":{')  # an event may have it in its "message" or "response"
_ANTHROPIC_INPUT = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")
_COUNTS = (*_ANTHROPIC_INPUT, "prompt_tokens", "completion_tokens", "output_tokens", "total_tokens")


def says_finished(piece: bytes) -> bool:
    return _FINISHED.search(piece) is not None


def error_body(refusal: Refusal) -> bytes:
    error = {
        "message": DETAILS[refusal.reason],
        "type": _TYPES.get(refusal.reason, "overloaded_error"),
        "param": None,
        "code": refusal.reason,
    }
    return json.dumps({"type": "error", "error": error}).encode()


class UsageReader:
    """Finds the tokens that a model reports in OpenAI's or Anthropic's shape, as its answer passes.

    Only the end of a body, or of an event's line, is kept and parsed. `usage` counts if the text from there
    to the end closes exactly the objects that should be open, so one in a tool's arguments is not mistaken
    for it.
    """

    def __init__(self, is_event_stream: bool, report: Callable[[int, int], None]) -> None:
        """`report` is called with the input and output tokens counted since its last call."""
        self._is_event_stream = is_event_stream
        self._report = report
        self._tail = bytearray()
        self._counts = dict.fromkeys(_COUNTS, 0)
        self._input = self._output = 0

    def feed(self, piece: bytes) -> None:
        if self._is_event_stream and b"\n" in piece:
            whole, _, rest = piece.rpartition(b"\n")
            lines, self._tail = self._tail + whole, bytearray(rest)
            for line in lines.split(b"\n") if _USAGE.search(lines) else ():
                self._note(_usage_at_end(line, _IN_EVENT))
        else:
            self._tail += piece[-LONGEST_TAIL:]
        del self._tail[:-LONGEST_TAIL]

    def end(self) -> None:
        self._note(_usage_at_end(self._tail, _IN_EVENT if self._is_event_stream else _IN_BODY))
        self._tail.clear()

    def _note(self, usage: dict[str, Any]) -> None:
        """A stream's counts are running totals, and each event may repeat or leave out some."""
        counts = self._counts
        for name in _COUNTS:
            if type(count := usage.get(name)) is int and counts[name] < count <= MOST_TOKENS:
                counts[name] = count
        used = counts["prompt_tokens"] or sum(counts[name] for name in _ANTHROPIC_INPUT)
        # Some servers count reasoning only in the total.
        made = max(counts["completion_tokens"], counts["output_tokens"], counts["total_tokens"] - used)
        more_input, more_output = max(0, used - self._input), max(0, made - self._output)
        if more_input or more_output:
            self._input, self._output = self._input + more_input, self._output + more_output
            self._report(more_input, more_output)


def _usage_at_end(text: bytearray, openings: tuple[bytes, ...]) -> dict[str, Any]:
    start = len(text)
    for _ in range(MOST_TRIES):
        if (start := text.rfind(b'"usage"', 0, start)) < 0:
            break
        for opening in openings if _USAGE.match(text, start) else ():
            try:
                found = json.loads(opening + text[start:])
                return dict((found if opening == b"{" else found[""])["usage"])
            except (ValueError, TypeError, LookupError, RecursionError):
                continue
    return {}
