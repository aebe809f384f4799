"""What is known about a request, before it runs and while it waits."""

from dataclasses import dataclass
from math import inf

from spillgate.terms import Criticality

DEFAULT_LANE = "default"
SUBSCRIPTIONS = "subscriptions"  # open streams that mostly idle
STALLED = "stalled"  # admitted work that is waiting on its caller
EVENT_LOOP = "event loop"  # where requests are parked until the loop has caught up
QUOTAS = "quotas"  # where requests wait to learn whether their tenant has anything left
READS = "a2a reads"  # polls of A2A's and MCP's tasks, which a limit meant for those does not bind
OTHER_ROUTES = "(other)"  # stands for the routes past a bound
IDLE_LANES = (SUBSCRIPTIONS, STALLED)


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
    luck: float | None = None  # its job's, from 0, the best, to 1
    follow_up: bool = False  # it continues work that was admitted earlier
    inner: bool = False  # it serves work that was admitted earlier, so draining lets it pass
    paid: bool = (
        False  # it passes its tenant's quotas elsewhere: as a part of other work, or once it is named
    )
    detached: bool = False  # its work outlives the answer, so the deadline bounds only its wait
    block: bool = False  # it comes from `admit()`, and not from a server
    firm: bool = False  # it waits for its turn however long that takes, and only its deadline refuses it
    trusted: bool = True  # else its deadline can only shorten its wait
    work_deadline: float | None = None  # for work that outlives the answer, where that is not `deadline`


@dataclass(slots=True, eq=False)
class Waiter:
    """A request in a queue, as far as the queue's order and its wait policy go."""

    request: Request
    since: float
    begun: bool = False  # its work has begun, so it goes before all others
    favoured: bool = False  # it may wait although its tier is being shed
    patient: bool = False  # it is part of the backlog whose growth is watched
    set_aside: bool = False  # it was waiting when its tier was shed, and gets only slots that are left over
    found: int = 0  # the size of the backlog when it came
