"""How far a caller's headers count."""

from spillgate.admission.request import Request
from spillgate.runtime.context import RequestContext
from spillgate.wire.claims import Claims


def apply_claims(
    claims: Claims, trusted: bool, request: Request, context: RequestContext, now: float, unix_time: float
) -> None:
    """A stranger may only hold its own request back, and nothing that it says reaches the context.

    Were its deadline passed on, it could abort a handler between two of that handler's calls.
    """
    request.attempt = claims.attempt
    if not trusted:
        request.deadline = now + claims.time_left
        if claims.criticality is not None:
            request.criticality = min(request.criticality, claims.criticality)
        return
    request.age = claims.age(unix_time)
    request.deadline = context.deadline = now + claims.time_left - request.age
    request.job = context.job = claims.job
    if claims.criticality is not None:
        request.criticality = context.criticality = claims.criticality
