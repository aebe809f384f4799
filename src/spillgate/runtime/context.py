"""The request that the running code is serving."""

import asyncio
import threading
from collections.abc import Callable
from contextvars import Context, ContextVar
from dataclasses import replace
from functools import partial
from math import inf
from typing import cast

from spillgate.admission.lane import Permit
from spillgate.admission.request import SUBSCRIPTIONS, Request
from spillgate.admission.tenancy.plans import CPU_SECONDS
from spillgate.runtime.cpu import Bill, Meter
from spillgate.runtime.driver import Driver
from spillgate.runtime.refused_calls import note_last_refusal
from spillgate.runtime.stacks import running_loop
from spillgate.terms import Criticality, Refusal, Refused

NO_REQUEST = Request()


class RequestContext:
    """What `current()` returns: the criticality, tenant, job and deadline of the running work.

    Outgoing calls inherit these, so they come only from a trusted caller or the service's own rules.
    """

    __slots__ = ("_driver", "_outer", "_owner", "_permit", "_request", "_token_payer")

    def __init__(
        self,
        driver: Driver | None = None,
        request: Request = NO_REQUEST,
        permit: Permit | None = None,
        owner: object = None,
        outer: "RequestContext | None" = None,
    ) -> None:
        """`owner` is the task or thread that holds the permit. Its child tasks hold nothing."""
        self._driver = driver
        self._request = request
        self._permit = permit
        self._owner = owner
        self._outer = outer if outer is not None and outer._owner == owner else None
        self._token_payer: RequestContext | None = None if outer is None else outer._token_payer
        self._start_metering()

    def _start_metering(self) -> None:
        """Bill the CPU time so far to the previous context. Call before this one becomes current."""
        if self._permit is not None and self._driver is not None and (meter := self._driver.meter):
            meter.install()
            meter.bill_elapsed(_payer())

    @property
    def criticality(self) -> Criticality:
        return self._request.criticality

    @property
    def tenant(self) -> str | None:
        return self._request.tenant

    @property
    def job(self) -> str | None:
        return self._request.job

    @property
    def time_left(self) -> float | None:
        """Seconds until the deadline, and no less than 0; None when there is none."""
        if self._driver is None or self._request.deadline == inf:
            return None
        return max(0.0, self._request.deadline - self._driver.clock())

    @property
    def time_for_work(self) -> float:
        """For Spillgate's own use: the seconds left to work that goes on after the answer, or infinity."""
        request = self._request
        deadline = request.deadline if request.work_deadline is None else request.work_deadline
        return inf if self._driver is None else deadline - self._driver.clock()

    @property
    def under_pressure(self) -> bool:
        """Whether work like this is queueing or being refused, so that a cheaper answer would help."""
        driver = self._driver
        if driver is None or self._permit is None:
            return False
        return driver.under_pressure(self._permit)

    def quota_left(self, resource: str) -> float | None:
        """How much of a resource this request may still use; None if its tenant has no such quota."""
        if self._driver is None or self._permit is None:
            return None
        return self._driver.quota_left(self._permit, resource)

    def token_meter(self) -> Callable[[int, int], None] | None:
        """For Spillgate's own use: a function that charges input and output tokens, if a quota counts them.

        Work that has ended pays no more, since a task that it started may now be serving other tenants.
        """
        payer = self._token_payer or self
        if payer._driver is None or not payer._driver.counts_tokens or not payer.is_admitted:
            return None
        return partial(payer._driver.count_tokens, cast(Permit, payer._permit))

    def _inherit_token_payer(self, outer: "RequestContext") -> None:
        """Another shedder's `admit()` around a model call does not change who pays for it."""
        payer = outer._token_payer or outer
        if (
            payer._driver
            and payer._driver.counts_tokens
            and not (self._driver and self._driver.counts_tokens)
        ):
            self._token_payer = payer

    def rename(self, tenant: str | None, highest: Criticality) -> None:
        if self._request is not NO_REQUEST:
            self._request = replace(
                self._request, tenant=tenant, criticality=min(self._request.criticality, highest)
            )

    def note_call(
        self, *, pushed_back: bool = False, met_refusal: bool = False, origin: str | None = None
    ) -> None:
        """Record how an outgoing call made for this request fared.

        `pushed_back`: a shared upstream refused an attempt, which may lower this work's limit. `met_refusal`:
        the call ended turned away or out of retries, so an HTTP error that escapes the work may be overload.
        `origin`: where its refusal began.
        """
        if (pushed_back or met_refusal or origin) and self._driver is not None and self._permit is not None:
            self._permit.met_refusal |= met_refusal
            self._permit.origin = origin or self._permit.origin
            if pushed_back:
                self._driver.push_back(self._permit)

    @property
    def origin(self) -> str | None:
        """For Spillgate's own use: where the last refusal began that a call of this work has met."""
        return None if self._permit is None else self._permit.origin

    def note_backoff(self) -> None:
        """Record that a call made for this request sleeps before its retry."""
        if self._driver is not None and self._permit is not None:
            self._driver.back_off(self._permit)

    @property
    def stated(self) -> bool:
        """Whether a request or a block gave the criticality, which is otherwise only the default."""
        return self._request is not NO_REQUEST

    @property
    def admission(self) -> tuple[Driver, Permit] | None:
        """For Spillgate's own use. The permit may have been released."""
        return None if self._driver is None or self._permit is None else (self._driver, self._permit)

    @property
    def is_admitted(self) -> bool:
        return self._permit is not None and self._permit.route is not None

    def permit_from(self, driver: Driver) -> Permit | None:
        return self._permit if self.is_admitted and self._driver is driver else None

    def end(self) -> None:
        """The caller has its answer. Tasks that live on inherit nothing from it."""
        self._request = NO_REQUEST

    def held_permit(self, driver: Driver, lane: str | None, owner: object) -> Permit | None:
        """The permit that this very task or thread already holds from a shedder, if any.

        A subscription's permit does not count, as it holds no slot for work.
        """
        context: RequestContext | None = self
        while context is not None and context._owner == owner:
            permit = context._permit
            if context._driver is driver and permit and permit.route:
                working = permit.route.lane.name != SUBSCRIPTIONS
                if lane == permit.request.lane or (lane is None and working):
                    return permit
            context = context._outer
        return None

    def parent_permit(self, driver: Driver, lane: str | None) -> Permit | None:
        """Like `held_permit`, but for this context's owner, which may have started the running task."""
        return self.held_permit(driver, lane, self._owner)


