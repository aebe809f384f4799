"""When a refused caller should come back."""

from math import sqrt

from spillgate.terms import Criticality

SHORTEST = 0.25
LONGEST = 60.0  # some clients ignore a longer Retry-After
JITTER = 1.0  # the hint is spread evenly from 1 to 1 + JITTER times its base

TIER_FACTOR = {
    Criticality.CRITICAL_PLUS: 0.5,
    Criticality.CRITICAL: 1.0,
    Criticality.SHEDDABLE_PLUS: 2.0,
    Criticality.SHEDDABLE: 4.0,
}


def retry_hint(tier: Criticality, backlog: float, lasted: float, chance: float) -> float:
    """Seconds to wait, given the seconds of work in hand and how long the overload has lasted.

    An overload that has lasted is likely to go on. `chance` is uniform on [0, 1).
    """
    base = (max(SHORTEST, backlog) + sqrt(max(0.0, lasted)) / 4) * TIER_FACTOR[tier]
    return min(base, LONGEST / (1 + JITTER)) * (1 + JITTER * chance)
