"""What both interceptors share: from a call to a request, and from its end to an outcome or a status."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import closing
from dataclasses import dataclass, replace
from typing import Any

import grpc

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import DEFAULT_LANE, Request
from spillgate.config.checks import is_plain_function, require
from spillgate.runtime.driver import Driver
from spillgate.runtime.serving import Pieces, Serving
from spillgate.runtime.shedder import Shedder
from spillgate.server.agents import agent_behind, is_guarded
from spillgate.server.identity import Identity, identifier
from spillgate.server.intake import Intake
from spillgate.server.rules import NO_RULE, Rule, RuleTable, Ruling, as_rule
from spillgate.system import spans
from spillgate.system.log import Hook
from spillgate.terms import Outcome, Refusal
from spillgate.wire.claims import Claims
from spillgate.wire.grpc import (
    CALLERS_FAULTS,
    DO_NOT_RETRY,
    NO_DEADLINE,
    last_value,
    read_metadata,
    refusal_trailers,
    status_name,
)
from spillgate.wire.refusals import DETAILS

HEALTH = "/grpc.health.v1.Health/"
SHAPES = ("unary_unary", "unary_stream", "stream_unary", "stream_stream")

Details = Any  # grpc's HandlerCallDetails: `method` and `invocation_metadata`
Behaviour = Callable[..., Any]
Rules = Mapping[str, Ruling] | Callable[[Details], Ruling | None]


class Admissions:
    """The options are those of `ShedMiddleware`, with functions of the call's `HandlerCallDetails`."""

    def __init__(
        self,
        *,
        shedder: Shedder | None = None,
        rules: Rules | None = None,
        trust: bool | Callable[[Details], bool] = False,
        tenant: Identity[Details] | None = None,
    ) -> None:
        require(isinstance(shedder, Shedder | None), "shedder", "a Shedder", shedder)
        allowed = (
            'a mapping such as {"/shop.Orders/*": "sheddable"}, or a plain function of the call\'s details'
        )
        require(isinstance(rules, Mapping | None) or is_plain_function(rules), "rules", allowed, rules)
        self.shedder = shedder or Shedder()
        self.driver = self.shedder.driver
        table = RuleTable(rules if isinstance(rules, Mapping) else {})
        find = rules if callable(rules) else lambda details: table.find("POST", details.method)
        self._rule = Hook("rules", lambda details: as_rule(find(details)), NO_RULE) if rules else None
        identify = identifier(
            tenant, None, lambda details, name, _: last_value(details.invocation_metadata, name), self.driver
        )
        self._intake = Intake(self.driver, trust, identify)

    def rule_for(self, details: Details, handler: Any) -> Rule | None:
        """The call's rule, or None if the call is to pass unguarded."""
        if handler is None or self.driver.off or is_guarded(agent_behind(behaviour_of(handler))):
            return None
        rule = NO_RULE if self._rule is None else self._rule(details)
        exempt = details.method.startswith(HEALTH) if rule.exempt is None else rule.exempt
        return None if exempt else rule

    def call(self, details: Details, rule: Rule, time_remaining: float | None) -> "ServerCall":
        return self._call(details, rule, read_metadata(details.invocation_metadata, time_remaining))

    def early_call(self, details: Details, rule: Rule) -> "ServerCall":
        """For a call whose deadline is not known yet. It may have one, so trust is settled in any case."""
        return self._call(details, rule, read_metadata(details.invocation_metadata, None) or Claims())

    def _call(self, details: Details, rule: Rule, claims: Claims | None) -> "ServerCall":
        ruled = rule.request(details.method, rule.lane or DEFAULT_LANE)
        requests = self._intake.requests(
            details, ruled, rule.criticality is not None, claims, self.driver.clock()
        )
        return ServerCall(self.driver, *requests, claims.attempt_id if claims else None)


