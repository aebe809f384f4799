"""The settings file and the SPILLGATE_* variables: one model for both, which gives a shedder's options.

The model knows the shape and the types. What values are allowed is for the options' own checks, as in code.
"""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from spillgate.config.options import Mode, Options
from spillgate.config.tenants import Quota, Tenant
from spillgate.extras import needs
from spillgate.files.reading import read_bytes

with needs("settings"):
    from pydantic import BeforeValidator, Field, model_validator

    from spillgate.files.models import Model, Tier, as_word, read_toml, validate

MAX_BYTES = 20_000_000


def _whole(key: str) -> BeforeValidator:
    """Lets a bare value stand for a table with only that key."""
    return BeforeValidator(lambda value: value if isinstance(value, dict) else {key: value})


def _as_list(value: object) -> object:
    """Lets one string stand for a list, with commas or spaces between its items."""
    return re.findall(r"[^\s,]+", value) if isinstance(value, str) else value


class QuotaSettings(Model):
    rate: float
    burst: float | None = None


class TenantSettings(Model):
    weight: float | None = None
    criticality: Tier | None = None
    max_criticality: Tier | None = None
    quotas: dict[str, Annotated[QuotaSettings, _whole("rate")]] | None = None

    @model_validator(mode="after")
    def _check(self) -> Self:
        self.tenant()
        return self

    def tenant(self) -> Tenant:
        quotas = {name: Quota(**dict(quota)) for name, quota in (self.quotas or {}).items()}
        return Tenant(**{**dict(self), "quotas": None if self.quotas is None else quotas})


class RuleSettings(Model):
    criticality: Tier | None = None
    lane: str | None = None
    exempt: bool | None = None
    route: str | None = None
    route_by: str | None = None


class HttpSettings(Model):
    trust: bool | None = None
    tenant: str | None = None
    status: int | None = None
    cancel: bool | None = None
    hold: float | None = None
    rules: dict[str, Annotated[RuleSettings, _whole("criticality")]] | None = None


class Settings(Model):
    format: Literal[1] = 1
    mode: Annotated[Mode, BeforeValidator(as_word)] = "enforce"
    limit: int | None = None
    lanes: dict[str, int] = Field(default_factory=dict)
    max_wait: float | None = None
    max_queue: int | None = None
    tenants: dict[str, TenantSettings] = Field(default_factory=dict)
    fleet: str | None = None
    memory: bool | str | None = None
    memory_file: str | None = None
    report_load: bool = False
    upstreams: Annotated[list[str], BeforeValidator(_as_list)] = Field(default_factory=list)
    http: HttpSettings = HttpSettings()

    @model_validator(mode="after")
    def _check(self) -> Self:
        Options(**self.given())
        return self

    def given(self) -> dict[str, Any]:
        values = {name: getattr(self, name) for name in self.model_fields_set - {"format"}}
        if "tenants" in values:
            values["tenants"] = {name: each.tenant() for name, each in self.tenants.items()}
        if "http" in values:
            values["http"] = self.http.model_dump(exclude_none=True)
        return values


def read_file(path: Path) -> dict[str, Any]:
    return read_toml(path, Settings, MAX_BYTES).given()


def says_off(path: Path) -> bool:
    """Whether the file has the line `mode = "off"` before any table. The rest need not be valid TOML."""
    with suppress(ValueError):
        text = read_bytes(path, MAX_BYTES).decode("utf-8-sig", errors="replace")
        top = re.split(r"(?m)^\s*\[", text, maxsplit=1)[0]
        return re.search(r"""(?im)^[ \t]*mode[ \t]*=[ \t]*(["']?)off\1[ \t]*(#.*|\r)?$""", top) is not None
    return False


def read_variables(variables: dict[str, str]) -> dict[str, Any]:
    """`http__status` is the key `status` in the table `http`. A whole table is written as JSON."""
    values: dict[str, Any] = {}
    for name, text in sorted(variables.items()):
        *tables, key = name.split("__")
        table = values
        for part in tables:
            table[part] = table[part] if isinstance(table.get(part), dict) else {}
            table = table[part]
        table[key] = text
        with suppress(ValueError, RecursionError):  # bad JSON stays text, which validation then rejects
            table[key] = json.loads(text) if text.startswith(("{", '["')) else text
    return validate(values, Settings, "the SPILLGATE_* variables").given()
