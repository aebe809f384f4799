"""The best fixed cap for each replica, picked with hindsight."""

from math import ceil, inf

from spillgate.lab.sim.engine import run
from spillgate.lab.sim.result import Result
from spillgate.lab.sim.workload import Workload

STRIDES = (2.0, 1.4, 1.18, 1.08)
LARGEST = 200_000
RUNG = 3  # the ratio between the caps of a survey
NEARLY = 0.99  # this share of the best goodput is as good,
MORE_LOST = 1.1  # unless the share that goes unserved grows by more than this factor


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

    slots = sum(spec.size for spec in workload.scenario.bottlenecks.values())
    improves(start or ceil(slots / workload.scenario.replicas.count) or 1)
    for stride in STRIDES:
        while improves(max(best + 1, round(best * stride))):
            pass
        while improves(min(best - 1, round(best / stride))):
            pass
    assert kept is not None
    return best, kept


def fair_cap(workload: Workload) -> tuple[int, Result]:
    """The lowest cap that is as good as the best, which is the one that an operator would choose.

    Goodput is flat from the knee until callers time out, so chance alone may crown a cap with a long queue.
    """
    high, result = best_cap(workload, _survey(workload))
    best, low = result.summary(), 0
    while high - low > max(1, high // 20):
        middle = (low + high) // 2
        trial = run(workload, middle)
        got = trial.summary()
        if got.goodput >= NEARLY * best.goodput and 1 - got.served <= MORE_LOST * (1 - best.served):
            high, result = middle, trial
        else:
            low = middle
    return high, result


def _survey(workload: Workload) -> int:
    """Where to start the climb: the best of a ladder of caps, up to one that refuses nothing.

    A climb alone can stop on a plateau, or on the lower of two peaks where routes want different caps.
    """
    goodputs, cap = {}, 1
    while cap <= LARGEST:
        result = run(workload, cap)
        goodputs[cap] = result.summary().goodput
        if not result.summary(0).refused:
            break
        cap *= RUNG
    return max(goodputs, key=goodputs.__getitem__)
