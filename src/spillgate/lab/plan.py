"""What load to offer: streams of requests, their rate steps, and the seeded times of arrival."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate
from random import Random
from typing import NamedTuple

from spillgate.lab.behaviour import Behaviour
from spillgate.terms import Criticality

MAX_REQUESTS = 2_000_000  # each leaves a record in memory
MAX_SECONDS = 3_600
MAX_RATE = 100_000
MAX_STEPS = 100
MAX_TIMEOUT = 600
MAX_SOCKETS = 20_000  # fewer than the local ports that a system usually has for outgoing connections
MAX_BODY = 16 * 2**20

# A placeholder for a request's body. If the stream has a `judge`, each request replaces it with a random id
# of the same length, so Content-Length stays right.
UNIQUE = "unique-for-each-request-00000000"

_TOKEN = re.compile(r"[!#$%&'*+.^_`|~0-9A-Za-z-]+")
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")


class LoadError(Exception):
    """The run cannot take place. The message is fit to show to a user."""


class Step(NamedTuple):
    """A mean rate, in requests per second, held for some time. A rate of 0 is a pause."""

    rate: float
    seconds: float


@dataclass(frozen=True, slots=True, kw_only=True)
class Stream:
    """One kind of request, with its own schedule and its own connections."""

    steps: Sequence[Step]
    name: str = "load"
    path: str | None = None  # None takes the URL's own
    method: str = "GET"
    headers: Sequence[tuple[str, str]] = ()
    body: bytes = b""
    tier: Criticality | Mapping[Criticality, float] | None = None  # one tier, or a weight for each
    # Reads the body of an answer that would count as served. It returns None if the body is good, or else the
    # cause, and the request then counts as an error.
    judge: Callable[[bytes], str | None] | None = None
    behaviour: Behaviour = Behaviour.ONCE
    keep_alive: bool = True  # False opens a connection for every request
    connections: int = 0  # opened before the run and kept open; more are opened when none is free

    def __post_init__(self) -> None:
        _within("the number of steps", len(self.steps), 1, MAX_STEPS)
        for rate, seconds in self.steps:
            _within("a rate", rate, 0, MAX_RATE, " requests per second")
            _within("a step's duration", seconds, 0.01, MAX_SECONDS, " s")
        _within("connections", self.connections, 0, MAX_SOCKETS)
        _within("the body's size", len(self.body), 0, MAX_BODY, " bytes")
        if self.connections and not self.keep_alive:
            raise LoadError("connections cannot be kept open when every request opens a new one")
        if self.path is not None and not self.path.startswith("/"):
            raise LoadError(f"a path must start with '/', got {self.path!r}")
        if not _TOKEN.fullmatch(self.method):
            raise LoadError(f"the method must be one word, such as POST, got {self.method!r}")
        for name, value in self.headers:
            if not _TOKEN.fullmatch(name):
                raise LoadError(f"a header's name must be one word, such as Accept, got {name!r}")
            if _CONTROL.search(value):
                raise LoadError(f"the value of the header {name} holds a line break or control character")
        for weight in self.mix.values():
            _within("a tier's weight", weight, 0, 1_000_000)
        if not any(self.mix.values()):
            raise LoadError("at least one tier must have a weight above 0")

    @property
    def mix(self) -> dict[Criticality | None, float]:
        """The weight of each tier."""
        return dict(self.tier.items()) if isinstance(self.tier, Mapping) else {self.tier: 1.0}

    @property
    def seconds(self) -> float:
        return sum(seconds for _, seconds in self.steps)

    def windows(self) -> Iterator[tuple[float, float, float]]:
        """Each step's rate, start and end."""
        start = 0.0
        for rate, seconds in self.steps:
            yield rate, start, start + seconds
            start += seconds

    def arrivals(self, seed: int) -> Iterator[tuple[float, Criticality | None]]:
        """Yield Poisson times of arrival, each with a tier.

        The random numbers come from the seed and this stream's name, so adding another stream to the run does
        not change them.
        """
        random = Random(f"{seed}/{self.name}")
        tiers, weights = list(self.mix), list(accumulate(self.mix.values()))
        for rate, at, end in self.windows():
            while rate and (at := at + random.expovariate(rate)) < end:
                yield at, tiers[0] if len(tiers) == 1 else random.choices(tiers, cum_weights=weights)[0]


def check_run(streams: Sequence[Stream], timeout: float) -> None:
    """Raise `LoadError` if the streams share a name, send nothing, or together exceed a limit."""
    names = [stream.name for stream in streams]
    if not names or len(set(names)) < len(names):
        raise LoadError(f"a run needs one or more streams, each with its own name, got {names}")
    _within("the timeout", timeout, 0.001, MAX_TIMEOUT, " s")
    _within("the run's duration", max(stream.seconds for stream in streams), 0, MAX_SECONDS, " s")
    _within("connections", sum(stream.connections for stream in streams), 0, MAX_SOCKETS)
    requests = sum(rate * seconds for stream in streams for rate, seconds in stream.steps)
    if not requests:
        raise LoadError("at least one rate must be above 0")
    _within("the number of requests (rate x duration)", requests, 0, MAX_REQUESTS)


def _within(what: str, value: float, least: float, most: float, unit: str = "") -> None:
    if not least <= value <= most:  # also catches NaN
        raise LoadError(f"{what} must be from {least:,} to {most:,}{unit}, got {value:,.10g}")
