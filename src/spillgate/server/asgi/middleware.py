"""`ShedMiddleware`: pure ASGI, for any framework on an asyncio server."""

from asyncio import AbstractEventLoop, CancelledError, current_task, get_running_loop
from collections.abc import Awaitable, Callable
from functools import cached_property
from sys import modules
from typing import TypedDict, Unpack

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import Request
from spillgate.runtime.context import CURRENT, RequestContext
from spillgate.runtime.pacer import Pacer
from spillgate.runtime.serving import Serving, ServingOnPass
from spillgate.runtime.shedder import Shedder
from spillgate.server.agents import agents_are_possible
from spillgate.server.asgi.answers import RefusalDelay, reporting_load, send_answer, send_not_ready
from spillgate.server.asgi.cors import answer_through, cors_inside
from spillgate.server.asgi.exchange import Exchange, Stalls, promising_nothing, run_until_useless
from spillgate.server.asgi.inbox import READ_AHEAD, Inbox, may_read_ahead, peek, wait_in_queue
from spillgate.server.asgi.startup import built_by_starlette, check_names, fail_startup
from spillgate.server.asgi.types import App, Receive, Scope, Send
from spillgate.server.http.classifier import KIND, Classifier, RequestKind, Rules
from spillgate.server.http.headers import expects_continue, header, tenant_header
from spillgate.server.http.options import HttpOptions
from spillgate.server.http.wrapping import has_a_shedder, routers_under
from spillgate.server.identity import Identity, identifier
from spillgate.server.intake import Intake
from spillgate.server.rules import is_readiness
from spillgate.system.spans import SDK, note_decision
from spillgate.terms import SERVED, Reason, Refusal
from spillgate.wire.claims import Claims, read_claims
from spillgate.wire.refusals import Headers, RefusalWriter

EXPIRED, CUT = Refusal(Reason.EXPIRED), Refusal(Reason.DRAINING)

# The gate's answer, the request that was offered, the one that its handler sees, and what its headers say.
Offer = tuple[Permit | Ticket | Refusal, Request, Request, Claims | None]


class _NoMore(TypedDict):
    """Unknown options are taken in only to be reported; type checkers still flag them."""


