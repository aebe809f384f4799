"""Sorts a request by its method and path and the operator's rules."""

import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar
from urllib.parse import parse_qsl

from spillgate.admission.request import DEFAULT_LANE, SUBSCRIPTIONS, Request
from spillgate.config.checks import is_plain_function, require
from spillgate.runtime.keeper import Keeper
from spillgate.server.http.headers import Scope, has_body, header, without_root
from spillgate.server.http.templates import UNMATCHED, RouteNames, Router, Shapes, Template, router_of
from spillgate.server.http.wrapping import layers_of
from spillgate.server.rules import (
    HEALTH_PATHS,
    METHODS,
    NO_RULE,
    ROOT_PATHS,
    Rule,
    RuleTable,
    Ruling,
    as_rule,
)
from spillgate.system.log import Hook, logger
from spillgate.wire.streams import object_in

CACHE = 4096  # entries in each cache, which is cleared when full
LONGEST_CACHED = 256  # characters in the longest path that is cached

_NAME = re.compile(r"[\w$./:-]{1,128}")

WEBSOCKET = "WEBSOCKET"  # stands in for the method, which a WebSocket's scope lacks

KIND = "spillgate.kind"  # where the scope of an unguarded request has its `RequestKind`, for an agent's guard

K = TypeVar("K")
Rules = Mapping[str, Ruling] | Callable[[Scope], Ruling | None]


@dataclass(frozen=True, slots=True)
class RequestKind:
    """How to treat all requests that have the same method, route and rule."""

    request: Request  # shared by all requests of this kind, and never changed
    exempt: Callable[[Scope], bool] | None  # tells from its headers whether a request is exempt
    rule: Rule
    tier_is_ruled: bool  # the rule sets the tier, in place of the tenant's plan
    unguarded: bool  # it is the status page, or goes to an A2A agent that has a guard of its own
    is_unusual: bool  # it is that, may be exempt, or gets its route from its body
    note_success: Callable[[], object] | None = None  # call on success, so that a new route earns its name

    @property
    def own_lane(self) -> str | None:
        return None if self.request.lane == DEFAULT_LANE else self.request.lane

    def rule_for(self, scope: Scope) -> Rule:
        """The rule, with `exempt` decided for this request. An agent's guard picks route and lane itself."""
        return replace(self.rule, exempt=bool(self.exempt and self.exempt(scope)))


