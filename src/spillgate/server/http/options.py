"""An HTTP middleware's options: from its code, or else from its shedder's settings."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from spillgate.config.checks import is_number, require
from spillgate.server.rules import Rule
from spillgate.wire.refusals import OVERLOAD_STATUSES

LONGEST_HOLD = 10.0  # seconds


@dataclass(frozen=True, slots=True)
class HttpOptions:
    rules: Any = None
    trust: Any = False
    tenant: Any = None
    status: int = 503
    cancel: bool = False
    hold: float = 0.0

    def __post_init__(self) -> None:
        require(self.status in OVERLOAD_STATUSES, "status", "503 or 429", self.status)
        require(isinstance(self.cancel, bool), "cancel", "True or False", self.cancel)
        brief = is_number(self.hold, 0) and self.hold <= LONGEST_HOLD
        require(brief, "hold", f"seconds from 0 to {LONGEST_HOLD:g}", self.hold)

    @classmethod
    def of(cls, code: Mapping[str, object], settings: Mapping[str, Any]) -> "HttpOptions":
        rules = {pattern: Rule(**rule) for pattern, rule in settings.get("rules", {}).items()}
        given: dict[str, Any] = {name: value for name, value in code.items() if value is not None}
        return cls(**{**settings, "rules": rules, **given})
