"""Finds a path's route template, such as /orders/{id}, before the app has routed it."""

import re
import sys
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

from spillgate.server.agents import needs_no_http_guard

MAX_SHAPES = 64
ANY_METHOD = r"\S+"


class Template(NamedTuple):
    path: str
    mount: str = ""  # the part of it at which a sub-app is mounted
    literal: bool = False  # the app has a route for exactly this path
    unguarded: bool = False  # it is the status page, or `protect()` guards it


UNMATCHED = Template("(unmatched)")
Finder = Callable[[str, str], Template]  # of a method and a path


def template_finder(*apps: object) -> Finder:
    """Looks for a router in these apps, and in the apps that they wrap."""
    django = sys.modules.get("django.core.handlers.base")
    for app in apps:
        for _ in range(32):
            routes = getattr(app, "routes", None)
            if isinstance(routes, list) and (router := _Starlette(routes)).templates:
                return router.find
            if django is not None and isinstance(app, django.BaseHandler):
                return _django_template
            if (url_map := getattr(getattr(app, "__self__", app), "url_map", None)) is not None:
                return partial(_flask_template, url_map.bind(""))
            app = getattr(app, "app", None) or getattr(app, "application", None)
    return _Shapes().find


class _Starlette:
    """All of the app's routes as one regular expression, for a method and a path."""

    def __init__(self, routes: list[Any]) -> None:
        found = list(self._walk(routes, "", ""))
        self.templates = {f"r{index}": template for index, (template, _) in enumerate(found)}
        self._regex = re.compile("|".join(f"(?P<r{index}>{regex})" for index, (_, regex) in enumerate(found)))

    def _walk(self, routes: list[Any], mount: str, mount_regex: str) -> Iterator[tuple[Template, str]]:
        # FastAPI keeps included routers folded up; this opens them, with their prefixes.
        unfold = getattr(sys.modules.get("fastapi.routing"), "iter_route_contexts", iter)
        for route in unfold(routes):
            inner = getattr(route, "routes", None)
            if (compiled := getattr(route, "path_regex", None)) is None:
                yield from self._walk(inner or [], mount, mount_regex)  # a Host
                continue
            path = mount + route.path
            regex = mount_regex + re.sub(r"\(\?P<\w+>", "(?:", _unanchored(compiled.pattern))
            if inner is None:
                agent = needs_no_http_guard(getattr(route, "endpoint", None))
                yield Template(path, mount, "{" not in path, agent), f"{_methods(route)} {regex}"
            else:
                prefix = regex.removesuffix("/(?:.*)")
                yield from self._walk(inner, path, prefix)
                exempt = getattr(getattr(route, "app", None), "spillgate_exempt", False) is True
                yield Template(path + "/*", path, unguarded=exempt), f"{ANY_METHOD} {prefix}(?:/.*)?"

    def find(self, method: str, path: str) -> Template:
        match = self._regex.fullmatch(f"{method} {path}")
        return self.templates[match.lastgroup] if match and match.lastgroup else UNMATCHED


def _methods(route: object) -> str:
    methods = set(getattr(route, "methods", None) or ())
    if "GET" in methods:
        methods.add("HEAD")
    return f"(?:{'|'.join(map(re.escape, methods))})" if methods else ANY_METHOD


def _unanchored(regex: str) -> str:
    return regex.removeprefix("^").removesuffix("$").removesuffix(r"\Z")


def _django_template(method: str, path: str) -> Template:
    urls = sys.modules["django.urls"]
    try:
        template = "/" + _unanchored(urls.resolve(path).route)
    except Exception:  # no match, or a converter that failed: the app will say which
        return UNMATCHED
    return Template(template, literal=template == path)


def _flask_template(urls: Any, method: str, path: str) -> Template:
    try:
        rule, arguments = urls.match(path, method, return_rule=True)
    except Exception:  # no match, or a redirect
        return UNMATCHED
    return Template(rule.rule, literal=not arguments)


class _Shapes:
    """For an app with no router that we know: the path's first segments, less those that look like ids."""

    def __init__(self) -> None:
        self._known: set[str] = set()

    def find(self, method: str, path: str) -> Template:
        segments = path.split("/", 4)[:4]
        shape = "/".join(part if re.fullmatch(r"[a-zA-Z_.-]{0,32}|v\d", part) else "*" for part in segments)
        if len(self._known) < MAX_SHAPES:
            self._known.add(shape)
        return Template(shape) if shape in self._known else UNMATCHED
