"""Finds a path's route template, such as /orders/{id}, before the app has routed it.

It goes by the routes' patterns alone. A framework's own matching would call the app's converters, which may
query a database, on our threads and for requests that are then refused.
"""

import re
import sys
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple, Protocol

from spillgate.server.agents import agent_behind, is_card, is_guarded
from spillgate.server.http.shortlist import Outline, Shortlist, outline_of
from spillgate.server.http.wrapping import layers_of, unfolded
from spillgate.server.rules import HEALTH_PATHS

FIRST_SHAPES = 64  # names that become routes at first sight; later ones need `SUCCESSES`
MAX_SHAPES = 256  # names that may become routes, in all
SUCCESSES = 3  # successful answers that make a later name a route
MOST_CANDIDATES = 1024  # names whose successes are counted at one time

_LANGUAGE = "(?#language)^"  # marks the pattern of Django's `i18n_patterns`
_WORD = re.compile(r"[a-zA-Z_.-]{0,32}|v\d")
_USUAL_PREFIX = re.compile(r"(/(api|internal|system|ops|v\d+|[_-]))+(?=/)")


class Template(NamedTuple):
    path: str
    mount: str = ""  # the part of it at which a sub-app is mounted
    literal: bool = False  # the app has a route for exactly this path
    unguarded: bool = False  # it is the status page, or an agent's card
    methods: frozenset[str] = frozenset()  # all, if none is named
    candidate: str | None = None  # the shape that it would have, once that is known to be a route
    is_agents: bool = False  # it leads to an A2A agent that has a guard of its own


UNMATCHED = Template("(unmatched)")
_FLASK_ARGUMENT = re.compile(r"<(?:(\w+)(?:\((.*?)\))?:)?(\w+)>")

Matcher = Callable[[str], object]


class Router(Protocol):
    templates: list[Template]  # none, where the routes are not known

    def find(self, method: str, path: str) -> Template: ...


def router_of(*apps: object) -> Router:
    """Looks for a router in these apps, and in the apps that they wrap."""
    django = sys.modules.get("django.core.handlers.base")
    for app in (layer for each in apps for layer in layers_of(each)):
        routes = getattr(app, "routes", None)
        if isinstance(routes, list) and (router := _by_regex(_starlette_routes(routes, "", ""))).templates:
            return router
        if django is not None and isinstance(app, django.BaseHandler):
            return _Django()
        if (url_map := getattr(getattr(app, "__self__", app), "url_map", None)) is not None:
            return _by_regex(_flask_routes(url_map))
    return Shapes()


class _Table:
    """Routes with a pattern each, of which the first to match wins."""

    def __init__(self, routes: Iterable[tuple[Template, Matcher, Outline]]) -> None:
        rows = list(routes)
        self.templates = [template for template, _, _ in rows]
        self._matchers = [matches for _, matches, _ in rows]
        self._shortlist = Shortlist([outline for _, _, outline in rows])

    def find(self, method: str, path: str) -> Template:
        left = self._shortlist.of(method, path)
        while left:
            number = (left & -left).bit_length() - 1
            if self._matchers[number](path):
                return self.templates[number]
            left &= left - 1
        return UNMATCHED


def _by_regex(routes: Iterable[tuple[Template, str]]) -> _Table:
    return _Table(
        (each, re.compile(regex).fullmatch, outline_of(each.methods, each.path)) for each, regex in routes
    )


def _starlette_routes(routes: list[Any], mount: str, mount_regex: str) -> Iterator[tuple[Template, str]]:
    for route in unfolded(routes):
        inner = getattr(route, "routes", None)
        if inner == []:  # a mounted app that is wrapped in middleware hides its own
            found = (getattr(layer, "routes", None) for layer in layers_of(getattr(route, "app", None)))
            inner = next((each for each in found if isinstance(each, list)), [])
        if (compiled := getattr(route, "path_regex", None)) is None:
            yield from _starlette_routes(inner or [], mount, mount_regex)  # a Host
            continue
        path = mount + route.path
        regex = mount_regex + _without_names(_unanchored(compiled.pattern))
        if inner is None:
            endpoint = getattr(route, "endpoint", None)
            template = Template(path, mount, "{" not in path, is_card(endpoint), _methods(route))
            yield template._replace(is_agents=is_guarded(agent_behind(endpoint))), regex
        else:
            prefix = regex.removesuffix("/(?:.*)")
            yield from _starlette_routes(inner, path, prefix)
            exempt = getattr(getattr(route, "app", None), "spillgate_exempt", False) is True
            yield Template(path + "/*", path, unguarded=exempt), f"{prefix}(?:/.*)?"


