"""The names that servers hand out for their state, and where later requests bring them back.

Some are known to stand for state in one server's memory, such as a session's. Any other id may as well be of
a row in a database that all servers share.
"""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import unquote_to_bytes

MOST_NAMES = 16  # in one request or answer

# OpenAI's, Anthropic's and Gemini's stored objects.
_STORED = re.compile(rb"(?:resp|conv|file|batch|msgbatch|vs|video|upload)[_-]|cachedContents/")
_LOCAL_KEY = re.compile(rb"session_?id|sid|task_?id|requeststate|cursor", re.IGNORECASE)
_IN_JSON = re.compile(rb'"(\w*(?:id|Id|ID|ursor)|requestState)"\s*:\s*"((?:[^"\\]|\\.){3,}+)"')
_OF_MCP = re.compile(rb'"(taskId|requestState|nextCursor|cursor)"\s*:\s*"((?:[^"\\]|\\.)++)"')
_FILE = re.compile(rb'"file_id"\s*:\s*"([^"]++)"')
_IN_QUERY = re.compile(rb"([^&=]*+)=([^&]++)")
_COOKIE = re.compile(rb"[^;=]++=([^;]{16,}+)")

Name = tuple[bytes, bool]  # and whether only its holder can serve it


def in_url(target: bytes) -> Iterator[Name]:
    path, _, query = target.partition(b"?")
    for key, value in _IN_QUERY.findall(query)[:MOST_NAMES]:
        yield unquote_to_bytes(value), bool(_LOCAL_KEY.fullmatch(key))
    for segment in reversed(path.split(b"/")[-MOST_NAMES:]):
        if len(segment) > 2 and not segment.isalpha():
            yield unquote_to_bytes(segment), bool(_STORED.match(segment))


def in_json(text: bytes) -> Iterator[Name]:
    for key, value in _IN_JSON.findall(text)[:MOST_NAMES]:
        yield value, bool(_LOCAL_KEY.fullmatch(key) or _STORED.match(value))


def are_sought(target: bytes, body: bytes) -> bool:
    """Whether a 404 would be for one of these names, and so show that no work began."""
    return has_state(target) or any(_STORED.match(each) for each, _ in in_json(body))


def has_state(target: bytes) -> bool:
    return any(is_local for _, is_local in in_url(target))


def in_cookies(header: bytes) -> Iterator[Name]:
    return ((value, False) for value in _COOKIE.findall(header)[:MOST_NAMES])


def in_mcp(text: bytes) -> Iterator[Name]:
    """Libraries differ in whether they escape the marks of base64, so that is undone."""
    for _, value in _OF_MCP.findall(text)[:MOST_NAMES]:
        yield (
            value.replace(b"\\/", b"/").decode("raw_unicode_escape", "replace").encode(errors="replace"),
            True,
        )


def in_model_call(call: dict[str, Any], body: bytes) -> Iterator[Name]:
    for key in ("previous_response_id", "conversation", "cachedContent"):
        name = call[key].get("id") if isinstance(call.get(key), dict) else call.get(key)
        if isinstance(name, str):
            yield name.encode(errors="replace"), True
    yield from ((name, True) for name in _FILE.findall(body)[:MOST_NAMES])
