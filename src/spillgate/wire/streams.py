"""Which piece of a streamed answer is the first that its caller has been waiting for."""

import re

LONGEST_FILLER = 4096  # bytes; some servers pad a stream's first comment, to flush proxies

_LINE = rb"[^\r\n]*+"
_ANNOUNCEMENTS = rb"ping|message_start|response\.(?:created|queued|in_progress)"
_NO_TOKEN = rb'"delta": ?\{(?:(?:"role": ?"\w+"|"\w+": ?(?:""|null|\[\])),? ?)*+\}'
# Blank lines; an event stream's comments, retry times and pings; and what models send before any token.
_FILLER = re.compile(
    rb"(?:\s|(?:retry)?:%b|event: ?(?:%b)\r?\n(?:data:%b)?+|data:[^\r\n]*?%b%b)*+"
    % (_LINE, _ANNOUNCEMENTS, _LINE, _NO_TOKEN, _LINE)
)


def has_content(piece: bytes) -> bool:
    return len(piece) > LONGEST_FILLER or _FILLER.fullmatch(piece) is None
