"""`ShedMiddleware` for WSGI. It imports no framework."""

import select
import socket
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from math import inf
from typing import Any
from weakref import WeakSet
from wsgiref.types import StartResponse, WSGIApplication, WSGIEnvironment

from spillgate.admission.lane import BRIEF, Permit, Ticket
from spillgate.admission.request import SUBSCRIPTIONS
from spillgate.config.checks import require
from spillgate.runtime.context import current, owner
from spillgate.runtime.load_report import LoadReport
from spillgate.runtime.serving import Pieces, Serving
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.inbox import may_read_ahead
from spillgate.server.http.classifier import Classifier
from spillgate.server.http.headers import body_length
from spillgate.server.http.options import HttpOptions
from spillgate.server.identity import Identity, identifier
from spillgate.server.intake import Intake
from spillgate.server.rules import Ruling, is_probe, is_readiness
from spillgate.server.wsgi.translation import answer_with, as_scope, as_text, peek_at
from spillgate.server.wsgi.warnings import SetUpCheck
from spillgate.system.spans import note_decision
from spillgate.terms import Outcome, Reason, Refusal
from spillgate.wire.claims import Claims, read_claims
from spillgate.wire.refusals import DO_NOT_RETRY, NOT_RELAYED, RefusalWriter
from spillgate.wire.replies import ORIGIN

# A server may put two functions here, to run requests and health checks on threads of its choice.
RUNNERS = "spillgate.runners"
SUBSCRIBED = "spillgate.subscribed"  # for that server: the answer is a subscription, with no slot
SIZED = "spillgate.sized"  # for that server: the answer's length is known
NOT_RUN = "spillgate.not_run"  # for that server: the app was never called
HUNG_UP = getattr(select, "POLLRDHUP", 0)  # Linux tells of a hang-up that comes after an unread body

Runner = Callable[[Callable[[StartResponse], Iterable[bytes]], StartResponse], Iterable[bytes]]
Rules = Mapping[str, Ruling] | Callable[[WSGIEnvironment], Ruling | None]

instances: "WeakSet[ShedMiddleware]" = WeakSet()


