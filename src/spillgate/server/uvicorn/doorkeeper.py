"""Offers a request to the gate on the middleware's behalf, before the server has made a task for it.

It does so only while requests like it are being refused. It decides nothing: a refusal is the gate's, worded
by the middleware's writer, and a permit or a ticket is handed over to the middleware. If it cannot know all
that the middleware would about a request, it leaves that alone, with no trace.
"""

from asyncio import AbstractEventLoop
from typing import Any

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.stats.tally import Tally
from spillgate.runtime.context import NO_REQUEST
from spillgate.runtime.driver import Driver
from spillgate.runtime.pacer import Pacer
from spillgate.server.asgi.cors import cors_inside, headers_without_origin
from spillgate.server.asgi.middleware import Offer, ShedMiddleware
from spillgate.server.asgi.pages import Dispatcher
from spillgate.server.asgi.types import App, Receive, Scope, Send
from spillgate.server.http.headers import header
from spillgate.server.http.options import HttpOptions
from spillgate.server.http.wrapping import DEEPEST
from spillgate.system.log import logger
from spillgate.wire.claims import read_claims
from spillgate.wire.refusals import RefusalWriter, as_lines

# Layers that may stand before the middleware, as they change nothing that it reads or answers.
_APPS = {"starlette.applications", "fastapi.applications"}
_TRANSPARENT = {
    "uvicorn.middleware.proxy_headers.ProxyHeadersMiddleware",
    "starlette.middleware.errors.ServerErrorMiddleware",
    "fastapi.telemetry._asgi.ExceptionTelemetryMiddleware",
    "fastapi._body_limit.AppBodyLimitMiddleware",
}
_CORS = "starlette.middleware.cors.CORSMiddleware"
FRESH = 0.0005  # seconds for which a refusal is expected of the same request, without asking again


def say_it_steps_aside(obstacle: str) -> None:
    logger.warning("the door steps aside, and leaves all refusals to the middleware: %s", obstacle)


class Doorkeeper:
    def __init__(self, app: App, loop: AbstractEventLoop) -> None:
        self._app = app
        self._loop = loop
        # The door calls `offer` only during a spell of refusals. This stand-in tally is always in one, so
        # that `offer` runs until it has found the middleware.
        self.tally = Tally(False)
        self.tally.spell_ends = 0.0
        self._refused, self._expected_until = NO_REQUEST, 0.0
        self._driver: Driver | None = None
        self._middleware: ShedMiddleware
        self.writer: RefusalWriter
        self.pacer: Pacer | None = None
        self._cors_lines = b""  # what an outer CORS middleware adds to each answer
        self._dispatchers: list[Dispatcher] = []
        self._has_cors = False
        self._set_by_app: dict[str, object] = {}  # in the scope, before the middleware sees it

    def step_aside(self, obstacle: str) -> None:
        self.tally = Tally(False)
        say_it_steps_aside(obstacle)

    def _seek(self) -> None:
        """Walk down the app's layers to the middleware. Step aside if an unknown layer comes first."""
        layer: Any = self._app
        self._has_cors, self._dispatchers = False, []
        for _ in range(DEEPEST):
            name = f"{type(layer).__module__}.{type(layer).__qualname__}"
            if type(layer) is ShedMiddleware:
                return self._stand_in_for(layer)
            if getattr(type(layer).__call__, "__module__", None) in _APPS:
                self._set_by_app["app"] = layer
                if root := getattr(layer, "root_path", None):
                    self._set_by_app["root_path"] = root
                if (layer := layer.middleware_stack) is None:  # it is built when the app is first called
                    return None
            elif name == _CORS and not self._has_cors:
                self._has_cors, self._cors_lines = True, as_lines(headers_without_origin(layer))
                layer = layer.app
            elif name in _TRANSPARENT or isinstance(layer, Dispatcher):
                self._dispatchers += [layer] if isinstance(layer, Dispatcher) else []
                layer = layer.app
            else:
                break
        first = getattr(layer, "__qualname__", type(layer).__qualname__)
        return self.step_aside(f"requests meet {first} before any spillgate.ShedMiddleware; add that last")

    def _stand_in_for(self, middleware: ShedMiddleware) -> None:
        if middleware.mistake is not None:
            return None
        if (obstacle := _obstacle_in(middleware.options)) is not None:
            return self.step_aside(obstacle)
        self._middleware, self._driver = middleware, middleware.shedder.driver
        self.tally = self._driver.tally
        self.writer = middleware.writer
        self._has_cors |= cors_inside(middleware.app) is not None
        self._asks_for_trust = callable(middleware.options.trust)
        self.pacer = self._driver.pacer(self._loop)
        return None

    def offer(self, scope: Scope) -> Offer | None:
        """Offer the request to the gate, or return None to leave it to the middleware."""
        driver, pacer = self._driver, self.pacer
        if driver is None or pacer is None:
            self._seek()
            return None
        if not driver.enforcing:
            return None
        middleware = self._middleware
        if self._has_cors and header(scope, b"origin") is not None:
            return None
        for dispatcher in self._dispatchers:
            if dispatcher.at(scope) is not None:
                return None
        if self._set_by_app:
            scope.update(self._set_by_app)
        kind = middleware.classify(scope, scope)
        if kind.is_unusual:
            return None
        claims = read_claims(scope["headers"])
        if claims is not None and (self._asks_for_trust or claims.malformed):  # which would be counted twice
            return None
        now = driver.clock()
        request, vouched = middleware.intake.requests(scope, kind.request, kind.tier_is_ruled, claims, now)
        if request is not self._refused or now > self._expected_until:
            if not driver.expects_refusal(request, now):
                return None
            self._refused, self._expected_until = request, now + FRESH
        answer = driver.offer(request, now, driver.paced and pacer.must_park(request, now))
        return answer, request, vouched, claims

    def last_lines(self) -> bytes:
        """The headers that a refusal would get on its way out."""
        report = None if self._driver is None else self._driver.load_report
        return self._cors_lines if report is None else as_lines([report.header()]) + self._cors_lines

    def hand_over(self, scope: Scope, offer: Offer) -> App:
        """The app to run for a request that has its permit or ticket already."""
        self._middleware.offered[id(scope)] = offer
        return self._serve

    def note_task(self) -> None:
        """Call once the server has made the task for such a request."""
        assert self.pacer is not None
        self.pacer.let_tasks_go_first()

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        finally:  # the middleware has not taken it if shedding was switched off meanwhile, or a layer failed
            answer = self._middleware.offered.pop(id(scope), [None])[0]
            if isinstance(answer, Ticket):
                self._middleware.shedder.driver.withdraw(answer)
            elif isinstance(answer, Permit):
                self._middleware.shedder.driver.vacate(answer)


def _obstacle_in(options: HttpOptions) -> str | None:
    if callable(options.rules):
        return "rules that are a function may need the app"
    if callable(options.tenant) or options.tenant == "user":
        return "the tenant is known only inside the app"
    return "the hold option keeps refusals back" if options.hold else None