def _flask_routes(url_map: Any) -> Iterator[tuple[Template, str]]:
    """Narrow rules come first, as they do in werkzeug."""
    rows, parse_options = [], sys.modules["werkzeug.routing"].parse_converter_args
    for rule in url_map.iter_rules():
        texts = _FLASK_ARGUMENT.split(rule.rule)[::4]
        converters = [
            rule.get_converter(name, kind or "default", *parse_options(options))
            for kind, options, name in _FLASK_ARGUMENT.findall(rule.rule)
        ]
        holes = [f"(?:{_without_names(each.regex)})" for each in converters]
        regex = "".join(re.escape(text) + hole for text, hole in zip(texts, [*holes, ""], strict=True))
        regex = regex if rule.strict_slashes else regex.removesuffix("/") + "/?"
        order = [(-text.count("/"), each.weight) for text, each in zip(texts, converters, strict=False)]
        rows.append((order, Template(rule.rule, literal=not holes, methods=_methods(rule)), regex))
    return ((template, regex) for _, template, regex in sorted(rows, key=lambda row: row[0]))


def _without_names(regex: str) -> str:
    return re.sub(r"\(\?P<\w+>", "(?:", regex)


def _methods(route: object) -> frozenset[str]:
    methods = frozenset(getattr(route, "methods", None) or ())
    return methods | {"HEAD"} if "GET" in methods else methods


def _unanchored(regex: str) -> str:
    return regex.removeprefix("^").removesuffix("$").removesuffix(r"\Z")


class _Django:
    def __init__(self) -> None:
        try:
            routes = list(_walk_django(sys.modules["django.urls"].get_resolver().url_patterns, "/", (), None))
        except Exception:  # the app will say what is wrong with its URLs
            routes = []
        self.templates = [Template(_reach_of(name, steps)) for name, steps, _ in routes]
        self._table = _Table(
            (Template(name), partial(_takes_each_step, steps), outline_of(frozenset(), start))
            for name, steps, start in routes
        )

    def find(self, method: str, path: str) -> Template:
        template = self._table.find(method, path)
        return Template(path, literal=True) if template.path == path else template


def _walk_django(
    entries: list[Any], name: str, steps: tuple[re.Pattern[str], ...], known_start: str | None
) -> Iterator[tuple[str, tuple[re.Pattern[str], ...], str]]:
    """Each route's template, its patterns, and the template up to the first part that is not a `path()`."""
    for entry in entries:
        own, step = _unanchored(str(entry.pattern)), entry.pattern.regex
        is_path = isinstance(entry.pattern, sys.modules["django.urls.resolvers"].RoutePattern)
        is_plain = is_path and type(getattr(entry.pattern, "_route", None)) is str  # and is not translated
        start = known_start or (None if is_plain else f"{name}*")
        if hasattr(entry.pattern, "language_prefix"):
            codes = (re.escape(code) for code, _ in sys.modules["django.conf"].settings.LANGUAGES)
            own, step = "", re.compile(f"{_LANGUAGE}(?:(?:{'|'.join(codes)})/)?")
        path, own_steps = name + own, (*steps, step)
        if hasattr(entry, "url_patterns"):
            yield from _walk_django(entry.url_patterns, path, own_steps, start)
        else:
            yield path, own_steps, start or path


def _takes_each_step(steps: tuple[re.Pattern[str], ...], path: str) -> bool:
    rest = path.removeprefix("/")
    for step in steps:
        if (match := step.search(rest)) is None:
            return False
        rest = rest[match.end() :]
    return True


def _reach_of(name: str, steps: tuple[re.Pattern[str], ...]) -> str:
    """A Django route's template, with a `*` where it also matches more than its name shows."""
    if any(step.pattern.startswith(_LANGUAGE) for step in steps):
        return "/*"
    return name if steps[-1].pattern.endswith(("$", r"\Z")) else f"{name}*"


def _prefix_length(path: str) -> int:
    """The length of a prefix such as /api/v1, which surely holds none of a route's arguments."""
    return match.end() if (match := _USUAL_PREFIX.match(path)) else 0


class RouteNames:
    """A bounded set of route names taken from what callers send. Made-up names push out no real one."""

    def __init__(self, at_first_sight: int = FIRST_SHAPES) -> None:
        self._at_first_sight = at_first_sight
        self._known: set[str] = set()
        self._answered: Counter[str] = Counter()

    @property
    def has_room(self) -> bool:
        return len(self._known) < MAX_SHAPES

    def knows(self, name: str) -> bool:
        if len(self._known) < self._at_first_sight:
            self._known.add(name)
        return name in self._known

    def note_success(self, name: str) -> bool:
        """Count a success, and return whether the name is now a route. A scanner's 404s never count."""
        if len(self._answered) >= MOST_CANDIDATES:
            self._answered.clear()
        self._answered[name] += 1
        if earned := self._answered[name] >= SUCCESSES and self.has_room:
            self._known.add(name)
        return earned


class Shapes(RouteNames):
    """Names routes for an unknown router by their shape: the first segments, with `*` for ids."""

    def __init__(self) -> None:
        super().__init__()
        self.templates: list[Template] = []

    def find(self, method: str, path: str) -> Template:
        segments = path.split("/", 4)[:4]
        shape = "/".join(part if _WORD.fullmatch(part) else "*" for part in segments)
        literal = path.removesuffix("/")[_prefix_length(path) :] in HEALTH_PATHS
        if self.knows(shape):
            return Template(shape, literal=literal)
        return UNMATCHED._replace(literal=literal, candidate=shape if self.has_room else None)
