"""How far a caller's headers count."""

from spillgate.admission.request import Request
from spillgate.wire.claims import Claims
from spillgate.wire.luck import luck_of


def apply_claims(
    claims: Claims, trusted: bool, ruled: Request, now: float, unix_time: float
) -> tuple[Request, Request]:
    """The request to admit, and the one that its handler sees and passes on. `ruled` is the operator's word.

    A stranger may only hold its own request back. Were its deadline passed on, it could abort a handler
    between two of that handler's calls.
    """
    tier = ruled.criticality if claims.criticality is None else claims.criticality
    if not trusted:
        tier = min(tier, ruled.criticality)
        return Request(ruled.route, tier, ruled.lane, now + claims.time_left, claims.attempt), ruled
    age = claims.age(unix_time)
    deadline = now + claims.time_left - age
    request = Request(ruled.route, tier, ruled.lane, deadline, claims.attempt, age, job=claims.job)
    if claims.job is not None:
        request.luck = luck_of(claims.job, unix_time)
    return request, request
