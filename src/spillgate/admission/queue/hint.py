"""When a refused caller should come back."""

from math import sqrt

from spillgate.terms import Criticality

SHORTEST = 0.25  # seconds: the least backlog that a hint is based on
LONGEST = 60.0  # seconds; some clients ignore a longer Retry-After
JITTER = 1.0  # the hint is spread evenly from 1 to 1 + JITTER times its base

TIER_FACTOR = (4.0, 2.0, 1.0, 0.5)  # from SHEDDABLE up
LONGEST_BASE = LONGEST / (1 + JITTER)


def retry_hint(tier: Criticality, backlog: float, lasted: float, chance: float) -> float:
    """Seconds to wait, given the seconds of work in hand and how long the overload has lasted.

    An overload that has lasted is likely to go on. `chance` is uniform on [0, 1).
    """
    base = ((backlog if backlog > SHORTEST else SHORTEST) + sqrt(abs(lasted)) / 4) * TIER_FACTOR[tier]
    return (base if base < LONGEST_BASE else LONGEST_BASE) * (1 + JITTER * chance)


def quota_hint(recovery: float, chance: float) -> float:
    """Seconds to wait: the `recovery` time of the quota, however long that is, plus jitter."""
    return recovery + chance * max(recovery / 10, 0.05)
