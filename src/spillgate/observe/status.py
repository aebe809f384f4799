"""A live page of a service's shedders: `app.mount("/spillgate", StatusPage(shedder))`.

It names tenants and routes, so mount it behind whatever guards your other internal pages.
"""

import json
import re
from base64 import b64encode
from functools import partial
from hashlib import sha256
from importlib.resources import files
from typing import Any
from weakref import proxy

from spillgate.config.checks import require
from spillgate.observe.board import board_of
from spillgate.observe.overview import combine, report_of
from spillgate.runtime.shedder import Shedder


class StatusPage:
    spillgate_exempt = True  # the middleware looks for this on a mounted app

    def __init__(self, shedder: Shedder) -> None:
        require(isinstance(shedder, Shedder), "shedder", "a Shedder", shedder)
        self._shedder, self._board = shedder, board_of(shedder.driver)
        self._board.topics["status"] = partial(report_of, proxy(shedder))
        self._page = files(__package__).joinpath("status.html").read_bytes()
        (script,) = re.findall(rb"<script>(.*)</script>", self._page, re.DOTALL)
        digest = b64encode(sha256(script).digest())
        self._policy = (
            b"default-src 'none'; style-src 'unsafe-inline'; connect-src 'self'; script-src 'sha256-%s'"
            % digest
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return
        kind, body = b"text/html; charset=utf-8", self._page
        if scope.get("query_string") == b"data":
            kind, body = b"application/json", json.dumps(self.data()).encode()
        headers = [
            (b"content-type", kind),
            (b"content-length", b"%d" % len(body)),
            (b"cache-control", b"no-store"),
            (b"x-content-type-options", b"nosniff"),
            (b"content-security-policy", self._policy),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def data(self) -> dict[str, Any]:
        return {**combine(self._board.read("status")), "demand": self._board.demand()}
