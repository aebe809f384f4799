"""Makes a wrong option stop the server at start-up, with the option's name."""

import inspect
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from spillgate.runtime.checks import is_number, require
from spillgate.runtime.holding import LONGEST_HOLD
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.types import Receive, Scope, Send
from spillgate.server.rules import Rule
from spillgate.wire.refusals import OVERLOAD_STATUSES

OPTIONS = "shedder, rules, trust, tenant, status, cancel and hold"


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


def check_names(shedder: object, unknown: Mapping[str, object]) -> None:
    for name, value in unknown.items():
        belongs = name in inspect.signature(Shedder).parameters
        advice = f"pass shedder=Shedder({name}={value!r})" if belongs else f"its options are {OPTIONS}"
        raise TypeError(f"ShedMiddleware has no option {name}={value!r}; {advice}")
    require(shedder is None or isinstance(shedder, Shedder), "shedder", "a Shedder", shedder)


def built_by_starlette() -> bool:
    """Starlette builds its middleware inside the lifespan call.

    Servers take an exception there to mean "no lifespan" and carry on. Only a failed start-up stops them.
    """
    return any(frame.function == "build_middleware_stack" for frame in inspect.stack(0))


async def fail_startup(scope: Scope, receive: Receive, send: Send, mistake: Exception) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": f"Spillgate: {mistake}"})
    raise mistake
