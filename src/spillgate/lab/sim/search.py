"""The best fixed cap for each replica, picked with hindsight."""

from math import ceil, inf

from spillgate.lab.sim.engine import run
from spillgate.lab.sim.result import Result
from spillgate.lab.sim.workload import Workload

STRIDES = (2.0, 1.4, 1.18, 1.08)  # the factors by which `best_cap` raises and lowers the cap, in turn
LARGEST = 200_000
RUNG = 3  # the coarse search multiplies the cap by this: 1, 3, 9, 27 and so on
# A cap is as good as the best if it keeps 99% of the best goodput, and leaves at most 1.1 times as many
# requests unserved.
NEARLY = 0.99
MORE_LOST = 1.1


def best_cap(workload: Workload, start: int | None = None) -> tuple[int, Result]:
    """Find the cap with the most goodput by hill climbing, in ever smaller steps. A tie goes to the lower."""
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

    Once a cap fills the bottleneck, a higher one adds waiting but no goodput, until callers time out. So the
    cap with the most goodput may be a high one that won by chance, and has a needlessly long latency. This
    bisects below it, to within 5%.
    """
    high, result = best_cap(workload, _coarse_search(workload))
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


def _coarse_search(workload: Workload) -> int:
    """Try caps of 1, 3, 9 and so on until one refuses nothing, and return the best as a place to start.

    Hill climbing alone can stop where goodput is flat, or on the lower of two peaks when routes need
    different caps.
    """
    goodputs, cap = {}, 1
    while cap <= LARGEST:
        result = run(workload, cap)
        goodputs[cap] = result.summary().goodput
        if not result.summary(0).refused:
            break
        cap *= RUNG
    return max(goodputs, key=goodputs.__getitem__)