@dataclass(slots=True)
class ServerCall:
    driver: Driver
    request: Request
    vouched: Request
    attempt_id: bytes | None
    answer: Permit | Ticket | Refusal | None = None
    ticket: Ticket | None = None  # if it has waited before it got a thread

    def refusal(self, context: Any) -> tuple[Any, str, tuple[Any, ...]]:
        """The code, details and trailers for a call that was not admitted."""
        assert isinstance(self.answer, Refusal)
        return *_status(self.answer), (
            *refusal_trailers(self.answer, self.attempt_id, context.time_remaining()),
            *load_trailers(self.driver),
        )

    def learn_deadline(self, time_remaining: float | None) -> None:
        """Give the handler a deadline that is known only after admission, if the caller is trusted.

        `vouched` is the same object as `request` only for a trusted caller.
        """
        request = self.request
        if self.vouched is request and time_remaining is not None and time_remaining < NO_DEADLINE:
            deadline = self.driver.clock() + time_remaining - request.age
            self.vouched = replace(request, deadline=min(request.deadline, deadline))

    def serving(self, context: Any) -> Serving:
        assert isinstance(self.answer, Permit)
        if self.driver.load_report is not None:  # first, so that a handler's own trailers are never replaced
            context.set_trailing_metadata(load_trailers(self.driver))
        return Serving(self.driver, self.answer, self.vouched)

    def run(self, behaviour: Behaviour, streams: bool, argument: Any, context: Any) -> Any:
        """Run the handler on this thread, after waiting for admission if the call has no answer yet."""
        if self.answer is None:
            self.answer = self.driver.offer(self.request, self.driver.clock())
        if isinstance(offered := self.answer, Ticket):
            self.answer = self.driver.wait_on_thread(offered)
        spans.note_decision(self.request, self.ticket or offered, self.answer, self.driver.clock)
        if not isinstance(self.answer, Permit):
            _abort(context, *self.refusal(context))
        if streams:
            return self._pieces(behaviour, argument, context)
        serving = self.serving(context)
        with _Concluding(serving, context), serving:
            return behaviour(argument, context)

    def _pieces(self, behaviour: Behaviour, argument: Any, context: Any) -> Iterator[Any]:
        serving = self.serving(context)
        with _Concluding(serving, context):
            with serving:
                result = behaviour(argument, context)
            with closing(Pieces(result, serving, lambda: None)) as pieces:
                yield from pieces


@dataclass(slots=True)
class _Concluding:
    """Ends a call on a thread. If a refusal made the handler fail, the call gets that refusal's status."""

    serving: Serving
    context: Any

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        try:
            if isinstance(error, Exception) and self.serving.refusal is not None:
                _abort(self.context, *unfinished(self.serving.refusal))
        finally:
            conclude(self.serving, self.context)


def load_trailers(driver: Driver) -> tuple[tuple[str, str], ...]:
    return () if driver.load_report is None else (driver.load_report.as_text(),)


def unfinished(refusal: Refusal) -> tuple[Any, str, tuple[Any, ...]]:
    """The code, details and trailers for a handler that began, and then failed because of a refusal."""
    return *_status(refusal), (DO_NOT_RETRY,)


def conclude(serving: Serving, context: Any) -> None:
    code = getattr(getattr(context, "code", lambda: None)(), "name", "OK")
    if code != "OK" and serving.refusal is None:
        serving.count_as(Outcome.DECLINED if code in CALLERS_FAULTS else Outcome.FAILED)
    elif not getattr(context, "is_active", lambda: True)():
        serving.count_as(Outcome.ABANDONED)
    serving.finish()


def _status(refusal: Refusal) -> tuple[Any, str]:
    return grpc.StatusCode[status_name(refusal)], DETAILS[refusal.reason]


def _abort(context: Any, code: Any, details: str, trailers: tuple[Any, ...]) -> None:
    context.set_trailing_metadata(trailers)
    context.abort(code, details)
    raise grpc.aio.AbortError  # under an aio server, a thread's abort returns


def _shape_of(handler: Any) -> str:
    return SHAPES[2 * handler.request_streaming + handler.response_streaming]


def behaviour_of(handler: Any) -> Any:
    return getattr(handler, _shape_of(handler))


def with_behaviour(handler: Any, behaviour: Behaviour) -> Any:
    build = getattr(grpc, f"{_shape_of(handler)}_rpc_method_handler")
    return build(behaviour, handler.request_deserializer, handler.response_serializer)
