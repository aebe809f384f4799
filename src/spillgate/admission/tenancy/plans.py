"""What the operator said about tenants."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from spillgate.terms import Criticality

ANONYMOUS = "(anonymous)"  # the one tenant of all requests with no identity
EVERYONE = "*"
SLOT_SECONDS, CPU_SECONDS, REQUESTS = "slot_seconds", "cpu_seconds", "requests"
TOKENS = ("tokens", "input_tokens", "output_tokens")  # which our clients count by themselves


class RateLimit(NamedTuple):
    rate: float  # units a second
    burst: float


@dataclass(frozen=True, slots=True)
class Plan:
    weight: float = 1.0
    criticality: Criticality = Criticality.CRITICAL
    max_criticality: Criticality = Criticality.CRITICAL_PLUS
    quotas: Mapping[str, RateLimit] = field(default_factory=dict)


PLAIN = Plan()


def plan_of(plans: Mapping[str, Plan], tenant: str | None) -> Plan:
    """The plan under the tenant's name, else its group's ("pro:*" for "pro:acme"), else the default."""
    if not plans:
        return PLAIN
    name = tenant or ANONYMOUS
    plan = plans.get(name)
    if plan is None and ":" in name:
        plan = plans.get(f"{name.partition(':')[0]}:{EVERYONE}")
    return plan or plans.get(EVERYONE, PLAIN)
