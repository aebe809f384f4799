"""Where load goes: a URL taken apart, and a stream's request as bytes."""

import re
from base64 import b64encode
from dataclasses import dataclass, field
from urllib.parse import quote, unquote_to_bytes, urlsplit

from spillgate.lab.plan import LoadError, Stream
from spillgate.terms import Criticality

_DEFAULT_PORTS = {"http": 80, "https": 443}
_KEPT_IN_PATH = "%/?:@!$&'()*+,;=[]"


@dataclass(frozen=True, slots=True)
class Target:
    scheme: str
    host: str
    port: int
    path: str = field(repr=False)  # with the query
    credentials: bytes | None = field(repr=False)  # user:password

    @classmethod
    def parse(cls, url: str) -> "Target":
        """Read a URL as curl does: with no scheme, it is http.

        Error messages never quote the URL, because it may hold a password.
        """
        has_scheme = re.match(r"[^/?]*://", url)
        try:
            parts = urlsplit(url if has_scheme else f"http://{url}")
            host, port = (parts.hostname or "").encode("idna").decode(), parts.port
        except ValueError:
            raise LoadError("the URL's host or port is malformed; write it as localhost:8000/path") from None
        if parts.scheme not in _DEFAULT_PORTS:
            raise LoadError(f"the URL's scheme must be http or https, got {parts.scheme!r}")
        if not host or " " in host or not host.isprintable() or port == 0:
            raise LoadError("the URL needs a host, and a port above 0; write it as localhost:8000/path")
        credentials = None
        if parts.username is not None:
            credentials = unquote_to_bytes(f"{parts.username}:{parts.password or ''}")
        path = (parts.path or "/") + (f"?{parts.query}" if parts.query else "")
        return cls(parts.scheme, host, port or _DEFAULT_PORTS[parts.scheme], path, credentials)

    @property
    def authority(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return host if self.port == _DEFAULT_PORTS[self.scheme] else f"{host}:{self.port}"

    def __str__(self) -> str:
        """The URL without what may be secret: the user, the password and the query."""
        path, mark, _ = _escaped(self.path).partition("?")
        return f"{self.scheme}://{self.authority}{path}{'?...' if mark else ''}"

    def authorization(self) -> dict[str, str]:
        return {"Authorization": f"Basic {b64encode(self.credentials).decode()}"} if self.credentials else {}

    def request(self, stream: Stream, tier: Criticality | None) -> bytes:
        """One HTTP/1.1 request. As in curl, a given header replaces ours, and an empty one removes it."""
        ours = {"Host": self.authority, "User-Agent": "spillgate-load", "Accept": "*/*"}
        ours |= self.authorization()
        if stream.body:
            ours["Content-Type"] = "application/x-www-form-urlencoded"
        if stream.body or stream.method in ("POST", "PUT", "PATCH"):
            ours["Content-Length"] = str(len(stream.body))
        if not stream.keep_alive:
            ours["Connection"] = "close"
        if tier is not None:
            ours["Spillgate-Criticality"] = tier.label
        given = {name.lower() for name, _ in stream.headers}
        if "transfer-encoding" in given:
            raise LoadError("the header Transfer-Encoding cannot be set: a body is sent with its length")
        if tier is not None and "spillgate-criticality" in given:
            raise LoadError("give either a tier or the header Spillgate-Criticality, not both")
        headers = [*(pair for pair in ours.items() if pair[0].lower() not in given), *stream.headers]
        lines = [f"{stream.method} {_escaped(stream.path or self.path)} HTTP/1.1"]
        lines += [f"{name}: {value}" for name, value in headers if value]
        return "\r\n".join([*lines, "", ""]).encode(errors="surrogateescape") + stream.body


def with_headers(request: bytes, headers: list[tuple[str, str]]) -> bytes:
    lines = "".join(f"\r\n{name}: {value}" for name, value in headers)
    return request.replace(b"\r\n", f"{lines}\r\n".encode(), 1)


def _escaped(path: str) -> str:
    return quote(path, safe=_KEPT_IN_PATH, errors="surrogateescape")
