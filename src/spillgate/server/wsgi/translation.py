"""Between WSGI's forms of a request and an answer, and those that the adapters share."""

from http import HTTPStatus
from io import BytesIO
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from spillgate.wire.refusals import CLOSE, Headers


def as_scope(environ: WSGIEnvironment) -> dict[str, Any]:
    headers = [
        (name.removeprefix("HTTP_").replace("_", "-").encode("latin-1"), value.encode("latin-1", "replace"))
        for name, value in environ.items()
        if name.startswith("HTTP_") or (name == "CONTENT_LENGTH" and value)
    ]
    path = environ.get("PATH_INFO", "").encode("latin-1", "replace").decode(errors="replace") or "/"
    method, query = environ["REQUEST_METHOD"], environ.get("QUERY_STRING", "").encode("latin-1", "replace")
    return {"type": "http", "method": method, "path": path, "headers": headers, "query_string": query}


def peek_at(environ: WSGIEnvironment, length: int) -> bytes:
    if not length:  # it may be chunked, and of any size
        return b""
    body: bytes = environ["wsgi.input"].read(length)
    environ["wsgi.input"] = BytesIO(body)
    return body


def as_text(headers: Headers) -> list[tuple[str, str]]:
    """Headers as WSGI takes them, without `Connection: close`, which only the server may send."""
    return [(name.decode(), value.decode()) for name, value in headers if (name, value) != CLOSE]


def answer_with(
    environ: WSGIEnvironment, start: StartResponse, status: int, headers: Headers, body: bytes, *error: Any
) -> list[bytes]:
    start(f"{status} {HTTPStatus(status).phrase}", as_text(headers), *error)
    return [] if environ["REQUEST_METHOD"] == "HEAD" else [body]  # some servers would send it, others warn
