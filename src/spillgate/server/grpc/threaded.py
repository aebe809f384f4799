"""The interceptor for `grpc.server`.

The server hands each call to a thread pool, whose queue no handler can see. So a call is decided in that
hand-over: grpcio lets a handler name its own pool, and ours is a door that passes only admitted calls on.
"""

import threading
import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from heapq import heappop, heappush
from itertools import count
from time import monotonic
from typing import Any

import grpc

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import SUBSCRIPTIONS
from spillgate.config.checks import require
from spillgate.runtime.driver import Driver
from spillgate.server.grpc.calls import (
    HEALTH,
    Admissions,
    Details,
    ServerCall,
    behaviour_of,
    with_behaviour,
)
from spillgate.terms import Outcome

SIDE_THREADS = 16  # for refusals and health checks, which must not wait for the app's threads
SUBSCRIPTION_THREADS = 1000  # they hold no slot, so they must hold none of the app's threads


class ShedInterceptor(Admissions, grpc.ServerInterceptor):
    """`grpc.server(pool, interceptors=[ShedInterceptor(pool), ...])`. Put it first."""

    def __init__(self, pool: Executor, **options: Any) -> None:
        require(isinstance(pool, Executor), "pool", "the server's own thread pool", pool)
        super().__init__(**options)
        self._pool = pool
        self._side = ThreadPoolExecutor(SIDE_THREADS, "spillgate-side")
        self._listeners = ThreadPoolExecutor(SUBSCRIPTION_THREADS, "spillgate-subscription")
        self._ticket_timer = TicketTimer(self.shedder.driver)

    def intercept_service(self, continuation: Any, handler_call_details: Details) -> Any:
        details, handler = handler_call_details, continuation(handler_call_details)
        if handler is None:
            return None
        rule, behaviour = self.rule_for(details, handler), behaviour_of(handler)
        calls_back = getattr(behaviour, "experimental_non_blocking", False)  # so it holds no thread
        if (
            details.method.startswith(HEALTH)
            and rule is None
            and (calls_back or not handler.response_streaming)
        ):
            aside = partial(behaviour)
            vars(aside).update(experimental_thread_pool=self._side, experimental_non_blocking=calls_back)
            return with_behaviour(handler, aside)
        if rule is None or calls_back:
            return handler
        usual = self._listeners if rule.lane == SUBSCRIPTIONS else self._pool
        pool = getattr(behaviour, "experimental_thread_pool", None) or usual
        door = _AdmittingPool(partial(self.call, details, rule), pool, self._side, self._ticket_timer)

        def guarded(argument: Any, context: Any) -> Any:
            call = door.call or self.call(details, rule, context.time_remaining())
            return call.run(behaviour, handler.response_streaming, argument, context)

        vars(guarded)["experimental_thread_pool"] = door
        return with_behaviour(handler, guarded)


class _AdmittingPool(ThreadPoolExecutor):
    """A stand-in pool for one call, which passes it to the real pool once admitted.

    A refused call goes to the side pool. This class has no threads; grpcio only insists on its base class.
    """

    def __init__(
        self,
        new_call: Callable[[float | None], ServerCall],
        pool: Executor,
        side: Executor,
        ticket_timer: "TicketTimer",
    ) -> None:
        self.call: ServerCall | None = None
        self._new_call = new_call
        self._pool = pool
        self._side = side
        self._ticket_timer = ticket_timer

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        deadlines = [each.call_details.deadline for each in args if hasattr(each, "call_details")]
        call = self.call = self._new_call(deadlines[0] - time.time() if deadlines else None)
        call.answer = answer = call.driver.offer(call.request, call.driver.clock())
        done: Future[Any] = Future()
        start = partial(self._start, call, partial(function, *args, **kwargs), done)
        if isinstance(answer, Ticket):
            call.ticket = answer
            self._ticket_timer.wait(answer, start)
        else:
            start()
        return done

    def _start(self, call: ServerCall, work: Callable[[], Any], done: Future[Any]) -> None:
        answer = call.answer = call.answer.answer if isinstance(call.answer, Ticket) else call.answer

        def finish(_: object) -> None:
            if isinstance(answer, Permit) and answer.route is not None:  # still held, so the caller left
                answer.outcome = Outcome.ABANDONED
                call.driver.release(answer)
            done.set_result(None)

        try:
            (self._pool if isinstance(answer, Permit) else self._side).submit(work).add_done_callback(finish)
        except RuntimeError:  # the pool has shut down
            finish(None)


class TicketTimer:
    """Waits for many tickets on one thread, for a server that has no thread to spare for each."""

    def __init__(self, driver: Driver) -> None:
        self._driver = driver
        self._due: list[tuple[float, int, Ticket]] = []
        self._numbers = count()
        self._changed = threading.Condition()
        self._running = False

    def wait(self, ticket: Ticket, then: Callable[[], None]) -> None:
        """`then` is called once, on whichever thread learns that the ticket has left its queue."""
        first = threading.Lock()

        def wake() -> None:
            if ticket.route is None and first.acquire(blocking=False):
                then()

        ticket.wake = wake
        self._check(ticket)

    def _check(self, ticket: Ticket) -> None:
        if (time_to_sleep := self._driver.time_to_sleep(ticket)) is None:
            assert ticket.wake is not None
            return ticket.wake()
        with self._changed:
            heappush(self._due, (monotonic() + time_to_sleep, next(self._numbers), ticket))
            self._changed.notify()
            if not self._running:
                self._running = True
                threading.Thread(target=self._run, name="spillgate-queue", daemon=True).start()
        return None

    def _run(self) -> None:
        while True:
            with self._changed:
                while self._due and (left := self._due[0][0] - monotonic()) > 0 and self._due[0][2].route:
                    self._changed.wait(left)
                if not self._due:
                    self._running = False
                    return
                ticket = heappop(self._due)[2]
            self._check(ticket)
