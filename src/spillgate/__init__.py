"""Spillgate keeps a service doing its most important work when demand passes capacity."""

from spillgate.client.backoff import Backoff
from spillgate.config.tenants import Quota, Tenant
from spillgate.runtime.blocks import context
from spillgate.runtime.context import RequestContext, current
from spillgate.runtime.detached import Detached, carry, detach
from spillgate.runtime.metering import charge, identify, reserve
from spillgate.runtime.shedder import Shedder
from spillgate.runtime.snapshot import Snapshot
from spillgate.server.asgi.middleware import ShedMiddleware
from spillgate.server.rules import Rule
from spillgate.terms import Criticality, Reason, Refused

__all__ = [
    "Backoff",
    "Criticality",
    "Detached",
    "Quota",
    "Reason",
    "Refused",
    "RequestContext",
    "Rule",
    "ShedMiddleware",
    "Shedder",
    "Snapshot",
    "Tenant",
    "carry",
    "charge",
    "context",
    "current",
    "detach",
    "identify",
    "reserve",
]
