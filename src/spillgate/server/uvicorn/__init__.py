"""The door: `uvicorn app:app --http spillgate.server.uvicorn:Door` refuses before a request has a task."""

import asyncio
from importlib.util import find_spec

import uvicorn

from spillgate.server.uvicorn.doorkeeper import say_it_steps_aside

__all__ = ["Door"]

# The door leans on the insides of uvicorn's protocol class, so it keeps to the releases that it knows.
OLDEST, NEWEST = (0, 30), (0, 58)


def _choose() -> type[asyncio.Protocol]:
    if not OLDEST <= tuple(map(int, uvicorn.__version__.split(".")[:2])) <= NEWEST:
        known = " to ".join(f"{major}.{minor}" for major, minor in (OLDEST, NEWEST))
        obstacle = f"it knows uvicorn {known}, and this is {uvicorn.__version__}"
    elif find_spec("httptools") is None:
        obstacle = "it needs httptools; pip install httptools"
    else:
        from spillgate.server.uvicorn.protocol import Door

        return Door
    from uvicorn.protocols.http.auto import AutoHTTPProtocol

    say_it_steps_aside(obstacle)
    return AutoHTTPProtocol


Door = _choose()
