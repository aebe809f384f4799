"""A request, and the two things that it can hold: a place in a queue and the right to run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from typing import TYPE_CHECKING

from spillgate.terms import Criticality, Outcome, Refusal

if TYPE_CHECKING:
    from spillgate.admission.learning.cohort import Sample
    from spillgate.admission.route import Route
    from spillgate.admission.tenancy.ledger import Account
    from spillgate.admission.tenancy.quotas import Purse

DEFAULT_LANE = "default"
SUBSCRIPTIONS = "subscriptions"  # open streams that mostly idle
STALLED = "stalled"  # admitted work that is waiting on its caller
EVENT_LOOP = "event loop"  # where requests are parked until the loop has caught up
READS = "a2a reads"  # an agent's polls, which a limit meant for its tasks does not bind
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
    paid: bool = False  # it is a part of running work, which has already passed its tenant's quotas
    detached: bool = False  # its work outlives the answer, so the deadline bounds only its wait


@dataclass(slots=True, eq=False)
class Permit:
    """The right to run. `route` is where it holds a slot, and None once it is released."""

    request: Request
    route: Route | None
    started: float
    sample: Sample | None = None  # set when the learner is timing this request
    watched: bool = False  # the learner asks to hear if the caller hangs up
    excused: bool = False  # in shadow mode: it would have been refused
    arrived: float | None = None  # before any wait; set only while the gate is observed
    hung_up: bool = False
    account: Account | None = None  # its tenant's, while it holds a slot
    place: int | None = None  # in the pool of its account's ledger, under a learned limit
    purse: Purse | None = None
    reserved: dict[str, float] | None = None  # what is still set aside for it there, by resource
    let_down: bool = False  # a call that it made ended in a refusal, or used up its retries
    outcome: Outcome = Outcome.SERVED  # the holder may change this before the release


@dataclass(slots=True, eq=False)
class Ticket:
    """A place in a queue. It gets exactly one answer, unless its holder withdraws it."""

    request: Request
    route: Route | None  # where it waits; None once it has left
    since: float
    resumes: Permit | None = None  # work that has begun and needs its slot back
    firm: bool = False  # it resumes, and waits for a slot however long that takes
    favoured: bool = False  # it waits patiently even in a strict queue
    brief: bool = False  # it joined a strict queue
    cleared: bool = False  # it was parked, and may now be offered again
    answer: Permit | Refusal | None = None
    wake: Callable[[], None] | None = None  # for whoever waits; the core never calls it
