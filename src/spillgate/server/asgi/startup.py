"""Makes a wrong option stop the server at start-up, with the option's name."""

import inspect
from collections.abc import Mapping

from spillgate.config.checks import require
from spillgate.runtime.shedder import Shedder
from spillgate.server.asgi.types import Receive, Scope, Send

OPTIONS = "shedder, rules, trust, tenant, status, cancel and hold"


def check_names(shedder: object, unknown: Mapping[str, object]) -> None:
    for name, value in unknown.items():
        belongs = name in inspect.signature(Shedder).parameters
        advice = f"pass shedder=Shedder({name}={value!r})" if belongs else f"its options are {OPTIONS}"
        raise TypeError(f"ShedMiddleware has no option {name}={value!r}; {advice}")
    require(shedder is None or isinstance(shedder, Shedder), "shedder", "a Shedder", shedder)


def built_by_starlette() -> bool:
    """Whether Starlette is building this middleware, which it does inside the lifespan call.

    Servers take an exception there to mean "no lifespan" and carry on. Only a failed start-up stops them.
    """
    return any(frame.function == "build_middleware_stack" for frame in inspect.stack(0))


async def fail_startup(scope: Scope, receive: Receive, send: Send, mistake: Exception) -> None:
    if scope["type"] == "lifespan":
        await receive()
        await send({"type": "lifespan.startup.failed", "message": f"Spillgate: {mistake}"})
    raise mistake
