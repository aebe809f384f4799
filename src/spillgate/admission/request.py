"""What is known about a request, before it runs and while it waits."""

from dataclasses import dataclass
from math import inf

from spillgate.admission.queue.ledger import Share
from spillgate.terms import Criticality

FEW = 8  # requests: so few can fare alike by chance

DEFAULT_LANE = "default"
SUBSCRIPTIONS = "subscriptions"  # open streams that mostly idle
STALLED = "stalled"  # admitted work that is waiting on its caller
EVENT_LOOP = "event loop"  # where requests are parked until the loop has caught up
QUOTAS = "quotas"  # where requests wait to learn whether their tenant has anything left
READS = "a2a reads"  # polls of A2A and MCP tasks; the general fixed limit does not apply to them
OTHER_ROUTES = "(other)"  # the one name for all further routes, once a table of routes is full
IDLE_LANES = (SUBSCRIPTIONS, STALLED)  # their requests are open, but do no work


@dataclass(slots=True)
class Request:
    """What is known about a piece of work before it runs."""

    route: str = ""
    criticality: Criticality = Criticality.CRITICAL
    lane: str = DEFAULT_LANE
    deadline: float = inf  # on the same clock as `now`
    attempt: int = 1
    age: float = 0.0  # how long it waited before it reached this process
    tenant: str | None = None
    job: str | None = None
    # From 0, the best, to 1; the same for all of a job's requests (see `queue.lottery`).
    luck: float | None = None
    follow_up: bool = False  # it continues work that was admitted earlier
    inner: bool = False  # it serves work that was admitted earlier, so draining lets it pass
    # Quotas are not checked on admission: the request is part of other work, or its tenant is named later.
    skips_quota: bool = False
    detached: bool = False  # its work outlives the answer, so the deadline bounds only its wait
    at_once: bool = False  # its caller has asked for an answer at once, so it never waits past the bound
    from_admit: bool = False  # it comes from `admit()`, and not from a server
    never_shed: bool = False  # it waits however long that takes, and only its deadline refuses it
    trusted: bool = True  # an untrusted caller's deadline can shorten its wait, but never lengthen it
    confides: bool = False  # for an agent's task: its caller may be told where a refusal began
    work_deadline: float | None = None  # for work that outlives the answer, where that is not `deadline`


@dataclass(slots=True, eq=False)
class Waiter:
    """A request in a queue, as far as the queue's order and its wait policy go."""

    request: Request
    since: float
    begun: bool = False  # its work has begun, so it goes before all others
    favoured: bool = False  # it may wait although its tier is being shed
    in_backlog: bool = False  # it counts in the backlog whose growth `WaitPolicy` watches
    set_aside: bool = False  # it was waiting when its tier was shed, and gets only slots that are left over
    share: Share | None = None  # the accounts that order it
