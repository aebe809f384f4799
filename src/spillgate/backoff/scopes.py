"""Which of a destination's calls are in trouble: one path or model, all under a prefix, or all of them.

A call has a *trail*: its path's segments, and then what its body asks for. Each prefix of a trail may have a
*scope*, with a throttle and a breaker. A call goes by the narrowest scope on its trail, and its answer counts
there and opens a scope one step narrower. So a scope hears each of its branches only once:

- When /v1/models/a keeps failing, /v1/models has heard one failure, and /v1/models/b is sent.
- When /users/ann, /users/bob and so on all fail, /users has heard many, and holds back /users/eve.

A destination that accepts everything has only its widest scope, and no trail is worked out.
"""

import re
from collections import OrderedDict
from collections.abc import Callable, Iterator
from copy import copy
from itertools import accumulate

from spillgate.backoff.breaker import Breaker
from spillgate.backoff.throttle import Throttle
from spillgate.terms import Reply

MOST_SCOPES = 32  # of one channel; the one used longest ago is forgotten
DEEPEST = 8  # segments; the last takes the rest of the path

_ID = re.compile(r"[0-9]+|[0-9a-fA-F-]{16,}(:\w+)?")

Trail = Callable[[], tuple[int, ...]]  # a hash of each prefix, so that a long path takes no memory


def trail_of(path: str, topic: str) -> tuple[int, ...]:
    segments = path.partition("?")[0].strip("/").split("/", DEEPEST - 1)
    steps = ["*" if _ID.fullmatch(each) else each for each in segments] + [topic] * bool(topic)
    steps[-1] += "?"  # /orders itself is not the scope of all that is under /orders
    return tuple(accumulate(steps, lambda before, step: hash((before, step)), initial=0))[1:]


class Scope:
    __slots__ = ("accepting", "breaker", "is_leaf", "last_refusal", "throttle")

    def __init__(self, throttle: Throttle, is_leaf: bool = False) -> None:
        self.throttle = throttle
        self.breaker = Breaker()
        self.is_leaf = is_leaf  # it stands for one whole trail
        self.accepting = 1.0  # the share of recent attempts
        self.last_refusal: Reply | None = None  # a local refusal takes after it


class Scopes:
    __slots__ = ("narrower", "widest")

    def __init__(self, now: float) -> None:
        self.widest = Scope(Throttle(now))
        self.narrower: OrderedDict[int, Scope] = OrderedDict()

    def __iter__(self) -> Iterator[Scope]:
        yield self.widest
        yield from self.narrower.values()

    def find(self, trail: Trail) -> Scope:
        return self._walk(trail())[0] if self.narrower else self.widest

    def _walk(self, steps: tuple[int, ...]) -> tuple[Scope, int]:
        """The narrowest scope, and how many steps lead to it."""
        scope, depth = self.widest, 0
        while depth < len(steps) and steps[depth] in self.narrower:
            scope, depth = self.narrower[steps[depth]], depth + 1
        for step in reversed(steps[:depth]):  # so that no scope is forgotten before those under it
            self.narrower.move_to_end(step)
        return scope, depth

    def branch(self, trail: Trail, accepted: bool) -> None:
        """Open a narrower scope, after an answer. Only one that was not `accepted` takes on the trouble."""
        steps = trail()
        wider, depth = self._walk(steps)
        if depth == len(steps):
            return
        scope = self.narrower[steps[depth]] = Scope(copy(wider.throttle), depth + 1 == len(steps))
        if accepted:
            scope.throttle.forgive()
        else:
            scope.accepting, scope.last_refusal = wider.accepting, wider.last_refusal
            scope.breaker = copy(wider.breaker)
            scope.breaker.failures = min(1, scope.breaker.failures)
        self._walk(steps)
        if len(self.narrower) > MOST_SCOPES:
            self.narrower.popitem(last=False)
