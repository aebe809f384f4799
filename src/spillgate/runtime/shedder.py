"""The public face of the admission core."""

import os
import time
from collections.abc import Callable, Mapping
from itertools import count
from typing import Any

from spillgate.admission.events import Event, Explanation, SheddingStopped
from spillgate.admission.policy import Policy
from spillgate.config.checks import is_count, is_number, is_plain_function, require
from spillgate.config.live import LiveConfig
from spillgate.config.options import Mode
from spillgate.config.tenants import Tenant, bounded
from spillgate.runtime.admit import AdmitOptions, Guard
from spillgate.runtime.context import METER, permit_under
from spillgate.runtime.draining import drain_on_sigterm, until_idle
from spillgate.runtime.driver import Driver
from spillgate.runtime.fleet_sync import Fleet
from spillgate.runtime.snapshot import Snapshot, take_snapshot
from spillgate.system.log import Hook, log_event
from spillgate.terms import Criticality

_numbers = count()  # every process of a service makes its shedders in the same order


class Shedder:
    """Admits, queues or refuses the work of one process. With no options it learns its limit.

    Args:
        limit: A fixed number of requests in flight, for each lane. None learns it.
        lanes: Fixed limits for single lanes, by name.
        max_wait: The most seconds that a request may queue; 0 means no queue. None chooses by itself.
        max_queue: The most requests that may wait in one lane. The default is 20,000.
        tenants: Weights, tiers and quotas by tenant. "*" is the default, and "pro:*" covers "pro:acme".
        fleet: The URL of a Redis or Valkey through which all processes share the quotas, and what they
            have learned.
        memory: The folder in which this host keeps what the service has learned, or False for no memory.
        memory_file: A file from `spillgate check`, with what it measured.
        pressure: Returns how short the process is of some resource, from 0 to 1. From 0.8 up, tiers
            are refused one after another. It is called at most ten times a second, and must not block.
        mode: "shadow" only counts what would be refused, and "off" does nothing.
        report_load: Tell a balancer the load, in the header `endpoint-load-metrics` of each answer.
        settings: A TOML file for the options that are not given here. Changes to it apply while running.
        on_event: Hears when shedding starts, goes on and stops, when a limit changes, and when work has
            become slower. It must not block.
        clock: Monotonic seconds.
    """

    def __init__(
        self,
        *,
        limit: int | None = None,
        lanes: Mapping[str, int] | None = None,
        max_wait: float | None = None,
        max_queue: int | None = None,
        tenants: Mapping[str, Tenant] | None = None,
        fleet: str | None = None,
        memory: bool | str | os.PathLike[str] | None = None,
        memory_file: str | os.PathLike[str] | None = None,
        pressure: Callable[[], float] | None = None,
        mode: Mode | None = None,
        report_load: bool | None = None,
        settings: str | os.PathLike[str] | None = None,
        on_event: Callable[[Event], object] | None = None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        allowed = "a plain function that returns 0 to 1"
        require(pressure is None or is_plain_function(pressure), "pressure", allowed, pressure)
        require(on_event is None or is_plain_function(on_event), "on_event", "a plain function", on_event)
        require(
            isinstance(settings, str | os.PathLike | None), "settings", "the path of a TOML file", settings
        )
        require(callable(clock), "clock", "a function that returns seconds", clock)
        code: dict[str, object] = {
            "limit": limit,
            "lanes": lanes,
            "max_wait": max_wait,
            "max_queue": max_queue,
        }
        code |= {"tenants": tenants, "fleet": fleet, "mode": mode, "report_load": report_load}
        code |= {"memory": memory, "memory_file": memory_file}
        self.config = LiveConfig({name: value for name, value in code.items() if value is not None}, settings)
        self._pretends = False
        self._on_event = on_event and Hook("on_event", on_event, None)
        options = self.config.options
        store = None if options.fleet is None else _store_at(options.fleet)
        # The settings name one folder for all of a process's shedders, where the code names one for each.
        number = next(_numbers) if memory in (None, True) else None
        self.driver = Driver(options, clock, pressure, self._report, store, METER, permit_under, number)
        self.config.start(self.driver.follow)

    @property
    def mode(self) -> Mode:
        return self.config.options.mode

    @property
    def policy(self) -> Policy:
        return self.driver.policy

    def _report(self, event: Event) -> None:
        if not isinstance(event, SheddingStopped):  # a change of mode ends a spell, which was of the old one
            self._pretends = self.policy.shadow and not self.driver.draining
        log_event(event, shadow=self._pretends)
        if self._on_event is not None:
            self._on_event(event)

    def update(self, **changes: Any) -> None:
        """Change limit, lanes, max_wait, max_queue, tenants, mode or report_load.

        A bad change raises, and changes nothing.
        """
        self.config.update(changes)

    def drain(self) -> None:
        """From now on refuse new work and fail readiness checks. It is safe in a signal handler."""
        self.driver.draining = True

    async def drained(self, timeout: float | None = None) -> bool:
        """Drain, and wait for admitted work to finish. False if some has not after `timeout` seconds."""
        self.drain()
        return await until_idle(self.driver, timeout)

    def drain_on_sigterm(self, *, delay: float = 5.0, timeout: float | None = None) -> None:
        """Call it in the app's lifespan. `delay` is the time that load balancers get to notice."""
        drain_on_sigterm(self.driver, delay, timeout)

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
        wait: bool = False,
    ) -> Guard:
        """Guard a piece of work: with `async with`, with `with` in a thread, or as a decorator.

        Entering raises `Refused` if the work may not run. Criticality, tenant, job and time left
        default to those of the request being served.

        Args:
            route: The kind of work. Each kind is judged against its own usual latency.
            lane: Work in one lane never takes the slots of another.
            time_left: Seconds until the result is of no use.
            attempt: 1 for a first try. First tries go before retries.
            wait: Wait for a turn however long that takes, as a queue's consumer must.
        """
        for name, text in (("route", route), ("lane", lane), ("tenant", tenant), ("job", job)):
            require(text is None or isinstance(text, str), name, "a string", text)
        require(time_left is None or is_number(time_left), "time_left", "a number of seconds", time_left)
        require(is_count(attempt), "attempt", "a whole number from 1 up", attempt)
        require(isinstance(wait, bool), "wait", "True or False", wait)
        criticality = None if criticality is None else Criticality.parse(criticality)
        work = AdmitOptions(
            route, criticality, lane, tenant and bounded(tenant), job, time_left, attempt, wait
        )
        return Guard(self.driver, work)

    def explain(self, id: str) -> Explanation | None:
        """The moment of the refusal with this id, by any worker of this server. None if it is too old."""
        require(isinstance(id, str), "id", "a string", id)
        return self.driver.explanations.find(id.strip().lower())

    def snapshot(self) -> Snapshot:
        driver = self.driver
        driver.tick()
        with driver.lock:
            return take_snapshot(driver, self.mode)


def _store_at(url: str) -> Fleet:
    from spillgate.fleet.redis import RedisStore  # an extra, and the one adapter that an option names

    return RedisStore(url)