class ShedMiddleware:
    """Sheds overload in front of an ASGI app: `app.add_middleware(ShedMiddleware)`.

    An option that is not given comes from the shedder's settings, and is otherwise off.

    Args:
        shedder: For a fixed limit or other options, or to read its `snapshot()`.
        rules: Criticality, lane or exemption: by patterns such as "POST /orders/*", or by a function.
        trust: Whether callers' headers may raise their tier and be passed on; or a function of the scope.
        tenant: Who is calling: "user" for the authenticated one, "header:X-Name" for a header that a gateway
            sets, "app" if the app calls `identify()`, or a function of the scope.
        status: 503, the default, or 429, for overload.
        cancel: Cancel a handler when its caller hangs up or a trusted deadline passes, even mid-write.
        hold: Seconds to keep a refusal back, which slows callers that retry at once.
    """

    spillgate_sheds = True  # tells an outer ShedMiddleware to leave this app's agents to this one

    def __init__(
        self,
        app: App,
        *,
        shedder: Shedder | None = None,
        rules: Rules | None = None,
        trust: bool | Callable[[Scope], bool] | None = None,
        tenant: Identity[Scope] | None = None,
        status: int | None = None,
        cancel: bool | None = None,
        hold: float | None = None,
        **unknown: Unpack[_NoMore],
    ) -> None:
        self.app = app
        self.mistake: Exception | None = None
        try:
            check_names(shedder, unknown)
            self.shedder = shedder or Shedder()
            given = {
                "rules": rules,
                "trust": trust,
                "tenant": tenant,
                "status": status,
                "cancel": cancel,
                "hold": hold,
            }
            options = self.options = HttpOptions.of(given, self.shedder.config.options.http)
            self._classifier = Classifier(app, options.rules, self.shedder.driver.keeper, self._guard_agents)
            driver, later = self.shedder.driver, options.tenant == "app"
            identify = identifier(None if later else options.tenant, _user_in, tenant_header, driver)
            self.intake = Intake(driver, options.trust, identify, named_later=later)
        except (TypeError, ValueError, ImportError) as mistake:
            if not built_by_starlette():
                raise
            self.mistake = mistake
            return
        self._driver = self.shedder.driver
        self.classify: Callable[[Scope, Scope], RequestKind] = self._classifier.classify
        self.writer = RefusalWriter(options.status)
        self.offered: dict[int, Offer] = {}  # requests that the door has offered, by `id()` of scope
        self._holding = RefusalDelay(options.hold) if options.hold else None
        self._cancel = options.cancel
        self._seeks_agents = False
        self._loops: dict[AbstractEventLoop, tuple[Pacer, Stalls]] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        # Every request takes this path, so its common case is kept in one frame.
        if self.mistake is not None:
            return await fail_startup(scope, receive, send, self.mistake)
        driver, http = self._driver, scope["type"] == "http"
        if driver.off or not (http or scope["type"] == "websocket"):
            if scope["type"] == "lifespan":
                self._guard_agents()
            return await self.app(scope, receive, send)
        if driver.load_report is not None:
            send = reporting_load(send, driver.load_report)
        kind = self.classify(scope, scope)
        if kind.is_unusual:
            if kind.unguarded:
                scope[KIND] = kind
                return await self.app(scope, receive, send)
            if kind.exempt is not None and kind.exempt(scope):
                if driver.unready and is_readiness(scope["path"]):
                    return await send_not_ready(scope, send)
                return await self._run_exempt(kind.request, scope, receive, send)
            if kind.rule.route_by is not None and http and may_read_ahead(scope):
                body, _, receive = await peek(receive, READ_AHEAD)
                kind = self._classifier.by_content(kind, scope, body)
        loop, outer = get_running_loop(), CURRENT.get(None)
        task = current_task(loop)
        if outer is not None and outer.held_permit(driver, kind.own_lane, task):
            return await self.app(scope, receive, send)  # a mounted app that shares its parent's shedder

        pacer, stalls = self._loops.get(loop) or self._adopt(loop)
        serving: Serving | None = None
        answer: Permit | Ticket | Refusal | None = None
        if self.offered and id(scope) in self.offered:
            answer, request, vouched, claims = self.offered.pop(id(scope))
        else:
            now, claims = driver.clock(), read_claims(scope["headers"])
            request, vouched = self.intake.requests(scope, kind.request, kind.tier_is_ruled, claims, now)
            park = driver.paced and http and pacer.must_park(request, now)
            passes = None if park or outer else driver.passes.get((request.lane, request.route))
            if passes is not None and passes.admits(request, now):
                serving = ServingOnPass(driver, passes, request, vouched, now, task)
            else:
                answer = driver.offer(request, now, park)

        inbox = permit = exchange = None
        listening = self._cancel and driver.enforcing
        if serving is None:
            if type(offered := answer) is Ticket:
                answer, inbox = await wait_in_queue(driver, offered, scope, receive)
            if SDK in modules:
                note_decision(request, offered, answer, driver.clock, scope["headers"])
            if type(answer) is Refusal:
                if self._holding is not None:
                    answer = await self._holding.keep(answer, request.deadline - driver.clock())
                attempt_id = claims.attempt_id if claims else None
                await self._refuse(scope, send, answer, self.writer.write(answer, attempt_id))
            if type(answer) is not Permit:
                return None
            serving, permit, listening = Serving(driver, answer, vouched), answer, listening or answer.watched
            serving.begin(task, outer)
        elif SDK in modules:
            note_decision(request, None, serving, driver.clock, scope["headers"])
        try:
            if inbox is not None or (listening and http):
                inbox = inbox or Inbox(receive)
                receive = inbox.receive
            if not http:
                return await self.app(scope, receive, promising_nothing(send, serving))
            exchange = Exchange(driver, stalls, permit, serving, scope, receive, send)
            if listening:
                await self._serve(scope, send, exchange, None if expects_continue(scope) else inbox, serving)
            else:
                await self.app(scope, exchange.receive, exchange.send)
            if exchange.withheld:
                await exchange.flush()
            if kind.note_success is not None and serving.permit and serving.permit.outcome is SERVED:
                kind.note_success()
        except BaseException as error:
            serving.note_error(error)
            if (refusal := serving.refusal) is None or exchange is None or exchange.answering:
                if exchange is not None and exchange.withheld:
                    await exchange.flush()
                elif exchange is not None and not exchange.answering and self._is_a_shutdown(error):
                    await self._refuse(scope, send, CUT, self.writer.write_unfinished(CUT))
                raise
            confides = self.intake.confides_in(scope, claims)
            await self._refuse(scope, send, refusal, self.writer.write_unfinished(refusal, confides))
        finally:
            serving.finish()
            if inbox is not None:
                inbox.close()

    def _is_a_shutdown(self, error: BaseException) -> bool:
        """Whether the server has cancelled the work to stop. Its own 500 would get the request sent again."""
        return isinstance(error, CancelledError) and (self._driver.unready or "shutdown" in str(error))

    def _guard_agents(self) -> None:
        """Guard the app's A2A agents. Their tasks outlive requests, so a limit on requests misses them."""
        if agents_are_possible() and not (self._seeks_agents or self.shedder.config.sources.switched_off):
            self._seeks_agents = True
            if next(routers_under(self.app, has_a_shedder), None) is not None:
                from spillgate.server.a2a.setup import adopt_agents  # it needs Starlette

                adopt_agents(
                    self.app, self.shedder, self.intake, self.options, self._classifier.forget_routes
                )

    def reword(
        self, scope: Scope, refusal: Refusal, answer: tuple[int, Headers, bytes]
    ) -> tuple[int, Headers, bytes]:
        """Returns the answer to send. A subclass overrides this to use its protocol's error shape."""
        return answer

    def _refuse(
        self, scope: Scope, send: Send, refusal: Refusal, answer: tuple[int, Headers, bytes]
    ) -> Awaitable[None]:
        answer = self.reword(scope, refusal, answer)
        if self._cors is None or header(scope, b"origin") is None:
            return send_answer(scope, send, *answer)
        return answer_through(
            self._cors, lambda scope, _, send: send_answer(scope, send, *answer), scope, send
        )

    @cached_property
    def _cors(self) -> object:
        return cors_inside(self.app)

    async def _serve(
        self, scope: Scope, send: Send, exchange: Exchange, inbox: Inbox | None, context: RequestContext
    ) -> None:
        """Run the app. With an inbox, listen meanwhile for the caller to hang up."""
        if not (self._cancel and self._driver.enforcing):
            if inbox is not None:
                inbox.listen(exchange.hung_up)
            await self.app(scope, exchange.receive, exchange.send)
        elif await run_until_useless(self.app, scope, exchange, inbox, context.time_left):
            exchange.abandon()
            if not exchange.answering and not (inbox and inbox.gone):
                await self._refuse(scope, send, EXPIRED, self.writer.write_unfinished(EXPIRED))

    async def _run_exempt(self, request: Request, scope: Scope, receive: Receive, send: Send) -> None:
        """Run an exempt request, with a context but no permit."""
        serving = Serving(self._driver, None, request)
        serving.begin(None, None)
        try:
            await self.app(scope, receive, promising_nothing(send))
        finally:
            serving.finish()

    def _adopt(self, loop: AbstractEventLoop) -> tuple[Pacer, Stalls]:
        self._loops = {known: parts for known, parts in self._loops.items() if not known.is_closed()}
        return self._loops.setdefault(loop, (self._driver.pacer(loop), Stalls(loop)))


def _user_in(scope: Scope) -> object:
    """The name of the user whom Starlette's AuthenticationMiddleware, or one like it, has found."""
    if "user" not in scope:
        raise LookupError("no user is known yet; add the authentication middleware after ShedMiddleware")
    if not (user := scope["user"]).is_authenticated:
        return None
    try:
        return user.identity
    except (NotImplementedError, AttributeError):  # many define only a name
        return user.display_name
