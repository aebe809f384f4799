"""Admits each call to an agent, before its framework stores or changes anything."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from secrets import token_hex
from typing import Any, NamedTuple

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import DEFAULT_LANE, READS, SUBSCRIPTIONS, Request
from spillgate.runtime.context import current
from spillgate.runtime.driver import Driver
from spillgate.runtime.waiting import wait_for_turn
from spillgate.server.a2a.bindings import Binding
from spillgate.server.a2a.http import HTTP_BINDING
from spillgate.server.rules import Rule
from spillgate.terms import Reason, Refusal
from spillgate.wire.claims import Claims

MESSAGES = ("send_message", "send_message_streaming")
NEVER_REFUSED = ("cancel_task", "get_extended_agent_card")


@dataclass
class AgentCall:
    """A call, with the fields that a2a-sdk's plugins see from version 1.4."""

    method: str
    payload: Any
    context: Any  # the SDK's ServerCallContext, or one with the same `state` and `user`


def binding_of(context: Any) -> Binding:
    """Returns the call's transport. Ask only once: the first call to ask claims the HTTP request."""
    if "grpc_context" in context.state:
        from spillgate.server.a2a.grpc import GrpcBinding  # only such an agent has grpcio

        return GrpcBinding(context.state["grpc_context"])
    exchange = HTTP_BINDING.get(None)
    return exchange if exchange is not None and exchange.claim(context) else Binding()


@dataclass(frozen=True)
class Terms:
    """What the operator has said, to `protect()` or to a middleware that found the agent."""

    driver: Driver
    rule_for: Callable[[AgentCall], Rule]
    # `Intake.requests`, with the call's context for its source.
    requests: Callable[[Any, Request, bool, Claims | None, float], tuple[Request, Request]]
    cancel: bool
    explicit: bool  # given to `protect()`, so a faulty set-up is an error and not just a warning


class Admitted(NamedTuple):
    permit: Permit
    vouched: Request  # the request as the task sees it and passes it on; see `Intake.requests`


class AgentGuard:
    def __init__(self, terms: Terms, name: str) -> None:
        """`name` prefixes this agent's routes, to tell them from other agents' under the same shedder."""
        self.terms = terms
        self.driver = terms.driver
        self._name = name

    @property
    def cancels_late_work(self) -> bool:
        return self.terms.cancel and self.driver.enforcing

    async def admit(
        self,
        call: AgentCall,
        binding: Binding,
        *,
        task_time: Callable[[Claims], float],
        at_once: bool = False,
        follow_up: bool = False,
        crowded: bool = False,
    ) -> Admitted | None:
        """Admit a call, or return None if it needs no permit. A refusal is sent to the caller, then raises.

        Args:
            task_time: Which of the call's timeouts also bounds the task that it starts.
            at_once: The caller expects an answer before the task has ended.
            follow_up: The message is for a task that has not ended.
            crowded: Too many messages wait for that task already, so this one is refused.
        """
        driver, rule = self.driver, self.terms.rule_for(call)
        if call.method in NEVER_REFUSED or rule.exempt:
            return None
        claims, is_message = binding.claims() or Claims(), call.method in MESSAGES
        request, vouched = self._requests(call, rule, claims, task_time)
        if follow_up or not is_message:
            request = replace(request, follow_up=follow_up, inner=True)
        request.at_once, request.confides = at_once, request.trusted and not claims.is_outsider
        answer: Permit | Refusal | None
        if crowded and driver.enforcing:
            answer = Refusal(Reason.OVERLOAD, 1.0)
        elif is_message and (parent := current().parent_permit(driver, rule.lane)) is not None:
            # A guarded route of the app's own has made the call, and may hold the last slot.
            offered = driver.offer_inner(request, parent)
            answer = await wait_for_turn(driver, offered) if isinstance(offered, Ticket) else offered
        else:
            answer = await binding.admit(driver, request, driver.paced and request.lane != SUBSCRIPTIONS)
        if not isinstance(answer, Permit):
            await binding.refuse(answer or Refusal(Reason.STALE), claims.attempt_id, call.context)
        if is_message:
            # If the caller names no job, the task gets its own, so its calls are kept or shed together.
            vouched = replace(vouched, job=vouched.job or token_hex(8))
        return Admitted(answer, vouched)

    def _requests(
        self, call: AgentCall, rule: Rule, claims: Claims, task_time: Callable[[Claims], float]
    ) -> tuple[Request, Request]:
        """Returns the request to admit, and the one that the task sees.

        Where a task outlives its call, the call's timeout bounds only the wait for a slot.
        """
        now, wait_left = self.driver.clock(), claims.time_left
        seconds = min(task_time(claims), claims.task_time_left)
        claims.time_left = claims.task_time_left = claims.result_time_left = seconds
        if call.method in MESSAGES:
            route, lane = "message", rule.lane or DEFAULT_LANE
        else:
            route, lane = call.method, SUBSCRIPTIONS if call.method == "subscribe" else READS
        ruled = rule.request(f"{self._name} {route}".lstrip(), lane)
        request, vouched = self.terms.requests(call.context, ruled, rule.criticality is not None, claims, now)
        if (answer_by := now + wait_left - request.age) < request.deadline:
            request = replace(request, deadline=answer_by, detached=True)
        return request, vouched
