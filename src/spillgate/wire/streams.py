"""Which piece of a streamed answer is the first that its caller has been waiting for."""

import re

LONGEST_FILLER = 4096  # bytes; some servers pad a stream's first comment, to flush proxies

# Blank lines, and of an event stream its comments, retry times and pings.
_FILLER = re.compile(rb"(?:\s|:[^\r\n]*+|retry:[^\r\n]*+|event: ?ping\r?\n(?:data:[^\r\n]*+)?+)*+")


def has_content(piece: bytes) -> bool:
    return len(piece) > LONGEST_FILLER or _FILLER.fullmatch(piece) is None
