"""How the operator describes tenants, and the checks on it."""

import re
from base64 import b64decode, b64encode
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from hashlib import sha256
from math import inf

from spillgate.admission.tenancy.plans import CPU_SECONDS, EVERYONE, PLAIN, SLOT_SECONDS, Plan, RateLimit
from spillgate.config.checks import is_number, require
from spillgate.terms import Criticality

LONGEST_NAME = 128  # characters
# An Authorization header's value, a JWT or an API key, also where a function has returned it as bytes.
_CREDENTIAL = re.compile(r"(b')?((?i:bearer|basic|token)\s+\S{6,}$|eyJ[\w-]+\.[\w-]+\.|sk[-_][\w-]{16})")
_SCHEME = re.compile(r"(?i)\s*(bearer|basic|token|key|api-?key)\s+(\S+)")


@dataclass(frozen=True, slots=True, kw_only=True)
class Quota:
    """`rate` units a second, of which `burst` may be saved up: by default, one second's worth."""

    rate: float
    burst: float | None = None

    def __post_init__(self) -> None:
        require(_is_positive(self.rate), "a quota's rate", "a number above 0", self.rate)
        require(
            self.burst is None or _is_positive(self.burst), "a quota's burst", "a number above 0", self.burst
        )


@dataclass(frozen=True, slots=True, kw_only=True)
class Tenant:
    """A tenant's terms. What is left as None comes from the tenant named "*".

    Args:
        weight: Its share under overload, against the others'. The default is 1.
        criticality: The tier of its requests, where no rule or trusted caller names one.
        max_criticality: No request of it ranks higher.
        quotas: By resource: "slot_seconds", "cpu_seconds", "requests" or any unit given to `charge()`.
            A bare number is a rate.
    """

    weight: float | None = None
    criticality: Criticality | str | None = None
    max_criticality: Criticality | str | None = None
    quotas: Mapping[str, Quota | float] | None = None

    def __post_init__(self) -> None:
        require(self.weight is None or _is_positive(self.weight), "weight", "a number above 0", self.weight)
        require(
            isinstance(self.quotas, Mapping | None), "quotas", "a mapping of resources to quotas", self.quotas
        )
        _plan(self, PLAIN)


def _is_positive(value: object) -> bool:
    return is_number(value, 1e-12) and value != inf


def _rate_limit(resource: str, quota: Quota | float) -> RateLimit:
    require(
        isinstance(resource, str) and resource.isidentifier(),
        "a resource",
        'a word, as is "tokens"',
        resource,
    )
    # A misspelt built-in would be a unit that nothing ever charges.
    near_miss = resource not in (CPU_SECONDS, SLOT_SECONDS) and re.match(
        r"cpu|slot|request$", resource, re.IGNORECASE
    )
    require(not near_miss, "a built-in resource", f"{SLOT_SECONDS}, {CPU_SECONDS} or requests", resource)
    quota = quota if isinstance(quota, Quota) else Quota(rate=quota)
    return RateLimit(quota.rate, quota.burst or quota.rate)


def _plan(tenant: Tenant, default: Plan) -> Plan:
    usual = default.criticality if tenant.criticality is None else Criticality.parse(tenant.criticality)
    if tenant.max_criticality is not None:
        highest = Criticality.parse(tenant.max_criticality)
    else:
        highest = (
            default.max_criticality if tenant.criticality is None else max(usual, default.max_criticality)
        )
    if tenant.criticality is not None:
        require(usual <= highest, "criticality", f"at most max_criticality, {highest.label}", usual.label)
    quotas = default.quotas
    if tenant.quotas is not None:
        quotas = {resource: _rate_limit(resource, quota) for resource, quota in tenant.quotas.items()}
    return Plan(tenant.weight or default.weight, min(usual, highest), highest, quotas)


def plans_from(tenants: Mapping[str, Tenant] | None) -> dict[str, Plan]:
    require(isinstance(tenants, Mapping | None), "tenants", "a mapping of names to Tenant(...)", tenants)
    tenants = tenants or {}
    for name, tenant in tenants.items():
        require(isinstance(name, str), "a name in tenants", "a string", name)
        require(isinstance(tenant, Tenant), f"tenants[{name!r}]", "a Tenant", tenant)
    default = _plan(tenants[EVERYONE], PLAIN) if EVERYONE in tenants else PLAIN
    plans = {bounded(name): _plan(tenant, default) for name, tenant in tenants.items()}
    # A configured name may be an API key, which requests carry only as a hash. So list each under its hash
    # too.
    return {concealed(name): plans[bounded(name)] for name in tenants if not name.endswith(EVERYONE)} | plans


def concealed(credential: str) -> str:
    """A digest that is the same for all spellings that servers accept: "bearer  k" is "Bearer k"."""
    if found := _SCHEME.match(credential):
        scheme, key = found[1].title(), found[2]
        with suppress(ValueError):  # the same name and password have several spellings in base64
            key = b64encode(b64decode(key + "==")).decode() if scheme == "Basic" else key
        credential = f"{scheme} {key}"
    return f"key~{sha256(credential.encode(errors='replace')).hexdigest()[:24]}"


def bounded(name: str) -> str:
    """A tenant's name, made safe to store and log.

    A name that looks like a credential is replaced by a hash. A long one is cut short, and ends in a hash.
    """
    if _CREDENTIAL.match(name):
        return concealed(name)
    if len(name) <= LONGEST_NAME:
        return name
    return f"{name[: LONGEST_NAME // 2]}~{sha256(name.encode(errors='replace')).hexdigest()[:32]}"
