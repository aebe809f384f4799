"""uvicorn's httptools protocol, which asks the doorkeeper about a request as soon as its headers are parsed.

Everything that Spillgate needs of that class's insides is in this file.
"""

from asyncio import Event, TimerHandle
from math import inf
from typing import Any
from urllib.parse import unquote
from weakref import WeakKeyDictionary

from httptools import parse_url
from uvicorn.config import Config
from uvicorn.protocols.http.httptools_impl import STATUS_LINE, HttpToolsProtocol
from uvicorn.server import ServerState

from spillgate.server.http.headers import Scope, body_length
from spillgate.server.uvicorn.doorkeeper import Doorkeeper
from spillgate.terms import Reason, Refusal
from spillgate.wire.claims import Claims
from spillgate.wire.refusals import CLOSE, Headers, RefusalWriter, as_lines, own_lines

MOST_DISCARDED = 1024 * 1024  # bytes of a refused body, past which the connection is closed
LINGER = 0.5  # seconds: a close with unread data resets the connection, and the refusal could be lost

_shared: "WeakKeyDictionary[ServerState, tuple[Doorkeeper, _Answers]]" = WeakKeyDictionary()
_on_headers_complete, _on_body = HttpToolsProtocol.on_headers_complete, HttpToolsProtocol.on_body


class _Answered:
    """Stands for the request cycle of a connection whose requests have all been refused here."""

    response_started = response_complete = True
    message_event = Event()


class _Answers(dict[Reason, tuple[bytes, bytes, bool]]):
    """Each reason's refusal: its status line and headers; the blank line and body; whether to close."""

    servers_headers: Headers | None = None  # which change once a second, with the date

    def renew(self, writer: RefusalWriter, servers_headers: Headers) -> None:
        self.servers_headers = servers_headers
        for reason in Reason:
            status, headers, body = writer.write(Refusal(reason), None)
            self[reason] = (
                STATUS_LINE[status] + as_lines(servers_headers + headers),
                b"\r\n" + body,
                CLOSE in headers,
            )


class Door(HttpToolsProtocol):
    # With more than 30 attributes in its dict, an object is slower to make and to read.
    __slots__ = ("_answers", "_closing", "_discarded", "_heard_at", "_keeper", "_refused", "_timer")

    deadline = inf  # after which a connection is not kept; older uvicorns have none
    new_keeper: Any = Doorkeeper

    def __init__(self, config: Config, *args: Any, **options: Any) -> None:
        super().__init__(config, *args, **options)
        if (shared := _shared.get(self.server_state)) is None:
            keeper = self.new_keeper(config.loaded_app, self.loop)
            shared = _shared[self.server_state] = keeper, _Answers()
            if config.limit_concurrency is not None:
                keeper.step_aside("uvicorn's --limit-concurrency comes before it")
        self._keeper, self._answers = shared
        self._refused: Scope | None = None  # the last request that was refused here,
        self._heard_at = 0.0  # when it was last heard from,
        self._discarded = 0  # and the bytes of its body so far
        self._closing = False
        self._timer: TimerHandle | None = None

    def on_headers_complete(self) -> None:
        if self._keeper.tally.spell_ends == inf and not self._closing:
            return _on_headers_complete(self)
        scope: Any = self.scope
        parser, cycle = self.parser, self.cycle
        scope["method"] = parser.get_method().decode("ascii")
        if self._closing:  # it was sent behind a refusal that ended the connection
            self._refused = scope
            return None
        in_turn = (cycle is None or cycle.response_complete) and not self.flow.write_paused
        if not in_turn or self.expect_100_continue or parser.should_upgrade():
            return _on_headers_complete(self)
        path = parse_url(self.url).path.decode("ascii")
        scope["path"] = self.root_path + (unquote(path) if "%" in path else path)
        if (offer := self._keeper.offer(scope)) is None:
            return _on_headers_complete(self)
        if type(answer := offer[0]) is Refusal:
            return self._refuse(scope, answer, offer[3])
        app, self.app = self.app, self._keeper.hand_over(scope, offer)
        try:
            _on_headers_complete(self)
        finally:
            self.app = app
        return self._keeper.note_task()

    def _refuse(self, scope: Scope, refusal: Refusal, claims: Claims | None) -> None:
        parser, now, state = self.parser, self.loop.time(), self.server_state
        if self._answers.servers_headers is not state.default_headers:
            self._answers.renew(self._keeper.writer, state.default_headers)
        head, body, closes = self._answers[refusal.reason]
        lines = own_lines(refusal, claims.attempt_id if claims else None) + self._keeper.last_lines()
        keeps = parser.should_keep_alive() and now < self.deadline and parser.get_http_version() != "1.0"
        if not (keeps or closes):
            lines, closes = lines + b"connection: close\r\n", True
        self.transport.write(head + lines + (b"\r\n" if scope["method"] == "HEAD" else body))
        state.total_requests += 1
        self._refused, self._heard_at, self._discarded = scope, now, 0
        if self.cycle is None:
            self.cycle = _Answered()
        if closes:
            self._close(at_once=body_length(scope) == 0)
        elif self._timer is None:  # uvicorn sets one for each answer, which would add a quarter to the cost
            self._timer = self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def on_body(self, body: bytes) -> None:
        if self._refused is not self.scope:
            return _on_body(self, body)
        self._discarded, self._heard_at = self._discarded + len(body), self.loop.time()
        if self._discarded > MOST_DISCARDED and not self.transport.is_closing():
            self.flow.pause_reading()
            self._close(at_once=False)
        return None

    def _close_if_idle(self) -> None:
        """Once another request has gone the ordinary way, the timing is uvicorn's again."""
        self._timer, left = None, self._heard_at + self.timeout_keep_alive - self.loop.time()
        if self._refused is self.scope and left > 0:
            self._timer = self.loop.call_later(left, self._close_if_idle)
        elif self._refused is self.scope:
            self.transport.close()

    def _close(self, at_once: bool) -> None:
        if at_once:
            self.transport.close()
        elif not self._closing:
            self.loop.call_later(LINGER, self.transport.close)
        self._closing = True

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer is not None:
            self._timer.cancel()
        super().connection_lost(exc)
