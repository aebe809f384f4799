"""Tells whether a route belongs to an A2A agent, without importing its SDK."""

from functools import partial

GUARDED = "spillgate_guarded"  # the attribute that marks a request handler as protected


def agent_behind(endpoint: object) -> object | None:
    """The request handler that one of a2a-sdk's endpoints calls."""
    owner = getattr(endpoint.func if isinstance(endpoint, partial) else endpoint, "__self__", None)
    if not type(owner).__module__.startswith("a2a."):
        return None
    for name in ("handler", "handler03"):  # protocol 0.3 has more layers
        owner = getattr(owner, name, owner)
    return getattr(owner, "request_handler", None)


def needs_no_http_guard(endpoint: object) -> bool:
    """An agent's card, at whatever path, or a route of a protected agent."""
    is_card = getattr(endpoint, "__module__", "") == "a2a.server.routes.agent_card_routes"
    return is_card or is_guarded(agent_behind(endpoint))


def is_guarded(agent: object) -> bool:
    return getattr(agent, GUARDED, False) is True
