"""How long to wait before a retry: the destination's hint, and decorrelated jitter on top."""

AFTER_FAILURE = 0.05, 0.3  # seconds: the least jitter, and the least that it may reach
AFTER_REFUSAL = 0.0, 2.0  # a crowd that was refused together must not come back together
LONGEST = 10.0


def jitter(refused: bool, hint: float, last: float, room: float, chance: float) -> float:
    """`last` is the call's previous jitter, and `room` the most that it could still wait past the hint."""
    low, high = AFTER_REFUSAL if refused else AFTER_FAILURE
    high = min(max(high, 3 * last, hint / 2), LONGEST, room / 2)
    low = min(low, high)
    return low + (high - low) * chance
