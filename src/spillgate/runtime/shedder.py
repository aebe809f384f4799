"""The public face of the admission core."""

import time
from collections.abc import Callable, Mapping
from functools import partial

from spillgate.admission.policy import MAX_QUEUE
from spillgate.runtime.checks import is_count, is_number, is_plain_function, require, tier
from spillgate.runtime.context import METER
from spillgate.runtime.driver import Driver
from spillgate.runtime.guard import Guard, Work
from spillgate.runtime.link import Store
from spillgate.runtime.log import log_event
from spillgate.runtime.options import Mode, choose_mode, choose_policy
from spillgate.runtime.snapshot import Snapshot, take_snapshot
from spillgate.runtime.tenants import Tenant, bounded
from spillgate.terms import Criticality


class Shedder:
    """Admits, queues or refuses the work of one process. With no options it learns its limit.

    Args:
        limit: A fixed number of requests in flight, for each lane. None learns it.
        lanes: Fixed limits for single lanes, by name.
        max_wait: The most seconds that a request may queue; 0 means no queue. None chooses by itself.
        max_queue: The most requests that may wait in one lane.
        tenants: Weights, tiers and quotas by tenant. "*" is the default, and "pro:*" covers "pro:acme".
        fleet: The URL of a Redis or Valkey through which all processes share the quotas.
        pressure: Returns how short the process is of some resource, from 0 to 1. From 0.8 up, tiers
            are refused one after another. It is called at most ten times a second, and must not block.
        mode: "shadow" only counts what would be refused, and "off" does nothing.
        clock: Monotonic seconds.
    """

    def __init__(
        self,
        *,
        limit: int | None = None,
        lanes: Mapping[str, int] | None = None,
        max_wait: float | None = None,
        max_queue: int = MAX_QUEUE,
        tenants: Mapping[str, Tenant] | None = None,
        fleet: str | None = None,
        pressure: Callable[[], float] | None = None,
        mode: Mode = "enforce",
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self._mode = choose_mode(mode)
        self.policy = choose_policy(limit, lanes, max_wait, max_queue, tenants, self._mode)
        allowed = "a plain function that returns 0 to 1"
        require(pressure is None or is_plain_function(pressure), "pressure", allowed, pressure)
        require(callable(clock), "clock", "a function that returns seconds", clock)
        sink, store = (
            partial(log_event, shadow=self.policy.shadow),
            None if fleet is None else _store_at(fleet),
        )
        self.driver = Driver(self.policy, clock, pressure, sink, store, METER)

    @property
    def mode(self) -> Mode:
        return self._mode

    @property
    def enforcing(self) -> bool:
        return self._mode == "enforce"

    @property
    def paced(self) -> bool:
        """Whether adapters may park requests until the event loop has caught up."""
        return self.enforcing and self.policy.max_wait != 0

    def admit(
        self,
        *,
        route: str | None = None,
        criticality: Criticality | str | None = None,
        lane: str | None = None,
        tenant: str | None = None,
        job: str | None = None,
        time_left: float | None = None,
        attempt: int = 1,
    ) -> Guard:
        """Guard a piece of work: with `async with`, with `with` in a thread, or as a decorator.

        Entering raises `Refused` if the work may not run. Criticality, tenant, job and time left
        default to those of the request being served.

        Args:
            route: The kind of work. Each kind is judged against its own usual latency.
            lane: Work in one lane never takes the slots of another.
            time_left: Seconds until the result is of no use.
            attempt: 1 for a first try. First tries go before retries.
        """
        for name, text in (("route", route), ("lane", lane), ("tenant", tenant), ("job", job)):
            require(text is None or isinstance(text, str), name, "a string", text)
        require(time_left is None or is_number(time_left), "time_left", "a number of seconds", time_left)
        require(is_count(attempt), "attempt", "a whole number from 1 up", attempt)
        criticality = None if criticality is None else tier(criticality)
        work = Work(route, criticality, lane, tenant and bounded(tenant), job, time_left, attempt)
        return Guard(self.driver, work, enabled=self._mode != "off")

    def snapshot(self) -> Snapshot:
        driver = self.driver
        driver.call(driver.gate.tick)
        with driver.lock:
            return take_snapshot(driver.gate, self._mode, driver.malformed_headers)


def _store_at(url: str) -> Store:
    scheme = url.partition(":")[0] if isinstance(url, str) else url  # the rest may hold a password
    require(scheme in ("redis", "rediss", "unix"), "fleet", "a redis://, rediss:// or unix:// URL", scheme)
    from spillgate.fleet.redis import RedisStore  # an extra, and the one adapter that an option names

    return RedisStore(url)