class ShedMiddleware:
    """Sheds overload in front of a WSGI app.

    The options are the ASGI one's, with functions of the environ. `pages` are WSGI apps by their paths,
    such as the metrics and the status page. They are served however full the service is.
    """

    def __init__(
        self,
        app: WSGIApplication,
        *,
        shedder: Shedder | None = None,
        rules: Rules | None = None,
        trust: bool | Callable[[WSGIEnvironment], bool] | None = None,
        tenant: Identity[WSGIEnvironment] | None = None,
        status: int | None = None,
        pages: Mapping[str, WSGIApplication] | None = None,
    ) -> None:
        require(isinstance(pages, Mapping | None), "pages", "a mapping of paths to WSGI apps", pages)
        require(isinstance(shedder, Shedder | None), "shedder", "a Shedder", shedder)
        self.app = app
        self._pages = {path.rstrip("/"): page for path, page in (pages or {}).items()}
        self.shedder = shedder or Shedder()
        self._driver = self.shedder.driver
        given = {"rules": rules, "trust": trust, "tenant": tenant, "status": status}
        options = HttpOptions.of(given, self.shedder.config.options.http)
        require(not (options.cancel or options.hold), "cancel and hold", "unset for WSGI", "the settings")
        self._classifier = Classifier(app, options.rules, self.shedder.driver.keeper)
        self._intake = Intake(
            self._driver, options.trust, identifier(options.tenant, _user_in, _header_in, self._driver)
        )
        self._writer = RefusalWriter(options.status)
        self._check = SetUpCheck(self.shedder, trusts=bool(options.trust))
        instances.add(self)

    def __call__(self, environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
        driver = self._driver
        run, run_probe = environ.pop(RUNNERS, (_run_here, _run_here))
        self._check.first_request(environ)
        if driver.load_report is not None:
            start_response = _reporting_load(start_response, driver.load_report)
        scope = as_scope(environ)
        if self._pages and (page := self._pages.get(scope["path"].rstrip("/"))) is not None:
            shown: Iterable[bytes] = run_probe(partial(page, environ), start_response)
            return shown
        kind = self._classifier.classify(scope, environ)
        if current().held_permit(driver, kind.own_lane, owner()):  # a mounted app that shares the shedder
            return self.app(environ, start_response)
        if driver.off or (kind.exempt is not None and kind.exempt(scope)):
            if driver.unready and is_readiness(scope["path"]):
                refusal = RefusalWriter(503).write(Refusal(Reason.DRAINING), None)
                return answer_with(environ, start_response, *refusal)
            runner: Runner = run_probe if is_probe(scope["path"]) and not driver.off else run
            return runner(lambda start: self.app(environ, _promising_nothing(start)), start_response)

        if kind.rule.route_by is not None and may_read_ahead(scope):
            kind = self._classifier.by_content(kind, scope, peek_at(environ, body_length(scope) or 0))
        now, claims = driver.clock(), read_claims(scope["headers"])
        request, vouched = self._intake.requests(environ, kind.request, kind.tier_is_ruled, claims, now)
        answer = driver.offer(request, now)
        attempt_id, queued = claims.attempt_id if claims else None, isinstance(answer, Ticket)
        decided = driver.wait_on_thread(answer) if isinstance(answer, Ticket) else answer
        note_decision(request, answer, decided, driver.clock, scope["headers"])
        if not isinstance(decided, Permit):
            return self._refuse(environ, start_response, decided, attempt_id)
        permit, serving = decided, Serving(driver, decided, vouched)

        def serve(start: StartResponse) -> Iterable[bytes]:
            waited = queued or driver.clock() - now + request.age > BRIEF  # or for a thread, or in front
            if waited and _has_left(environ) and driver.left_before_start(permit):
                return self._refuse(environ, start, Refusal(Reason.STALE), attempt_id)
            body = self._serve(environ, serving, permit, claims, start)
            if kind.note_success is not None and permit.outcome is Outcome.SERVED:
                kind.note_success()
            return body

        try:
            body: Iterable[bytes] = run(serve, start_response)
        except BaseException:
            serving.finish()
            raise
        return body

    def _refuse(
        self, environ: WSGIEnvironment, start: StartResponse, refusal: Refusal, attempt_id: bytes | None
    ) -> Iterable[bytes]:
        environ[NOT_RUN] = True
        return answer_with(environ, start, *self._writer.write(refusal, attempt_id))

    def _serve(
        self,
        environ: WSGIEnvironment,
        serving: Serving,
        permit: Permit,
        claims: Claims | None,
        start_response: StartResponse,
    ) -> Iterable[bytes]:
        driver = self._driver

        def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
            if permit.request.deadline != inf:
                serving.note_answer()
            if permit.watched and _has_left(environ):
                permit.hang_up()
            code, named = int(status[:3]), {name.lower(): value for name, value in headers}
            environ[SIZED] = "content-length" in named
            serving.awaits_piece = not environ[SIZED]
            if code >= 400 and serving.note_error_status(code) and DO_NOT_RETRY[0].decode() not in named:
                headers = [*headers, *as_text([DO_NOT_RETRY])]
            events = named.get("content-type", "").lower().startswith("text/event-stream")
            if events and environ["REQUEST_METHOD"] == "GET":
                driver.move(permit, SUBSCRIPTIONS)
            environ[SUBSCRIBED] = permit.route is not None and permit.route.lane.name == SUBSCRIPTIONS
            if environ[SUBSCRIBED]:
                serving.lift_deadline()
            headers = _relayable(headers)
            # Flask and Django answer an escaped refusal themselves.
            if code >= 500 and permit.origin and self._intake.confides_in(environ, claims):
                headers.append((ORIGIN, permit.origin))
            return start_response(status, headers, *error)

        try:
            with serving:
                body = self.app(environ, start)
        except Exception as error:
            if serving.refusal is None:
                raise
            serving.finish()
            failure = type(error), error, error.__traceback__
            answer = self._writer.write_unfinished(serving.refusal, self._intake.confides_in(environ, claims))
            return answer_with(environ, start_response, *answer, failure)
        wrapper = environ.get("wsgi.file_wrapper")
        if isinstance(body, list | tuple) or (isinstance(wrapper, type) and isinstance(body, wrapper)):
            serving.finish()  # all that is left is to wait for the caller to read it
            return body
        return Pieces(body, serving, serving.finish)


def _run_here(
    app: Callable[[StartResponse], Iterable[bytes]], start_response: StartResponse
) -> Iterable[bytes]:
    return app(start_response)


def _user_in(environ: WSGIEnvironment) -> str | None:
    return environ.get("REMOTE_USER")


def _header_in(environ: WSGIEnvironment, name: bytes, is_secret: bool) -> bytes:
    """As `tenant_header`. Servers join repeated headers with commas."""
    key = "HTTP_" + name.decode().upper().replace("-", "_")
    values: list[str] = environ.get(key, "").split(",")
    if is_secret and len(values) > 1 and "=" not in values[0].rstrip("="):  # or it is one with parameters
        environ[key] = values[-1] = values[0]
    return values[-1].encode("latin-1", "replace")


def _has_left(environ: WSGIEnvironment) -> bool:
    """Whether the caller has hung up. WSGI has no way to ask, but gunicorn shows its socket."""
    try:
        caller, poller = environ["gunicorn.socket"], select.poll()
        poller.register(caller, select.POLLIN | HUNG_UP)  # gevent's sockets wait in spite of MSG_DONTWAIT
        return any(event & HUNG_UP or not caller.recv(1, socket.MSG_PEEK) for _, event in poller.poll(0))
    except ConnectionError:
        return True
    except (KeyError, OSError, ValueError):  # another server, or TLS
        return False


def _relayable(headers: list[tuple[str, str]]) -> list[tuple[str, str]]:
    return [pair for pair in headers if pair[0].lower().encode() not in NOT_RELAYED]


def _promising_nothing(start_response: StartResponse) -> Any:
    return lambda status, headers, *error: start_response(status, _relayable(headers), *error)


def _reporting_load(start_response: StartResponse, report: LoadReport) -> Any:
    def start(status: str, headers: list[tuple[str, str]], *error: Any) -> Any:
        ours = report.as_text()
        return start_response(
            status, [*(pair for pair in headers if pair[0].lower() != ours[0]), ours], *error
        )

    return start
