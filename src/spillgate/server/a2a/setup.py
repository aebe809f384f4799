"""`protect()`: the one call that guards an agent. A `ShedMiddleware` does the same by `adopt_agents()`."""

from collections.abc import Callable
from typing import Any, TypeVar

from spillgate.admission.request import Request
from spillgate.config.checks import is_plain_function, require
from spillgate.runtime.shedder import Shedder
from spillgate.server.a2a.finding import Protection, agents_under, guard_agent
from spillgate.server.a2a.guard import AgentCall, Terms
from spillgate.server.a2a.http import HTTP_BINDING
from spillgate.server.agents import is_guarded
from spillgate.server.asgi.types import Scope
from spillgate.server.http.classifier import KIND, RequestKind
from spillgate.server.http.headers import tenant_header
from spillgate.server.http.options import HttpOptions
from spillgate.server.http.wrapping import layers_of, routers_under
from spillgate.server.identity import Identity, identifier
from spillgate.server.intake import Intake
from spillgate.server.rules import NO_RULE, Rule, Ruling, as_rule
from spillgate.system.log import Hook, logger
from spillgate.wire.a2a import EXTENSION_URI
from spillgate.wire.claims import Claims
from spillgate.wire.grpc import last_value

A = TypeVar("A")


def protect(
    app: A,
    handler: object = None,
    *,
    shedder: Shedder | None = None,
    rules: Callable[[Any], Ruling | None] | None = None,
    trust: bool | Callable[[Any], bool] = False,
    tenant: Identity[Any] | None = None,
    cancel: bool = False,
) -> A:
    """Guard the agents in an app, on all of their bindings. The app is changed in place, and returned.

    Args:
        app: A Starlette or FastAPI app, as agent frameworks make them; None if `handler` serves gRPC alone.
        handler: The one request handler to guard. By default they are found by the app's routes.
        shedder: For a fixed limit or other options, or to read its `snapshot()`.
        rules: Gives a call its criticality, or a `Rule`.
        trust: Whether callers may raise their tier, name a job and have their deadline passed on.
        tenant: Who is calling: "user", "header:X-Name", or a function of the call's context. The protocol's
            own `tenant` field is not authenticated, and is not used.
        cancel: Stop an execution when a trusted deadline passes, even mid-write, and fail its task.
    """
    router = next((each for each, _ in routers_under(app)), None)
    allowed = "a Starlette or FastAPI app, or None with a handler that serves gRPC alone"
    require(router is not None or (app is None and handler is not None), "app", allowed, app)
    require(isinstance(shedder, Shedder | None), "shedder", "a Shedder", shedder)
    require(rules is None or is_plain_function(rules), "rules", "a plain function of the call", rules)
    require(isinstance(cancel, bool), "cancel", "True or False", cancel)
    _check_order(app, handler)
    shedder = shedder or Shedder()
    intake = Intake(shedder.driver, trust, identifier(tenant, _user_in, _header_in, shedder.driver))
    if shedder.config.sources.switched_off:
        return app
    settings = shedder.config.options.http
    for name, given in (("trust", trust), ("tenant", tenant), ("cancel", cancel)):
        if settings.get(name) and not given:
            logger.warning("the setting http.%s is for middleware; for an agent, pass it to protect()", name)

    rule_for = Hook("rules", lambda call: as_rule(rules and rules(call)), NO_RULE)
    terms = Terms(shedder.driver, rule_for, intake.requests, cancel, explicit=True)
    if handler is not None:
        guard_agent(handler, terms)
    if router is not None:
        Protection(router, shedder, terms, only=handler)
    return app


def _check_order(app: object, handler: object) -> None:
    agents = [agent for agent, _, _ in agents_under(app)]
    if is_guarded(handler) or (handler is None and agents and all(map(is_guarded, agents))):
        raise ValueError("this agent is protected already; call protect() once for each")
    if any(hasattr(each, "user_middleware") and each.middleware_stack is not None for each in layers_of(app)):
        raise RuntimeError("protect() must be called before the app starts")
    # A route's handler with no executor may well be a wrapper around this one.
    if (
        handler is not None
        and handler not in agents
        and any(hasattr(each, "agent_executor") for each in agents)
    ):
        raise ValueError("the app's A2A routes use another handler; add this one's routes before protect()")


def _user_in(context: Any) -> Any:
    return context.user.user_name if context.user.is_authenticated else None


def _header_in(context: Any, name: bytes, is_secret: bool) -> bytes | None:
    if "grpc_context" in context.state:
        return last_value(context.state["grpc_context"].invocation_metadata(), name)
    return tenant_header(HTTP_BINDING.get().scope, name, is_secret)


def adopt_agents(
    app: object, shedder: Shedder, intake: Intake[Scope], options: HttpOptions, on_news: Callable[[], None]
) -> None:
    """Guard the agents that no `protect()` does, with the options of a middleware around them."""
    strangers: Intake[object] = Intake(shedder.driver, False, None)

    def scope_of_call() -> Scope | None:
        """None for a call that did not come through the middleware, as over gRPC."""
        exchange = HTTP_BINDING.get(None)
        return exchange.scope if exchange is not None and KIND in exchange.scope else None

    def rule_for(call: AgentCall) -> Rule:
        if (scope := scope_of_call()) is None:
            return NO_RULE
        kind: RequestKind = scope[KIND]
        return kind.rule_for(scope)

    def requests(
        context: Any, ruled: Request, tier_is_ruled: bool, claims: Claims | None, now: float
    ) -> tuple[Request, Request]:
        if (scope := scope_of_call()) is None:
            return strangers.requests(context, ruled, tier_is_ruled, claims, now)
        return intake.requests(scope, ruled, tier_is_ruled, claims, now)

    terms: Terms | str = Terms(shedder.driver, rule_for, requests, options.cancel, explicit=False)
    if options.tenant == "app":  # a task is admitted only after the app's dependencies have run
        terms = 'with tenant="app", write protect(app, tenant=...), from spillgate.server.a2a'
    Protection(next(routers_under(app))[0], shedder, terms, on_news=on_news)


def extension() -> Any:
    """For `AgentCapabilities(extensions=[...])`: tells callers that the agent keeps the wire contract."""
    from spillgate import a2a_sdk  # FastA2A has none

    description = "Refuses excess work before it begins, with a retry delay. Reads criticality and deadlines."
    return a2a_sdk.types.AgentExtension(uri=EXTENSION_URI, description=description, required=False)
