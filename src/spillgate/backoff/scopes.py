"""Which of a destination's calls are in trouble: one path or model, all under a prefix, or all of them.

A call's *trail* is a list of steps from general to specific: its path's segments with ids masked, then the
model or tool that its body names, if any, then the ids. For /users/42 it is `users`, `*`, `users/42`.

Each prefix of a trail may have a *scope*, with a breaker and a record of refusals. A call is judged by the
narrowest scope on its trail. Its answer counts there, and opens a scope one step narrower for later calls
like it. So a scope hears from each of its branches only once:

- When /v1/models/a keeps failing, /v1/models has heard one failure, and /v1/models/b is sent.
- When /users/ann, /users/bob and so on all fail, /users has heard many, and holds back /users/eve.

A destination that accepts everything has only its widest scope, and no trail is worked out.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import copy
from itertools import accumulate
from typing import NamedTuple

from spillgate.backoff.breaker import Breaker
from spillgate.terms import Heard, Reply

MOST_SCOPES = 64  # of one channel; the one used longest ago is forgotten
# Ids of one route that get their own scope, as /shards/1 to /shards/4 would. Further ids share the route's.
MOST_IDS = 4
DEEPEST = 8  # segments; the last takes the rest of the path

SMOOTHING = 1 / 16  # the weight of each answer in `Scope.accepting`
# Thresholds for `Scope.accepting`. The throttle applies to a scope once that falls below STRAINED (for a
# whole trail) or STRAINED_PREFIX (for a prefix), and until it rises above WELL_AGAIN.
STRAINED, STRAINED_PREFIX, WELL_AGAIN = 0.75, 0.65, 0.95

_ID = re.compile(r"[0-9]+|[0-9a-fA-F-]{16,}(:\w+)?|(?=\D*\d)\w{12,}")


class Steps(NamedTuple):
    prefixes: tuple[int, ...]  # a hash of each, so that a long path takes no memory
    has_ids: bool  # whether the path has ids, which are then the last step


Trail = Callable[[], Steps]


def trail_of(path: str, topic: str) -> Steps:
    segments = path.partition("?")[0].strip("/").split("/", DEEPEST - 1)
    steps = ["*" if _ID.fullmatch(each) else each for each in segments]
    ids = "/".join(segments) if steps != segments else ""
    steps[-1] += "?"  # /orders itself is not the scope of all that is under /orders
    steps += filter(None, (topic, ids))
    prefixes = accumulate(steps, lambda before, step: hash((before, step)), initial=0)
    return Steps(tuple(prefixes)[1:], bool(ids))


class Scope:
    __slots__ = ("accepting", "breaker", "failing", "ids", "is_leaf", "last_refusal", "throttled", "wider")

    def __init__(self, wider: "Scope | None" = None, is_leaf: bool = False) -> None:
        self.wider = wider
        self.breaker = Breaker()
        self.is_leaf = is_leaf  # it stands for one whole trail
        self.ids = 0  # how many ids it has seen, if it is a route with ids
        self.accepting = 1.0  # the share of recent attempts that were accepted
        self.throttled = False
        self.failing = False  # its last answer was a failure
        self.last_refusal: Reply | None = None  # local refusals copy its status, reason and hint

    @property
    def is_refused_lately(self) -> bool:
        return self.last_refusal is not None and self.accepting < 0.99

    def failed_branches(self) -> int:
        """The longest current run of failures in this scope or any wider one."""
        return max(self.breaker.failures, self.wider.failed_branches() if self.wider else 0)

    def hear(self, reply: Reply) -> None:
        self.accepting += ((reply.heard is Heard.ACCEPTED) - self.accepting) * SMOOTHING
        self.failing = reply.heard is Heard.FAILED
        if reply.heard is Heard.REFUSED:
            self.last_refusal = reply
            self.throttled |= self.accepting < (STRAINED if self.is_leaf else STRAINED_PREFIX)
        elif self.accepting > WELL_AGAIN:
            self.throttled = False

    def narrowed(self, is_leaf: bool, accepted: bool) -> "Scope":
        """A new scope one step narrower than this one, for a call that has just been answered.

        If the call was accepted, the new scope starts unthrottled, though a refusal or two may change that.
        Otherwise it inherits this scope's throttling and breaker.
        """
        scope = Scope(self, is_leaf)
        if is_leaf or self.throttled:  # or one deep path would count against each prefix again and again
            scope.accepting = max(self.accepting, STRAINED) if accepted else self.accepting
        if not accepted:
            scope.throttled = self.throttled
            scope.failing = self.failing
            scope.last_refusal = self.last_refusal
            scope.breaker = copy(self.breaker)
            scope.breaker.failures = min(is_leaf or self.breaker.is_open, self.breaker.failures)
        return scope


class Scopes:
    __slots__ = ("narrower", "widest")

    def __init__(self) -> None:
        self.widest = Scope()
        self.narrower: OrderedDict[int, Scope] = OrderedDict()

    def __iter__(self) -> Iterator[Scope]:
        yield self.widest
        yield from self.narrower.values()

    def find(self, trail: Trail) -> Scope:
        return self._walk(trail().prefixes)[0] if self.narrower else self.widest

    def _walk(self, steps: tuple[int, ...]) -> tuple[Scope, int]:
        """The narrowest scope, and how many steps lead to it."""
        scope, depth = self.widest, 0
        while depth < len(steps) and steps[depth] in self.narrower:
            scope, depth = self.narrower[steps[depth]], depth + 1
        for step in reversed(steps[:depth]):  # so that no scope is forgotten before those under it
            self.narrower.move_to_end(step)
        return scope, depth

    def branch(self, trail: Trail, accepted: bool) -> None:
        """Open a narrower scope, after an answer."""
        steps, has_ids = trail()
        wider, depth = self._walk(steps)
        if has_ids and depth + 1 == len(steps):
            wider.ids += 1
            wider.is_leaf = wider.ids > MOST_IDS
        if depth == len(steps) or (has_ids and wider.ids > MOST_IDS):
            return
        self.narrower[steps[depth]] = wider.narrowed(depth + 1 == len(steps), accepted)
        self._walk(steps)
        if len(self.narrower) > MOST_SCOPES:
            self.narrower.popitem(last=False)
