"""The gate, made safe to use from any thread or event loop: it adds the clock and the lock.

Adapters call the driver's methods and never the gate's. A driver needs no loop until its first request, so
it may be made before a fork.
"""

import asyncio
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from math import inf
from typing import Any, ClassVar, Protocol, TypeVar, TypeVarTuple
from weakref import WeakSet

from spillgate.admission.events import Event, LimitChanged, LookWanted, SheddingStarted
from spillgate.admission.gate import Gate
from spillgate.admission.lane import Permit, Route, Ticket
from spillgate.admission.limit.watch import RouteWatch
from spillgate.admission.policy import Policy
from spillgate.admission.queue.wait_policy import BOUND
from spillgate.admission.request import IDLE_LANES, SUBSCRIPTIONS, Request
from spillgate.admission.tenancy.plans import CPU_SECONDS, TOKENS
from spillgate.backoff.balance import Balancer
from spillgate.config.options import Options
from spillgate.memory.recall import Memory
from spillgate.runtime.cpu import Meter
from spillgate.runtime.explanations import Explanations
from spillgate.runtime.fleet_sync import Fleet, FleetSync
from spillgate.runtime.keeper import Keeper
from spillgate.runtime.load_report import LoadReport
from spillgate.runtime.lookout import Lookout
from spillgate.runtime.pacer import Pacer
from spillgate.system.chance import at_fork, chance
from spillgate.system.log import Hook
from spillgate.system.threads import fork_safe_lock, held_here
from spillgate.system.workers import find_siblings
from spillgate.terms import Refusal

T = TypeVar("T")
Arguments = TypeVarTuple("Arguments")

PRESSURE_INTERVAL = 0.1  # seconds between calls of the pressure function
MOST_CHANGES = 200  # limit changes kept for snapshots
# How many times a quota's burst the workers of one server may spend in all, before they exchange usage. With
# 6 workers, each may spend a quarter of the burst.
ALL_ROOMS = 1.5
SHORTEST_SLEEP = 0.001  # timers are no finer


class Subscription(Protocol):
    async def end(self) -> None: ...


