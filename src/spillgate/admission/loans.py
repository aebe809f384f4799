"""Lends a request's slot to its inner work, when that work finds the lane full.

The parent waits for its child, so a child that queued for the parent's slot would deadlock. A slot is lent to
one child at a time. Further children queue as usual, and take whichever comes first: a slot of their own, or
the loan.
"""

from collections import deque

from spillgate.admission.lane import Permit, Route, Ticket
from spillgate.admission.request import Request
from spillgate.admission.scheduler import Scheduler


def lend(scheduler: Scheduler, parent: Permit, request: Request, route: Route, now: float) -> Permit:
    loan = parent.loan = scheduler.count_admission(request, route, now)
    loan.route, loan.lender = route, parent
    return loan


def add_waiting_child(parent: Permit, ticket: Ticket) -> None:
    waiting_children = parent.waiting_children = parent.waiting_children or deque()
    while waiting_children and waiting_children[0].route is None:
        waiting_children.popleft()
    waiting_children.append(ticket)


def end_loan(scheduler: Scheduler, loan: Permit, now: float) -> None:
    parent, loan.lender, loan.route = loan.lender, None, None
    assert parent is not None
    parent.loan, loan.loan = loan.loan, None
    if parent.loan is not None:  # the child had lent the slot on, so the grandchild now borrows it
        parent.loan.lender = parent
    while parent.waiting_children and parent.loan is None:
        if (ticket := parent.waiting_children.popleft()).route is not None:
            scheduler.answer(ticket, lend(scheduler, parent, ticket.request, ticket.route, now), now)


def hand_slot_to_child(scheduler: Scheduler, parent: Permit, now: float) -> None:
    """The parent has ended, and its child keeps the slot."""
    loan, parent.loan = parent.loan, None
    assert loan is not None and loan.route is not None
    loan.lender = None
    scheduler.seat(loan, loan.route, now)
