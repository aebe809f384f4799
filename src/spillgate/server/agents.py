"""Tells whether a route belongs to an A2A agent, without importing its framework."""

import sys
from functools import partial

GUARDED = "spillgate_guarded"  # the attribute that marks an agent as protected


def agents_are_possible() -> bool:
    """Whether this process has loaded a framework that serves agents."""
    return "a2a.server" in sys.modules or "fasta2a" in sys.modules


def is_fasta2a(agent: object) -> bool:
    return isinstance(agent, getattr(sys.modules.get("fasta2a.task_manager"), "TaskManager", ()))


def agent_behind(endpoint: object) -> object | None:
    """The request handler that one of a2a-sdk's endpoints calls, or the task manager of FastA2A's."""
    method = endpoint.func if isinstance(endpoint, partial) else endpoint
    owner = getattr(method, "__self__", None)
    if is_fasta2a(manager := getattr(owner, "task_manager", None)):
        return manager if getattr(method, "__name__", "") == "_agent_run_endpoint" else None
    if not any(kind.__module__.startswith("a2a.") for kind in type(owner).__mro__):
        return None
    for name in ("handler", "handler03"):  # protocol 0.3 has more layers
        owner = getattr(owner, name, owner)
    return getattr(owner, "request_handler", None)


def is_card(endpoint: object) -> bool:
    """Whether the endpoint is a2a-sdk's route for the agent's card, at whatever path."""
    return getattr(endpoint, "__module__", "") == "a2a.server.routes.agent_card_routes"


def is_guarded(agent: object) -> bool:
    return getattr(agent, GUARDED, False) is True
