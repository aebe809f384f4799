"""`protect()`: the one call that joins the parts to an existing agent."""

from collections.abc import Callable
from typing import Any, TypeVar, cast

from a2a.plugins import ServerRequest, sequential
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.types import AgentExtension
from starlette.applications import Starlette
from starlette.middleware import Middleware

from spillgate.runtime.checks import is_plain_function, require
from spillgate.runtime.log import logger
from spillgate.runtime.shedder import Shedder
from spillgate.server.a2a.draining import drain_with
from spillgate.server.a2a.execution import guard_executor
from spillgate.server.a2a.http import EXCHANGE, RefusalLayer, hush_refusals
from spillgate.server.a2a.plugin import AdmissionPlugin
from spillgate.server.agents import GUARDED, agent_behind, is_guarded
from spillgate.server.http.headers import last_header
from spillgate.server.identity import Identity, identifier
from spillgate.server.intake import Intake
from spillgate.server.rules import Ruling
from spillgate.wire.a2a import EXTENSION_URI
from spillgate.wire.grpc import last_value

A = TypeVar("A", bound=Starlette | None)


def protect(
    app: A,
    handler: DefaultRequestHandler,
    *,
    shedder: Shedder | None = None,
    rules: Callable[[ServerRequest], Ruling | None] | None = None,
    trust: bool | Callable[[ServerCallContext], bool] = False,
    tenant: Identity[ServerCallContext] | None = None,
    cancel: bool = False,
) -> A:
    """Guard an agent on all of its bindings. The app and the handler are changed in place.

    Args:
        app: The Starlette or FastAPI app with the handler's routes; None if it serves gRPC alone.
        shedder: For a fixed limit or other options, or to read its `snapshot()`.
        rules: Gives a call its criticality, or a `Rule`.
        trust: Whether callers may raise their tier, name a job and have their deadline passed on.
        tenant: Who is calling: "user", "header:X-Name", or a function of the call's context. The protocol's
            own `tenant` field is not authenticated, and is not used.
        cancel: Stop an execution when a trusted deadline passes, even mid-write, and fail its task.
    """
    require(
        isinstance(app, Starlette | None), "app", "a Starlette or FastAPI app, or None for gRPC alone", app
    )
    require(isinstance(handler, DefaultRequestHandler), "handler", "a2a-sdk's DefaultRequestHandler", handler)
    require(isinstance(shedder, Shedder | None), "shedder", "a Shedder", shedder)
    require(
        rules is None or is_plain_function(rules), "rules", "a plain function of the ServerRequest", rules
    )
    require(isinstance(cancel, bool), "cancel", "True or False", cancel)
    if is_guarded(handler):
        raise ValueError("this handler is protected already; call protect() once for each handler")
    if app is not None:
        _check_app(app, handler)
    shedder = shedder or Shedder()
    intake = Intake(shedder.driver, trust, identifier(tenant, _user_in, _header_in, shedder.driver))
    if shedder.tuning.sources.switched_off:
        return app
    settings = shedder.tuning.options.http
    for name, given in (("trust", trust), ("tenant", tenant), ("cancel", cancel)):
        if settings.get(name) and not given:
            logger.warning("the setting http.%s is for middleware; for an agent, pass it to protect()", name)

    # The user's plugins go first, so that one which authenticates keeps strangers out of the queue.
    plugins = handler._plugins = sequential(
        handler.plugins, AdmissionPlugin(handler, shedder, rules, intake, cancel)
    )
    if handler.plugins is not plugins:
        raise RuntimeError("Spillgate cannot guard this version of a2a-sdk")
    guard_executor(handler.agent_executor)
    setattr(handler, GUARDED, True)
    shedder.driver.runs_tasks = True
    if app is not None:
        if not any(layer.cls is cast(object, RefusalLayer) for layer in app.user_middleware):
            # Innermost, so that a refusal passes through CORS and the like as any other answer does.
            app.user_middleware.append(Middleware(RefusalLayer))
        drain_with(app, shedder)
        hush_refusals()
    return app


def _user_in(context: ServerCallContext) -> str | None:
    return context.user.user_name if context.user.is_authenticated else None


def _header_in(context: ServerCallContext, name: bytes) -> bytes | None:
    if "grpc_context" in context.state:
        return last_value(context.state["grpc_context"].invocation_metadata(), name)
    return last_header(EXCHANGE.get().scope, name)


def _check_app(app: Starlette, handler: DefaultRequestHandler) -> None:
    if app.middleware_stack is not None:
        raise RuntimeError("protect() must be called before the app starts")
    if not any(agent is handler for agent in _agents(app.routes)) and any(_agents(app.routes)):
        raise ValueError("the app's A2A routes use another handler; add this one's routes before protect()")


def _agents(routes: list[Any]) -> list[object]:
    found = [agent_behind(getattr(route, "endpoint", None)) for route in routes]
    nested = (agent for route in routes for agent in _agents(getattr(route, "routes", [])))
    return [*filter(None, found), *nested]


def extension() -> AgentExtension:
    """For `AgentCapabilities(extensions=[...])`: tells callers that the agent keeps the wire contract."""
    description = "Refuses excess work before it begins, with a retry delay. Reads criticality and deadlines."
    return AgentExtension(uri=EXTENSION_URI, description=description, required=False)
