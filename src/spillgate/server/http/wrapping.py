"""Looks through middleware to the apps that it wraps, and into routers that are folded up."""

import sys
from collections.abc import Callable, Iterator
from typing import Any

DEEPEST = 32


def layers_of(app: object) -> Iterator[Any]:
    """The app, and each one inside it."""
    for _ in range(DEEPEST):
        if app is None:
            return
        yield app
        app = getattr(app, "app", None) or getattr(app, "application", None)


def unfolded(routes: list[Any]) -> Iterator[Any]:
    """FastAPI keeps included routers folded up; this opens them, with their prefixes."""
    return iter(getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)(routes))


def shed_middleware_of(app: object) -> Any:
    """The `ShedMiddleware` in front of the app's router, or Starlette's entry for building it, or None."""
    for layer in layers_of(app):
        for each, kind in [(layer, layer), *((e, e.cls) for e in getattr(layer, "user_middleware", ()))]:
            if getattr(kind, "spillgate_sheds", False) is True:
                return each
    return None


def has_a_shedder(app: object) -> bool:
    return shed_middleware_of(app) is not None


def routers_under(
    app: object, skip: Callable[[object], bool] | None = None, path: str = "", depth: int = DEEPEST
) -> Iterator[tuple[Any, str]]:
    """The app's Starlette router and those mounted in it, outermost first, each with its path.

    An app that `skip` is true of is left out, with all that is mounted in it.
    """
    router_type: Any = getattr(sys.modules.get("starlette.routing"), "Router", ())
    routers = (getattr(layer, "router", layer) for layer in layers_of(app))
    router = next((each for each in routers if isinstance(each, router_type)), None)
    if router is not None and depth and not (skip and skip(app)):
        yield router, path
        for route in unfolded(router.routes):
            if getattr(route, "routes", None) is not None:  # a Mount or a Host
                place = getattr(route, "host", None) or getattr(route, "path", None) or ""
                yield from routers_under(route.app, skip, path + place, depth - 1)
