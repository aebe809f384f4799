"""Allows for tenants whose requests differ in cost, since a fair queue's mix of them follows the limit.

A cut admits more of the tenant that held least, and that alone can move latency more than any congestion.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from math import exp, log
from statistics import fmean

from spillgate.admission.learning.cohort import Reading, Sample, read

FEWEST = 3  # samples of a tenant, for their mean to count
MEMORY = 500  # samples


def mix_effect(before: Sequence[Sample], after: Sequence[Sample], now: float) -> float:
    """How much of the fall in log latency between two cohorts comes only from their mix.

    The same wait is a large slowdown for quick work and a slight one for slow work. So each route and tenant
    is compared with itself; or each route, where tenants are too many to have samples on both sides.
    """
    alike = _fall_within(before, after, _tenant_of, now)
    if alike is None:
        alike = _fall_within(before, after, _route_of, now)
    return 0.0 if alike is None else log(read(before, now).slowdown / read(after, now).slowdown) - alike


def tenant_skew(before: Sequence[Sample], after: Sequence[Sample], now: float) -> float:
    """The factor that gives `after` the latency that it would have had with the tenants of `before`."""
    by_tenant, by_route = (_fall_within(before, after, kind, now) for kind in (_tenant_of, _route_of))
    return 1.0 if by_tenant is None or by_route is None else exp(by_route - by_tenant)


def _route_of(sample: Sample) -> Hashable:
    return id(sample.baseline)


def _tenant_of(sample: Sample) -> Hashable:
    return id(sample.baseline), sample.tenant


def _fall_within(
    before: Sequence[Sample], after: Sequence[Sample], kind: Callable[[Sample], Hashable], now: float
) -> float | None:
    kinds: defaultdict[Hashable, tuple[Reading, Reading]] = defaultdict(lambda: (Reading(), Reading()))
    for side, samples in enumerate((before, after)):
        for sample in samples:
            kinds[kind(sample)][side].add(sample, now, sample.baseline.instant)
    pairs = [(one, two) for one, two in kinds.values() if one.count and two.count]
    if sum(two.count for _, two in pairs) < max(1, len(after) / 4):
        return None
    weights = [one.count * two.count / (one.count + two.count) for one, two in pairs]
    return fmean([log(one.slowdown / two.slowdown) for one, two in pairs], weights)


class Turnover:
    """Tenants take the slots in turns that last as long as the costliest work, however rare that is."""

    def __init__(self) -> None:
        self._tenants: dict[str | None, tuple[float, float]] = {}  # requests, and their seconds
        self._fresh = 0

    def note(self, tenant: str | None, took: float) -> None:
        count, seconds = self._tenants.get(tenant, (0.0, 0.0))
        self._tenants[tenant] = count + 1, seconds + took
        self._fresh += 1
        if self._fresh == MEMORY:
            self._fresh = 0
            self._tenants = {name: (n / 2, total / 2) for name, (n, total) in self._tenants.items() if n > 1}

    def length(self, service_time: float) -> float:
        """The latency of the tenant in a typical slot, for work that takes `service_time` on average."""
        known = [pair for pair in self._tenants.values() if pair[0] >= FEWEST]
        if len(known) < 2 or not (total := sum(seconds for _, seconds in known)):
            return service_time
        by_slot = sum(seconds**2 / count for count, seconds in known) / total
        by_request = total / sum(count for count, _ in known)
        # Tenants that differ only in their routes are allowed for in `service_time` already.
        return min(by_slot, service_time * by_slot / by_request)
