"""The best fixed cap, picked with hindsight."""

from math import inf

from spillgate.lab.sim.engine import run
from spillgate.lab.sim.result import Result
from spillgate.lab.sim.workload import Workload

STRIDES = (2.0, 1.4, 1.18, 1.08)
LARGEST = 200_000


def best_cap(workload: Workload, start: int | None = None) -> tuple[int, Result]:
    """Climb to the cap with the most goodput, in ever smaller strides. Among equals the lowest wins."""
    goodputs: dict[int, float] = {}
    best_goodput, best, kept = -inf, 0, None

    def improves(cap: int) -> bool:
        nonlocal best_goodput, best, kept
        if cap in goodputs or not 1 <= cap <= LARGEST:
            return False
        result = run(workload, cap)
        goodput = goodputs[cap] = result.summary().goodput
        better = goodput > best_goodput or (goodput == best_goodput and cap < best)
        if better:
            best_goodput, best, kept = goodput, cap, result
        return better

    improves(start or sum(spec.size for spec in workload.scenario.bottlenecks.values()) or 1)
    for stride in STRIDES:
        while improves(max(best + 1, round(best * stride))):
            pass
        while improves(min(best - 1, round(best / stride))):
            pass
    assert kept is not None
    return best, kept
