"""The operator's word on a request: its criticality, its lane, or that it is exempt."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from spillgate.admission.request import Request
from spillgate.config.checks import is_plain_function, require
from spillgate.terms import Criticality

METHODS = frozenset({"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS", "QUERY", "TRACE", "CONNECT"})

# Exempt under any fixed prefix, such as /api/v1.
HEALTH_PATHS = (
    "/health",
    "/healthz",
    "/healthcheck",
    "/health-check",
    "/health_check",
    "/_health",
    "/livez",
    "/readyz",
    "/startupz",
    "/health/live",
    "/health/ready",
    "/health/liveness",
    "/health/readiness",
    "/health/startup",
    "/.well-known/agent-card.json",
    "/.well-known/agent.json",
)
# Exempt only at the root of an app, since /videos/live or /reports/metrics may well be real work.
ROOT_PATHS = frozenset({"/live", "/ready", "/liveness", "/readiness", "/ping", "/metrics", *HEALTH_PATHS})


def is_probe(path: str) -> bool:
    return path.rstrip("/").endswith(tuple(ROOT_PATHS))


def is_readiness(path: str) -> bool:
    """Whether an exempt path is a readiness probe, which fails while the process drains.

    Any other health check may be a liveness probe, whose failure would kill the process.
    """
    return path.removesuffix("/").endswith(("/ready", "/readyz", "/readiness"))


@dataclass(frozen=True, slots=True, kw_only=True)
class Rule:
    """How to treat a request. What is left as None keeps its default.

    Args:
        criticality: Its tier, unless a trusted caller names another.
        lane: Work in one lane never takes the slots of another.
        exempt: True lets it pass uncounted. False guards a path that is exempt by default.
        route: The kind of work, in place of the framework's route template.
        route_by: Splits the route by a key of the JSON body or the query, such as GraphQL's "operationName"
            or JSON-RPC's "method"; or by what a function makes of the body's bytes.
    """

    criticality: Criticality | str | None = None
    lane: str | None = None
    exempt: bool | None = None
    route: str | None = None
    route_by: str | Callable[[bytes], str | None] | None = None

    def __post_init__(self) -> None:
        if self.criticality is not None:
            Criticality.parse(self.criticality)
        require(isinstance(self.lane, str | None), "lane", "a string", self.lane)
        require(isinstance(self.route, str | None), "route", "a string", self.route)
        is_fit = isinstance(self.route_by, str | None) or is_plain_function(self.route_by)
        require(is_fit, "route_by", "a key, or a plain function of the body", self.route_by)
        require(isinstance(self.exempt, bool | None), "exempt", "True or False", self.exempt)

    def request(self, route: str, lane: str) -> Request:
        """A request with this rule's tier. `route` is used only if the rule names no route."""
        criticality = (
            Criticality.CRITICAL if self.criticality is None else Criticality.parse(self.criticality)
        )
        return Request(self.route or route, criticality, lane)


Ruling = Rule | Criticality | str
NO_RULE = Rule()


def as_rule(ruling: Ruling | None) -> Rule:
    """A bare criticality is short for a rule that sets only that."""
    if ruling is None:
        return NO_RULE
    return ruling if isinstance(ruling, Rule) else Rule(criticality=ruling)


class RuleTable:
    """Rules by patterns such as "/search", "POST /orders/{id}" and "PUT,DELETE /reports/*".

    The first match wins.
    """

    def __init__(self, rules: Mapping[str, Ruling]) -> None:
        self._rows = [(*_compile(pattern), as_rule(ruling)) for pattern, ruling in rules.items()]
        self._patterns = list(rules)

    def unmatched(self, routes: Sequence[tuple[frozenset[str], str]]) -> Iterator[str]:
        """The patterns that surely match none of these routes, each given by its methods and its template."""
        for pattern, (methods, _, _) in zip(self._patterns, self._rows, strict=True):
            paths = (path for known, path in routes if not (methods and known) or methods & known)
            if not any(_may_overlap(pattern.partition("/")[2], path) for path in paths):
                yield pattern

    def find(self, method: str, path: str) -> Rule:
        for methods, paths, rule in self._rows:
            if (not methods or method in methods) and paths.fullmatch(path):
                return rule
        return NO_RULE


def _may_overlap(pattern: str, template: str) -> bool:
    """Whether one path could match both, by their segments. A path parameter may match anything."""
    ours, theirs = (each.strip().strip("/").split("/") for each in (pattern, template))
    for pair in zip_longest(ours, theirs, fillvalue=""):
        if any(re.search(r"[*(\[\\?]|:path}|<\w+:", each.replace("<int:", "<")) for each in pair):
            return True  # it may span segments
        if pair[0] != pair[1] and not (all(pair) and any(re.search("[{<]", each) for each in pair)):
            return False
    return True


def _compile(pattern: str) -> tuple[frozenset[str], re.Pattern[str]]:
    allowed = 'a path with an optional method, such as "/search" or "POST /orders/*"'
    require(isinstance(pattern, str) and "/" in pattern, "a pattern in rules", allowed, pattern)
    names, _, path = pattern.strip().partition("/")
    methods = frozenset(names.upper().replace(",", " ").split())
    require(methods <= METHODS, "a pattern in rules", allowed, pattern)
    methods |= {"HEAD"} if "GET" in methods else set()  # which runs the same handler
    parts = re.split(r"(\*+|\{[^}]*\})", "/" + path.rstrip("/"))
    wild = (".*" if part[0] == "*" or part.endswith(":path}") else "[^/]+" for part in parts[1::2])
    regex = "".join(re.escape(literal) + next(wild, "") for literal in parts[::2])
    return methods, re.compile(regex + "/?", re.DOTALL)