class Driver:
    forced_everywhere: ClassVar[Refusal | None] = None

    def __init__(
        self,
        options: Options,
        clock: Callable[[], float],
        pressure: Callable[[], float] | None,
        sink: Callable[[Event], None],
        store: Fleet | None,
        meter: Meter,
        permit_under: Callable[["Driver", Context | None, int | None], Permit | None],
        number: int | None,
    ) -> None:
        self.gate = Gate(policy := options.policy(), chance, _unix_time if clock is time.monotonic else float)
        self.clock = clock
        self.passes, self.tally = self.gate.passes, self.gate.tally
        self.forced: Refusal | None = None
        self.malformed_headers = 0
        self.lock = fork_safe_lock()
        self._is_inside = held_here(self.lock)
        self._put_off: deque[Callable[[], None]] = deque()  # see `_tell`
        self._pacers: dict[asyncio.AbstractEventLoop, Pacer] = {}
        self.limit_changes: deque[tuple[float, LimitChanged]] = deque(maxlen=MOST_CHANGES)
        self._meter = meter
        self.lookout = Lookout(clock, partial(permit_under, self), partial(self.call, self.gate.see))
        self.fleet_sync = (
            None if store is None else FleetSync(store, self.gate.open_accounting().quotas, self.lock, clock)
        )
        self.keeper = Keeper(Memory(self.gate), self.lock, clock, options, store, number)
        self.explanations = Explanations(self.tally.explained, self.lock, clock)
        self._note(options, policy)
        self._wrap_gate()
        self.leaving = False  # readiness fails, although work is still taken
        self.runs_tasks = False  # work outlives its request, and callers come back to ask after it
        self.balancer: Balancer[Any] | None = None  # of a proxy, for its metrics and status page
        self.subscriptions: WeakSet[Subscription] = WeakSet()  # which a shutdown must end
        self.waited_to_drain = False  # a wait for work to finish timed out, so shutdown need not wait again
        _drivers.add(self)
        self._sink = sink
        self._pressure = pressure and Hook("pressure", lambda: float(pressure()), 0.0)
        self._pressure_due = self._worked_at = self._watched = -inf

    def _note(self, options: Options, policy: Policy) -> None:
        """Work out from the options the attributes that adapters read for every request."""
        self.policy = policy
        self.off, self.enforcing = options.mode == "off", options.mode == "enforce"
        self.paced = self.enforcing and policy.max_wait != 0
        reports = options.report_load and not self.off
        self.load_report = LoadReport(self.gate, self.clock, self.call) if reports else None
        self.resources = frozenset(name for plan in policy.tenants.values() for name in plan.quotas)
        self.meter = self._meter if CPU_SECONDS in self.resources else None
        self.counts_tokens = not self.resources.isdisjoint(TOKENS)
        if self.resources and self.fleet_sync is None and (siblings := find_siblings()):
            from spillgate.fleet.local import store_for  # the workers of one server share their quotas

            quotas = self.gate.open_accounting().quotas
            quotas.most_room = min(1.0, ALL_ROOMS / (siblings.workers or 1))
            self.fleet_sync = FleetSync(store_for(siblings), quotas, self.lock, self.clock)

    def _wrap_gate(self) -> None:
        """The gate's steps that need only the lock and the time. The gate's own methods document them."""
        gate, locked = self.gate, self._locked
        self.busy, self.tick = locked(gate.busy), locked(gate.tick)
        # For a ticket.
        self.moves_quickly = gate.waiting.moves_quickly
        self.weigh = locked(gate.waiting.weigh)
        self.caller_left = locked(gate.waiting.caller_left)
        # For a permit.
        self.left_before_start = locked(gate.waiting.left_before_start)
        self.first_piece = locked(gate.running.first_piece)
        self.move = locked(gate.running.move)
        self.resume = locked(gate.running.resume)
        self.reenter = locked(gate.running.reenter)
        self.back_off = locked(gate.running.back_off)
        self.push_back = locked(gate.running.push_back)
        self.under_pressure = locked(gate.under_pressure)
        self.quota_left = locked(gate.metering.quota_left)
        self.reserve = locked(gate.metering.reserve)
        self.identify = locked(gate.metering.identify)

    def _locked(self, step: Callable[[*Arguments, float], T]) -> Callable[[*Arguments], T]:
        return lambda *arguments: self.call(step, *arguments)

    def follow(self, options: Options) -> None:
        policy = options.policy()
        with self.lock:
            self.gate.follow(policy, self.clock())
            self._note(options, policy)
        self._deliver()

    @property
    def draining(self) -> bool:
        """Whether new work is refused. Setting this takes no lock, so a signal handler may do so."""
        return self.gate.draining

    @draining.setter
    def draining(self, draining: bool) -> None:
        self.gate.draining = draining
        self._void_passes()

    def _void_passes(self) -> None:
        for passes in list(self.passes.values()):
            passes.void()

    @staticmethod
    def void_all_passes() -> None:
        """Make every next request go through `offer`, where a `forced` refusal applies.

        A pass lets a request of a calm route run without being offered.
        """
        for driver in list(_drivers):
            driver._void_passes()

    @property
    def unready(self) -> bool:
        return self.leaving or self.gate.draining

    def idle_for(self) -> float:
        return 0.0 if self.busy() else self.clock() - self._worked_at

    def has_subscriptions(self) -> bool:
        with self.lock:
            return any(lane.in_flight for lane in self.gate.lanes() if lane.name == SUBSCRIPTIONS)

    def pacer(self, loop: asyncio.AbstractEventLoop) -> Pacer:
        """All adapters of one shedder share a loop's pacer."""
        if (pacer := self._pacers.get(loop)) is None:
            pacer = Pacer(self.gate, self.clock, self.call, loop)
            with self.lock:
                open_ones = {known: each for known, each in self._pacers.items() if not known.is_closed()}
                self._pacers = {**open_ones, loop: pacer}
        return pacer

    def expects_refusal(self, request: Request, now: float) -> bool:
        """Whether work like this is being refused as it arrives. It is a guess, and changes nothing."""
        if self.gate.is_shedding(request, now):
            return True
        return bool(self.resources) and self.call(self.gate.is_over_quota, request)

    def offer(
        self, request: Request, now: float, park: bool = False, again: bool = False
    ) -> Permit | Ticket | Refusal:
        if (forced := self.forced or Driver.forced_everywhere) and not request.never_shed:
            return forced
        gate = self.gate
        if self._pressure is not None and now >= self._pressure_due:
            self._pressure_due = now + PRESSURE_INTERVAL
            gate.pressure = self._pressure()
        if now >= self.keeper.due:
            self.keeper.attend(now)
        self.lock.acquire()  # every request comes here and to `release`, and `with` takes twice as long
        try:
            if self.fleet_sync is not None and not self.fleet_sync.periodic.running:
                self.fleet_sync.periodic.start()
            answer = gate.offer(request, now, park, again)
        finally:
            self.lock.release()
        if gate.outbox or self._put_off:
            self._deliver()
        return answer

    def offer_inner(self, request: Request, parent: Permit) -> Permit | Ticket | Refusal:
        """For work that a task or thread does on behalf of `parent`, and may do in its slot."""
        if (forced := self.forced or Driver.forced_everywhere) and not request.never_shed:
            return forced
        return self.call(self.gate.offer_inner, request, parent)

    def time_to_sleep(self, ticket: Ticket) -> float | None:
        """Seconds that a waiter should sleep before it asks again; None once its ticket has left the queue.

        Read the ticket's answer only after None. Until then, another thread may be halfway through giving it.
        """
        with self.lock:
            now = self.clock()
            self.gate.waiting.expire(ticket, now)
            due = None if ticket.route is None else self.gate.waiting.next_check(ticket, now)
        self._deliver()
        return None if due is None else max(due - now, SHORTEST_SLEEP)

    def wait_on_thread(self, ticket: Ticket) -> Permit | Refusal:
        """Wait on this thread for the ticket's answer. Tasks use `waiting.wait_for_turn`."""
        woken = threading.Event()
        ticket.wake = woken.set
        try:
            while (time_to_sleep := self.time_to_sleep(ticket)) is not None:
                woken.wait(time_to_sleep)
                woken.clear()
        except BaseException:
            self.withdraw(ticket)
            raise
        assert ticket.answer is not None  # only its waiter can withdraw it
        return ticket.answer

    def withdraw(self, ticket: Ticket) -> None:
        """The waiter has stopped waiting. If it had just been given a slot, that is passed on."""
        self._tell(self.gate.waiting.withdraw, ticket)
        if ticket.wake is not None:
            ticket.wake()

    def vacate(self, permit: Permit) -> None:
        """Give back a slot that no work has used."""
        self._tell(partial(self.gate.release, is_used=False), permit)

    def usual_time(self, permit: Permit) -> float:
        """Seconds that work like this takes; the queue's bound if none has ended yet."""
        if (route := permit.route) is None or route.lane.name in IDLE_LANES:
            return 0.0
        baseline = route.watch.stats.baseline.value if isinstance(route.watch, RouteWatch) else 0.0
        return BOUND if route.least == inf else max(route.least, baseline or route.lane.waits.service_time)

    def charge(self, permit: Permit, resource: str, amount: float) -> None:
        if not permit.excused:
            self._tell(self.gate.metering.charge, permit, resource, amount)

    def count_tokens(self, permit: Permit, used: int, made: int) -> None:
        """A model has reported these input and output tokens for a call of this work."""
        if not permit.excused:
            self._tell(self.gate.metering.count_tokens, permit, used, made)

    def share(self, permit: Permit) -> bool:
        """Give the permit one more holder. False if it has been released."""
        with self.lock:
            permit.sharers += (held := permit.route is not None)
        return held

    def unshare(self, permit: Permit) -> None:
        """Take one holder off the permit. The last holder to go releases it."""
        with self.lock:
            others, permit.sharers = permit.sharers, max(0, permit.sharers - 1)
        if not others:
            self.release(permit)

    def release(self, permit: Permit) -> None:
        if self._is_inside():
            return self._tell(self.gate.release, permit)
        if self.meter is not None:
            self.meter.bill_elapsed(partial(self.charge, permit, CPU_SECONDS))
        self.lock.acquire()
        try:
            self._worked_at = now = self.clock()
            self.gate.release(permit, now)
        finally:
            self.lock.release()
        return self._deliver() if self.gate.outbox or self._put_off else None

    def _tell(self, step: Callable[..., None], *args: object) -> None:
        """Like `call`, for a step that a finalizer may take. The garbage collector runs those at any moment,
        also in the middle of another step on this thread. Then it is put off until that one has ended.
        """
        if self._is_inside():
            self._put_off.append(partial(self.call, step, *args))
        else:
            self.call(step, *args)

    def call(self, step: Callable[..., T], *args: object) -> T:
        """Call `step(*args, now)` under the lock, and then deliver the outbox. Not for adapters."""
        with self.lock:
            result = step(*args, self.clock())
        self._deliver()
        return result

    def _deliver(self) -> None:
        outbox = self.gate.outbox
        if not (outbox or self._put_off) or self._is_inside():
            return
        with self.lock:
            items, steps = outbox.copy(), [self._put_off.popleft() for _ in range(len(self._put_off))]
            outbox.clear()
        for step in steps:
            step()
        for item in items:
            if isinstance(item, LookWanted):
                self.lookout.look_soon()
            elif isinstance(item, Route):
                self.keeper.meet(item)
            elif not isinstance(item, Ticket):
                if isinstance(item, LimitChanged):
                    self.limit_changes.append((self.clock(), item))
                self._sink(item)
                if isinstance(item, SheddingStarted) and self._watched != self.tally.spell_began:
                    self._watched = self.tally.spell_began
                    self._watch_spell()
            elif item.wake is not None:
                item.wake()

    def _watch_spell(self) -> None:
        """Report the end of shedding even if no request follows. Without a loop, the next request does."""
        self.tick()
        if (left := self.gate.tally.spell_ends - self.clock()) < inf:
            with suppress(RuntimeError):
                asyncio.get_running_loop().call_later(max(left, SHORTEST_SLEEP), self._watch_spell)


_drivers: "WeakSet[Driver]" = WeakSet()


def _in_child() -> None:
    """After a fork, forget the parent's running work, which would hold its slots here for ever."""
    for driver in list(_drivers):
        if driver.gate.busy(0.0):
            driver.gate.start_over()
            driver._wrap_gate()
            driver._pacers = {}


at_fork(after_in_child=_in_child)


def _unix_time(now: float) -> float:
    """Unix time, the only clock that machines share. A clock that the user gives is used in its place."""
    return time.time()
