"""A scenario's requests, drawn once from a seed, so that every contender meets the same ones."""

from dataclasses import dataclass
from math import log1p, sqrt

import numpy as np

from spillgate.files.reading import InputError
from spillgate.lab.sim.scenario import Change, RouteSpec, Scenario
from spillgate.lab.sim.trace import Floats, read_trace

MAX_REQUESTS = 10_000_000
STEPS = 50  # a gradual change is made in this many steps


@dataclass(frozen=True, slots=True)
class Curve:
    """A step function of time: `values[i]` holds from `times[i]` until the next time."""

    times: Floats
    values: Floats

    @classmethod
    def of(cls, first: float, changes: list[tuple[Change, float]]) -> "Curve":
        times, values = [0.0], [first]
        for change, goal in sorted(changes, key=lambda pair: pair[0].at):
            while len(times) > 1 and times[-1] > change.at:  # drop the rest of an unfinished gradual change
                del times[-1], values[-1]
            steps = STEPS if change.over else 1
            times += list(np.linspace(change.at, change.at + change.over, steps))
            values += list(np.linspace(values[-1], goal, steps + 1)[1:])
        return cls(np.array(times), np.array(values, dtype=float))

    def at(self, times: Floats | float) -> Floats:
        return self.values[np.searchsorted(self.times, times, side="right") - 1]


@dataclass(frozen=True, slots=True)
class Workload:
    """Open-loop requests in order of arrival. Closed-loop ones are drawn as the run goes."""

    scenario: Scenario
    seed: int
    times: list[float]
    streams: list[int]  # indexes into the scenario's routes
    works: list[float]
    service_times: list[Curve]
    late: int  # requests left out because they come after the scenario's end


def draw(scenario: Scenario, seed: int) -> Workload:
    times: list[Floats] = []
    streams, works, curves, late = [], [], [], 0
    for index, route in enumerate(scenario.routes):
        random = np.random.default_rng([seed, index])
        changes = [change for change in scenario.changes if change.route == route.name]
        curve = Curve.of(route.service_time, [(c, c.service_time) for c in changes if c.service_time])
        room = MAX_REQUESTS - sum(map(len, times))
        at, extra = _arrivals(route, changes, scenario.duration, room, random)
        _check_room(len(at), room)
        work = curve.at(at) * lognormal(route.spread, len(at), random) + extra
        kept = at < scenario.duration
        late += int((~kept).sum())
        times.append(at[kept])
        works.append(work[kept])
        streams.append(np.full(kept.sum(), index))
        curves.append(curve)
    order = np.argsort(np.concatenate(times), kind="stable")
    at_list, stream_list, work_list = (
        np.concatenate(part)[order].tolist() for part in (times, streams, works)
    )
    return Workload(scenario, seed, at_list, stream_list, work_list, curves, late)


def lognormal(spread: float, count: int, random: np.random.Generator) -> Floats:
    """Draw `count` lognormal factors, with a mean of 1 and a standard deviation of `spread`."""
    variance = log1p(spread**2)
    return random.lognormal(-variance / 2, sqrt(variance), count)


def _arrivals(
    route: RouteSpec, changes: list[Change], duration: float, room: int, random: np.random.Generator
) -> tuple[Floats, Floats | float]:
    """Times of arrival, and any work that a trace adds to each."""
    if route.trace is not None:
        times, work = read_trace(route.trace)
        return route.start + times, work
    if route.rate is None:
        return np.full(route.at_once or 0, route.start, dtype=float), 0.0
    rate = Curve.of(route.rate, [(c, c.rate) for c in changes if c.rate is not None])
    edges = np.clip(np.append(rate.times, duration), min(route.start, duration), duration)
    expected = rate.values * np.diff(edges)
    _check_room(expected.sum(), room)
    counts = random.poisson(expected / route.burst)
    times = random.uniform(np.repeat(edges[:-1], counts), np.repeat(edges[1:], counts))
    return np.repeat(np.sort(times), route.burst), 0.0


def _check_room(requests: float, room: int) -> None:
    if requests > room:
        raise InputError(
            f"the routes send more than the limit of {MAX_REQUESTS:,} requests; lower a rate or duration"
        )
