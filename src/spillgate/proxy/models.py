"""Calls to a model server. Each model is a route, and its tokens are charged to the tenant."""

from collections.abc import Awaitable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from math import inf

from multidict import CIMultiDict
from pydantic_core import from_json

from spillgate.admission.request import DEFAULT_LANE, OTHER_ROUTES
from spillgate.backoff.balance import Need
from spillgate.proxy.attempts import BODY, Setup
from spillgate.proxy.body import EarlyRead
from spillgate.proxy.hop import Hop
from spillgate.proxy.links import Answer, Content, Link
from spillgate.proxy.readers import Reader
from spillgate.proxy.roster import Roster
from spillgate.proxy.upstreams import Upstream
from spillgate.runtime.context import current
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.middleware import ShedMiddleware
from spillgate.server.asgi.types import Receive, Scope, Send
from spillgate.server.http.classifier import RequestKind
from spillgate.server.http.templates import RouteNames
from spillgate.terms import Refusal
from spillgate.wire import names
from spillgate.wire.forwarding import asking_for_readable
from spillgate.wire.listings import plain_name
from spillgate.wire.models import error_body, model_in_path, says_finished
from spillgate.wire.prompts import prefix_keys
from spillgate.wire.refusals import Headers, with_body
from spillgate.wire.streams import object_in
from spillgate.wire.topics import topic_of
from spillgate.wire.usage import UsageReader, tokens_in_prompt

LONGEST_NAME = 128  # characters of a model's name
USAGE_LAG = 2.0  # seconds to keep reading for `usage`, when a caller leaves after the last token

# Keys in the scope.
_MODEL, _ROUTE, _EARLY, _PROMPT = "spillgate.model", "spillgate.route", "spillgate.early", "spillgate.prompt"


class ModelMiddleware(ShedMiddleware):
    def __init__(self, setup: Setup, roster: Roster, shedder: Shedder) -> None:
        super().__init__(self._forward, shedder=shedder)
        self.classify = self._classify_call
        self._setup, self._roster = setup, roster
        self._routes = RouteNames()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if are_several := len(self._setup.upstreams.servers) > 1:
            await self._roster.learn_models()
        with EarlyRead(self._setup.budget) as early:
            # OpenAI's SDKs write the model after the messages. Tokens and prefixes need all of those.
            counts = self._driver.counts_tokens
            body, whole, receive = await early.peek(
                receive, lambda start: not (counts or are_several) and _model_in_start(start)
            )
            scope[_PROMPT], scope[BODY] = counts and tokens_in_prompt(body), body if are_several else b""
            model = topic_of(body) if whole else _model_in_start(body)
            del body
            scope[_ROUTE], scope[_EARLY] = model and f"{scope['path'].rpartition('/')[2]} {model}", early
            scope[_MODEL] = plain_name(model or model_in_path(scope["path"])) if are_several else ""
            await super().__call__(scope, receive, send)

    def _classify_call(self, scope: Scope, source: Scope) -> RequestKind:
        """A model that only some upstreams have is in a lane of theirs, so a flood of it refuses no other."""
        route = scope[_ROUTE] and (scope[_ROUTE] if self._routes.knows(scope[_ROUTE]) else OTHER_ROUTES)
        kind = self._classifier.classify(scope, source, None, route or None)
        able = scope[_MODEL] and self._setup.upstreams.able_for(scope[_MODEL], scope["path"])
        if not able or kind.request.lane != DEFAULT_LANE:
            return kind
        listed = next((each.models for each in able if each.models), frozenset[str]())
        others = (each.models or () for each in self._setup.upstreams.servers if each not in able)
        unlisted = OTHER_ROUTES if route == OTHER_ROUTES else scope[_MODEL]  # callers can make names up
        lane = f"servers of {min(listed.difference(*others), default=unlisted)}"
        return replace(kind, request=replace(kind.request, lane=lane))

    def reword(
        self, scope: Scope, refusal: Refusal, answer: tuple[int, Headers, bytes]
    ) -> tuple[int, Headers, bytes]:
        body = error_body(refusal)
        return answer[0], with_body(answer[1], b"application/json", body), body

    def _forward(self, scope: Scope, receive: Receive, send: Send) -> Awaitable[None]:
        return _ModelHop(self._setup, scope, receive, send, self._routes).run()


def _model_in_start(start: bytes) -> str:
    """Of a body that is cut short, whose only "model" so far may be in a tool's arguments."""
    with suppress(ValueError, LookupError, TypeError):
        if topic_of(start):
            return str(from_json(start, allow_partial=True)["model"])[:LONGEST_NAME]
    return ""


class _ModelHop(Hop):
    is_an_api = True
    _prompt: list[int] | None = None
    _is_finished = False  # the model has made its last token
    _leaves_at = inf

    def __init__(self, setup: Setup, scope: Scope, receive: Receive, send: Send, routes: RouteNames) -> None:
        super().__init__(setup, scope, receive, send)
        self._routes = routes
        charge = current().token_meter()
        self._usage = charge and UsageReader(charge, lambda: scope[_PROMPT])
        if charge is not None or setup.upstreams.may_be_several:
            self.headers = asking_for_readable(self.headers)
        self.model, self.hands_out_names = scope[_MODEL], scope["path"].rstrip("/").endswith("/responses")
        self._names: list[names.Name] = []

    def names(self) -> Iterator[names.Name]:
        return iter(self._names)

    async def find_need(self) -> Need[Upstream]:
        upstreams = self.setup.upstreams
        if self._prompt is None:
            call = object_in(
                body := self.scope.pop(BODY), partial(from_json, allow_partial="trailing-strings")
            )
            self._names = list(names.in_model_call(call, body))
            self._prompt = prefix_keys(self.model, call, self.hands_out_names)
        need = await super().find_need()
        need.holders, need.is_common = upstreams.prefixes.holders_of(self._prompt)
        return need

    def ask(self, link: Link, target: bytes, fields: CIMultiDict[str], body: Content) -> Awaitable[Answer]:
        if self._prompt and self.upstream is not None:
            self.setup.upstreams.prefixes.note(self._prompt, self.upstream, self.setup.upstreams.servers)
        return super().ask(link, target, fields, body)

    def judge(self, has_failed: bool) -> None:
        """The retries of a bad call must not all go to one upstream, or the others would seem better."""
        if has_failed and self._prompt and self.upstream is not None:
            self.setup.upstreams.prefixes.forget(self._prompt, self.upstream)
        super().judge(has_failed)

    async def run(self) -> None:
        try:
            await super().run()
        finally:
            self.end()

    def reader_for(self, answer: Answer) -> Reader | None:
        self.scope[_EARLY].release()
        if answer.status >= 400:
            self._usage = None
        elif self.scope[_ROUTE]:
            self._routes.note_success(self.scope[_ROUTE])
        if self._usage is None:
            return None
        self._usage.expect((answer.header("content-type") or "").lower())
        return self

    def feed(self, piece: bytes) -> None:
        self._is_finished = self._is_finished or says_finished(piece)
        if self._usage is not None:
            self._usage.feed(piece)

    def end(self) -> None:
        if self._usage is not None and (self.answering or self.may_be_running):
            self._usage.end()

    def caller_left(self) -> None:
        """Stop; but after the last token, read on briefly, since the usage comes after that."""
        if self._is_finished:
            self._leaves_at = self.setup.clock() + USAGE_LAG
            self.stop_watching()
            self.check_silence()
        else:
            self.stop()

    def waits_until(self) -> float:
        return min(super().waits_until(), self._leaves_at)
