"""A live page of a service's shedders: `app.mount("/spillgate", StatusPage(shedder))`."""

import json
import re
from base64 import b64encode
from dataclasses import asdict
from functools import partial
from hashlib import sha256
from importlib.resources import files
from typing import Any
from urllib.parse import unquote
from weakref import proxy
from wsgiref.types import StartResponse, WSGIEnvironment

from spillgate.admission.events import Explanation
from spillgate.config.checks import require
from spillgate.observe.board import board_of
from spillgate.observe.overview import combine, report_of
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.answers import send_answer
from spillgate.server.wsgi.translation import answer_with, as_scope
from spillgate.wire.refusals import DETAILS, Headers, with_body

_JSON = b"application/json"
_LOCAL = re.compile(r"localhost|(::ffff:)?127(\.\d+){3}|::1|\[::1\]")
_VIA = (b"forwarded", b"x-forwarded-", b"x-real-ip", b"via", b"x-envoy-")


class StatusPage:
    spillgate_exempt = True  # the middleware looks for this on a mounted app

    def __init__(self, shedder: Shedder, *, names_tenants: bool = False) -> None:
        """Only a caller on this host sees tenants' names. Set `names_tenants` if you guard the page."""
        require(isinstance(names_tenants, bool), "names_tenants", "True or False", names_tenants)
        require(isinstance(shedder, Shedder), "shedder", "a Shedder", shedder)
        self._shedder, self._board = shedder, board_of(shedder.driver)
        self._names_tenants = names_tenants
        self._board.topics["status"] = partial(report_of, proxy(shedder))
        self._page = files(__package__).joinpath("status.html").read_bytes()
        (script,) = re.findall(rb"<script>(.*)</script>", self._page, re.DOTALL)
        digest = b64encode(sha256(script).digest())
        self._policy = (
            b"default-src 'none'; style-src 'unsafe-inline'; connect-src 'self'; script-src 'sha256-%s'"
            % digest
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] == "http":
            await send_answer(scope, send, 200, *self._answer(scope))

    def wsgi(self, environ: WSGIEnvironment, start_response: StartResponse) -> list[bytes]:
        """The page as a WSGI app."""
        version = environ.get("SERVER_PROTOCOL", "").removeprefix("HTTP/")
        scope = as_scope(environ) | {"client": (environ.get("REMOTE_ADDR", ""),), "http_version": version}
        return answer_with(environ, start_response, 200, *self._answer(scope))

    def _answer(self, scope: Any) -> tuple[Headers, bytes]:
        kind, body, query = b"text/html; charset=utf-8", self._page, scope.get("query_string", b"")
        may_name = self._names_tenants or _is_local(scope)
        if query == b"data":
            kind, body = _JSON, json.dumps(self.data() if may_name else _nameless(self.data())).encode()
        elif query.startswith(b"refusal="):
            found = self._shedder.explain(unquote(query.removeprefix(b"refusal=")))
            kind, body = _JSON, json.dumps(found and _worded(found, may_name)).encode()
        headers = [(b"cache-control", b"no-store"), (b"x-content-type-options", b"nosniff")]
        return with_body([*headers, (b"content-security-policy", self._policy)], kind, body), body

    def data(self) -> dict[str, Any]:
        demands = self._board.demands()
        posts = [(0.0, report_of(self._shedder, demands)), *self._board.read_others("status")]
        return {**combine(posts), "demand": max(demands.values(), default=None)}


def _worded(found: Explanation, may_name: bool) -> dict[str, Any]:
    tenant = found.tenant and (found.tenant if may_name else "a tenant")
    words = {"criticality": found.criticality.label, "bottleneck": found.bottleneck and str(found.bottleneck)}
    return asdict(found) | words | {"tenant": tenant, "detail": DETAILS[found.reason]}


def _is_local(scope: Any) -> bool:
    """Whether the caller is on this host, and no proxy. A plain nginx adds no header, but speaks HTTP/1.0.

    A proxy passes on the public `Host`, and so does a browser whose page has pointed its own name at us.
    """
    headers = {name.lower(): value for name, value in scope["headers"]}
    host = re.sub(r":\d+$", "", headers.get(b"host", b"").decode("latin-1").lower())
    peer = (scope.get("client") or ("",))[0]
    is_direct = scope.get("http_version") != "1.0" and not any(name.startswith(_VIA) for name in headers)
    return is_direct and all(_LOCAL.fullmatch(each) for each in (host, peer))


def _nameless(data: dict[str, Any]) -> dict[str, Any]:
    numbers: dict[str, int] = {}
    for row in data["tenants"] + data["order"]:
        row["tenant"] = f"tenant {numbers.setdefault(row['tenant'], len(numbers) + 1)}"
    return data
