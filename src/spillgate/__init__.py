"""Spillgate keeps a service doing its most important work when demand passes capacity."""

from spillgate.runtime.context import RequestContext, current
from spillgate.runtime.shedder import Shedder
from spillgate.runtime.snapshot import Snapshot
from spillgate.server.asgi.middleware import ShedMiddleware
from spillgate.server.rules import Rule
from spillgate.terms import Criticality, Reason, Refused

__all__ = [
    "Criticality",
    "Reason",
    "Refused",
    "RequestContext",
    "Rule",
    "ShedMiddleware",
    "Shedder",
    "Snapshot",
    "current",
]
