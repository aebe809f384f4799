"""The request that the running code is serving."""

from contextvars import ContextVar
from math import inf

from spillgate.admission.request import SUBSCRIPTIONS, Permit
from spillgate.runtime.driver import Driver
from spillgate.terms import Criticality


class RequestContext:
    """Holds only what a trusted caller or the service's own rules said, as it is passed on to other calls."""

    __slots__ = ("_driver", "_outer", "_owner", "_permit", "criticality", "deadline", "job", "tenant")

    def __init__(self, driver: Driver | None = None, criticality: Criticality = Criticality.CRITICAL) -> None:
        self.criticality = criticality
        self.deadline = inf  # on the shedder's clock
        self.tenant: str | None = None
        self.job: str | None = None
        self._driver = driver
        self._permit: Permit | None = None
        self._owner: object = None
        self._outer: RequestContext | None = None

    @property
    def time_left(self) -> float | None:
        """Seconds until the deadline, and no less than 0; None when there is none."""
        if self._driver is None or self.deadline == inf:
            return None
        return max(0.0, self.deadline - self._driver.clock())

    @property
    def under_pressure(self) -> bool:
        """Whether work like this is queueing or being refused, so that a cheaper answer would help."""
        driver = self._driver
        if driver is None or self._permit is None:
            return False
        return driver.call(driver.gate.under_pressure, self._permit)

    def end(self) -> None:
        """The caller has its answer. Tasks that live on inherit nothing from it."""
        self.deadline = inf
        self.criticality = Criticality.CRITICAL
        self.tenant = self.job = None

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

    def holding(self, permit: Permit | None, owner: object) -> "RequestContext":
        """Note which task or thread owns the permit, and what else it holds. Its child tasks own nothing."""
        outer = CURRENT.get(None)
        self._permit, self._owner = permit, owner
        if outer is not None and outer._owner == owner:
            self._outer = outer
        return self


CURRENT: ContextVar[RequestContext] = ContextVar("spillgate")


def current() -> RequestContext:
    """The request being served. Outside one: critical, with no deadline and no pressure."""
    return CURRENT.get(None) or RequestContext()