class Classifier:
    def __init__(
        self, app: object, rules: Rules | None, keeper: Keeper, prepare: Callable[[], None] | None = None
    ) -> None:
        """`prepare` is called before the app's routes are read."""
        allowed = 'a mapping such as {"POST /orders": Rule(...)}, or a plain function of the scope'
        require(isinstance(rules, Mapping | None) or is_plain_function(rules), "rules", allowed, rules)
        self._app = app
        self._keeper = keeper
        self._prepare = prepare
        self._table = RuleTable(rules if isinstance(rules, Mapping) else {})
        self._function = (
            Hook("rules", lambda scope: as_rule(rules(scope)), NO_RULE) if callable(rules) else None
        )
        self._name_in = Hook("route_by", _name_in, None)
        self._named = RouteNames(16)  # so that made-up names leave most labels of the metrics to others
        self._router: Router | None = None
        self._own_root = ""
        self._by_path: dict[tuple[str | None, str, str, Rule | None, str | None], RequestKind] = {}
        self._by_template: dict[tuple[str, Template, Rule | None, str | None, bool], RequestKind] = {}

    def classify(
        self, scope: Scope, source: Any, rule: Rule | None = None, route: str | None = None
    ) -> RequestKind:
        """Returns the request's kind. `source` is the argument for the operator's `rules` function.

        An adapter that knows more than the path, as MCP's does, gives a `rule` or a `route`.
        """
        if self._function is not None and rule is None and (rule := self._function(source)) is NO_RULE:
            rule = None
        key = scope.get("method"), scope["path"], scope.get("root_path", ""), rule, route
        return self._by_path.get(key) or self._work_out(scope, key)

    def by_content(self, kind: RequestKind, scope: Scope, body: bytes) -> RequestKind:
        """The kind of a request whose rule has a `route_by`. Without a fit name, it keeps its plain route."""
        name = self._name_in(kind.rule.route_by, scope.get("query_string", b""), body)
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            return kind
        if self._named.knows(route := f"{kind.request.route} {name}"):
            return replace(kind, request=replace(kind.request, route=route))
        return replace(kind, note_success=partial(self._named.note_success, route))

    def _work_out(
        self, scope: Scope, key: tuple[str | None, str, str, Rule | None, str | None]
    ) -> RequestKind:
        given, path, root, rule, route = key
        method = given or WEBSOCKET
        known = given is None or given in METHODS
        router = self._router or self._look_at_app(scope)
        if root := self._own_root or root:
            path = without_root(path, root)
        template = router.find(method, path)
        probe = method in ("GET", "HEAD") and _is_probe(path, template)
        if rule is None and (rule := self._table.find(method, path)) is NO_RULE:
            rule = None  # which is quicker to hash
        facts = method if known else "OTHER", template, rule, route, probe
        if (kind := self._by_template.get(facts)) is None:
            kind = _remember(self._by_template, facts, self._new_kind(*facts))
        # A path with an id in it seldom comes twice.
        if known and len(path) <= LONGEST_CACHED and (template.literal or not router.templates):
            _remember(self._by_path, key, kind)
        return kind

    def _new_kind(
        self, method: str, template: Template, rule: Rule | None, route: str | None, probe: bool
    ) -> RequestKind:
        rule = rule or NO_RULE
        exempt: Callable[[Scope], bool] | None = None
        if rule.exempt is not None:
            exempt = _always if rule.exempt else None
        elif probe:
            exempt = _is_bodiless
        if method == "OPTIONS" and not rule.exempt:
            exempt = _is_preflight
        lane = SUBSCRIPTIONS if method == WEBSOCKET else rule.lane or DEFAULT_LANE
        request = rule.request(route or f"{method} {template.path}", lane)
        unguarded = template.is_agents or (template.unguarded and rule.exempt is None)
        note_success = None if template.candidate is None else partial(self._note_success, template.candidate)
        is_unusual = unguarded or exempt is not None or rule.route_by is not None
        return RequestKind(
            request, exempt, rule, rule.criticality is not None, unguarded, is_unusual, note_success
        )

    def _look_at_app(self, scope: Scope) -> Router:
        """Read the app's routes. This waits for a request, as routes may be added after the middleware."""
        if self._prepare is not None:
            self._prepare()
        router = self._router = router_of(self._app, scope.get("app"))
        # FastAPI puts its `root_path` into the scope only when it is called.
        fastapi = getattr(sys.modules.get("fastapi"), "FastAPI", ())
        apps: list[Any] = [layer for layer in layers_of(self._app) if isinstance(layer, fastapi)]
        self._own_root = apps[0].root_path if apps else ""
        routes = [(each.methods, each.path) for each in router.templates]
        for pattern in self._table.unmatched(routes) if routes else ():
            logger.warning("the rule for %r matches none of the app's routes", pattern)
        self._keeper.name_routes(partial(self._route_of, router))
        return router

    def _route_of(self, router: Router, method: str, path: str) -> str | None:
        path = without_root(path, self._own_root) if self._own_root else path
        template, rule = router.find(method, path), self._table.find(method, path)
        return rule.route or (None if template.path == UNMATCHED.path else f"{method} {template.path}")

    def forget_routes(self) -> None:
        self._router = None
        self._by_path.clear()

    def _note_success(self, shape: str) -> None:
        if isinstance(self._router, Shapes) and self._router.note_success(shape):
            self._by_path.clear()


def _remember(cache: dict[K, RequestKind], key: K, kind: RequestKind) -> RequestKind:
    if len(cache) >= CACHE:
        cache.clear()
    cache[key] = kind
    return kind


def _name_in(route_by: Any, query: bytes, body: bytes) -> object:
    if callable(route_by):
        return route_by(body)
    return (object_in(body) if body else dict(parse_qsl(query.decode("latin-1")))).get(route_by)


def _is_probe(path: str, template: Template) -> bool:
    path = path.removesuffix("/")
    if path in ROOT_PATHS or (template.literal and path.endswith(HEALTH_PATHS)):
        return True
    mounted = template.literal or template.path == template.mount + "/*"
    return mounted and path.removeprefix(template.mount) in ROOT_PATHS


def _always(scope: Scope) -> bool:
    return True


def _is_bodiless(scope: Scope) -> bool:
    return not has_body(scope)


def _is_preflight(scope: Scope) -> bool:
    asks = header(scope, b"origin") and header(scope, b"access-control-request-method")
    return bool(asks) and not has_body(scope)
