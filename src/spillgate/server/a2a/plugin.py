"""Admits each call to an agent, before the SDK stores or changes anything."""

from collections.abc import Callable
from dataclasses import replace
from math import inf
from typing import Any, NoReturn, Protocol
from weakref import WeakValueDictionary

from a2a.plugins import ServerPlugin, ServerRequest, ServerResponse
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.utils.errors import A2AError, InternalError

from spillgate.admission.lane import Permit
from spillgate.admission.request import DEFAULT_LANE, READS, SUBSCRIPTIONS, Request
from spillgate.runtime.driver import Driver
from spillgate.runtime.escapes import outcome_of
from spillgate.runtime.log import Hook, logger
from spillgate.runtime.shedder import Shedder
from spillgate.runtime.waiting import admit
from spillgate.server.a2a.execution import EXECUTION, TERMINAL, Execution, Line
from spillgate.server.a2a.http import EXCHANGE
from spillgate.server.intake import Intake
from spillgate.server.rules import NO_RULE, Rule, Ruling, as_rule
from spillgate.terms import Outcome, Reason, Refusal, Refused
from spillgate.wire.claims import Claims

MESSAGES = ("send_message", "send_message_streaming")
NEVER_REFUSED = ("cancel_task", "get_extended_agent_card")
MOST_IN_LINE = 100  # messages that wait for one task's execution to end

_PERMIT = "spillgate.permit"
_HALF_SET_UP = "Spillgate guards this agent's handler but not this app; pass the app to protect()"


class Binding(Protocol):
    """The way by which a call came."""

    def claims(self) -> Claims | None: ...

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        """None if the caller left meanwhile."""

    def on_hang_up(self, callback: Callable[[], None]) -> None: ...

    async def refuse(
        self, refusal: Refusal, attempt_id: bytes | None, context: ServerCallContext
    ) -> NoReturn: ...


class Direct:
    """A call to the handler by code in this process."""

    def claims(self) -> Claims | None:
        return None

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        return await admit(driver, request, paced=False)

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        pass

    async def refuse(
        self, refusal: Refusal, attempt_id: bytes | None, context: ServerCallContext
    ) -> NoReturn:
        raise Refused(refusal.reason, refusal.retry_after)


class AdmissionPlugin(ServerPlugin):
    name = "spillgate"

    def __init__(
        self,
        handler: DefaultRequestHandler,
        shedder: Shedder,
        rules: Callable[[ServerRequest], Ruling | None] | None,
        intake: Intake[ServerCallContext],
        cancel: bool,
    ) -> None:
        self._store = handler.task_store
        self._driver = shedder.driver
        self._rule = Hook("rules", lambda request: as_rule(rules and rules(request)), NO_RULE)
        self._intake = intake
        self._cancel = cancel
        self._lines: WeakValueDictionary[str, Line] = WeakValueDictionary()

    async def before_handler_run(self, call: ServerRequest) -> None:
        if self._driver.off:
            return
        binding, state, driver = _binding_of(call.context), call.context.state, self._driver
        rule = self._rule(call)
        if call.method in NEVER_REFUSED or rule.exempt:
            return
        is_message = call.method in MESSAGES
        lane = _lane_of(call.method, rule)
        claims = binding.claims()
        request, vouched = self._requests(call, rule, lane, claims)
        line = self._lines.get(call.payload.message.task_id) if is_message else None
        if is_message and await self._is_open(call.payload.message.task_id, call.context):
            request = replace(request, follow_up=True, inner=True)
        elif not is_message:
            request = replace(request, inner=True)
        answer: Permit | Refusal | None = Refusal(Reason.OVERLOAD, 1.0)
        if line is None or len(line.waiting) < MOST_IN_LINE or not driver.enforcing:
            answer = await binding.admit(driver, request, driver.paced and lane != SUBSCRIPTIONS)
        if not isinstance(answer, Permit):
            await binding.refuse(
                answer or Refusal(Reason.STALE), claims.attempt_id if claims else None, call.context
            )
        elif not is_message:
            state[_PERMIT] = answer
        else:
            cancel = self._cancel and driver.enforcing
            execution = state[EXECUTION] = Execution(driver, answer, vouched, self._lines, cancel)
            execution.join_line(call.payload.message.task_id)
            if answer.watched and not call.payload.configuration.return_immediately:
                binding.on_hang_up(execution.hung_up)

    def _requests(
        self, call: ServerRequest, rule: Rule, lane: str, claims: Claims | None
    ) -> tuple[Request, Request]:
        """A task that returns at once outlives its call, whose timeout then bounds only its wait."""
        now, wait_left = self._driver.clock(), inf
        if claims is not None:
            if call.method == "send_message" and call.payload.configuration.return_immediately:
                wait_left, claims.time_left = claims.time_left, inf
            claims.time_left = min(claims.time_left, claims.task_time_left)
        ruled = rule.request("message" if call.method in MESSAGES else call.method, lane)
        request, vouched = self._intake.requests(
            call.context, ruled, rule.criticality is not None, claims, now
        )
        if (answer_by := now + wait_left - request.age) < request.deadline:
            request = replace(request, deadline=answer_by, detached=True)
        return request, vouched

    async def _is_open(self, task_id: str, context: ServerCallContext) -> bool:
        """Anyone can write a task id, so only the store's word earns a place in front."""
        stored: Any = await self._store.get(task_id, context) if task_id else None
        return stored is not None and getattr(stored, "task", stored).status.state not in TERMINAL

    async def after_handler_run(self, response: ServerResponse) -> None:
        if not response.is_final:
            return
        state, error = response.context.state, response.error
        outcome = (
            Outcome.DECLINED
            if isinstance(error, A2AError)
            else outcome_of(error)
            if error
            else Outcome.SERVED
        )
        if (permit := state.pop(_PERMIT, None)) is not None:
            permit.outcome = outcome
            self._driver.release(permit)
        if (execution := state.get(EXECUTION)) is not None:
            execution.call_ended()


def _lane_of(method: str, rule: Rule) -> str:
    if method in MESSAGES:
        return rule.lane or DEFAULT_LANE
    return SUBSCRIPTIONS if method == "subscribe" else READS


def _binding_of(context: ServerCallContext) -> Binding:
    if "grpc_context" in context.state:
        from spillgate.server.a2a.grpc import GrpcCall  # only such an agent has grpcio

        return GrpcCall(context.state["grpc_context"])
    if (exchange := EXCHANGE.get(None)) is not None and exchange.claim(context):
        return exchange
    if exchange is None and "headers" in context.state:
        logger.error(_HALF_SET_UP)
        raise InternalError(message=_HALF_SET_UP)
    return Direct()