OUTSIDE = RequestContext()
CURRENT: ContextVar[RequestContext] = ContextVar("spillgate")
ON_THREADS: dict[int, RequestContext] = {}  # by thread id, as one thread cannot read another's `CURRENT`


def permit_under(driver: Driver, context: Context | None, thread: int | None) -> Permit | None:
    """The permit of the work that runs on another thread, or else in this context."""
    found = None if thread is None else ON_THREADS.get(thread, OUTSIDE).permit_from(driver)
    return found or (None if context is None else context.get(CURRENT, OUTSIDE).permit_from(driver))


def current() -> RequestContext:
    """The request being served. Outside one: critical, with no deadline and no pressure."""
    return CURRENT.get(OUTSIDE)


def owner() -> object:
    """The task that is running, or else the thread."""
    return asyncio.current_task() if running_loop() else threading.get_ident()


def refused_midway(refusal: Refusal) -> Refused:
    """The exception for a refusal inside running work. It makes no promise that no work began."""
    note_last_refusal(None, refusal)
    refused = Refused(refusal.reason, refusal.retry_after, id=refusal.id)
    refused.midway = True
    return refused


def _payer() -> Bill | None:
    context = current()
    driver, permit = context._driver, context._permit
    if driver is None or driver.meter is None or permit is None:
        return None
    return partial(driver.charge, permit, CPU_SECONDS)


METER = Meter(_payer)
