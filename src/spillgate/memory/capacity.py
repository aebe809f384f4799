"""A remembered capacity is that of a whole server, as its workers get very uneven parts of a bottleneck."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from spillgate.admission.stats.demand import Load, ratios

Capacities = Mapping[str, tuple[float, str]]  # by a `Load`'s route: requests a second, and the bottleneck


def demand_of(workers: Sequence[Sequence[Load]], remembered: Capacities) -> dict[str, float]:
    """By route, demand over capacity at its bottleneck: by memory, until all workers have measured theirs.

    If more is finished than a remembered capacity allows, that is the capacity.
    """
    loads = [load for each in workers for load in each if load.route in remembered]
    if all(load.bottleneck is not None for load in loads):
        return ratios(workers)
    offered: defaultdict[str, float] = defaultdict(float)
    finished: defaultdict[str, float] = defaultdict(float)
    for load in loads:
        capacity, bottleneck = remembered[load.route]
        offered[bottleneck] += load.offered / capacity
        finished[bottleneck] += min(load.offered, load.capacity) / capacity
    others = ratios([[load for load in each if load.route not in remembered] for each in workers])
    at = {load.route: remembered[load.route][1] for load in loads}
    return others | {route: offered[each] / max(1.0, finished[each]) for route, each in at.items()}


def multiples(workers: Sequence[Sequence[Load]]) -> dict[str, float]:
    """By route: the whole server's capacity, as a multiple of its first worker's."""
    totals: defaultdict[str, float] = defaultdict(float)
    for load in (load for each in workers for load in each):
        totals[load.route] += load.capacity
    return {load.route: totals[load.route] / load.capacity for load in workers[0] if load.capacity}
