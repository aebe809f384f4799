"""The interceptor for `grpc.server`.

The server hands each call to a thread pool, whose queue no handler can see. So a call is decided in that
hand-over: grpcio lets a handler name its own pool, and ours is a door that passes only admitted calls on.
"""

import time
from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import grpc

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import SUBSCRIPTIONS
from spillgate.runtime.checks import require
from spillgate.runtime.shedder import Shedder
from spillgate.runtime.timekeeper import Timekeeper
from spillgate.server.grpc.calls import HEALTH, Call, Details, Reception, Rules, behaviour_of, with_behaviour
from spillgate.server.identity import Identity
from spillgate.terms import Outcome

SIDE_THREADS = 16  # for refusals and health checks, which must not wait for the app's threads
SUBSCRIPTION_THREADS = 1000  # they hold no slot, so they must hold none of the app's threads


class ShedInterceptor(grpc.ServerInterceptor):
    """`grpc.server(pool, interceptors=[ShedInterceptor(pool), ...])`. Put it first.

    The options are those of `ShedMiddleware`, with functions of the call's `HandlerCallDetails`.
    """

    def __init__(
        self,
        pool: Executor,
        *,
        shedder: Shedder | None = None,
        rules: Rules | None = None,
        trust: bool | Callable[[Details], bool] = False,
        tenant: Identity[Details] | None = None,
    ) -> None:
        require(isinstance(pool, Executor), "pool", "the server's own thread pool", pool)
        self._reception = Reception(shedder, rules, trust, tenant)
        self.shedder = self._reception.shedder
        self._pool = pool
        self._side = ThreadPoolExecutor(SIDE_THREADS, "spillgate-side")
        self._listeners = ThreadPoolExecutor(SUBSCRIPTION_THREADS, "spillgate-subscription")
        self._timekeeper = Timekeeper(self.shedder.driver)

    def intercept_service(self, continuation: Any, handler_call_details: Details) -> Any:
        details, handler = handler_call_details, continuation(handler_call_details)
        if handler is None:
            return None
        rule, behaviour = self._reception.rule_for(details, handler), behaviour_of(handler)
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
        door = _Door(partial(self._reception.call, details, rule), pool, self._side, self._timekeeper)

        def guarded(argument: Any, context: Any) -> Any:
            call = door.call or self._reception.call(details, rule, context.time_remaining())
            return call.run(behaviour, handler.response_streaming, argument, context)

        vars(guarded)["experimental_thread_pool"] = door
        return with_behaviour(handler, guarded)


class _Door(ThreadPoolExecutor):
    """One call's way into a pool. It has no threads; grpcio only insists on the class."""

    def __init__(
        self, new_call: Callable[[float | None], Call], pool: Executor, side: Executor, timekeeper: Timekeeper
    ) -> None:
        self.call: Call | None = None
        self._new_call = new_call
        self._pool = pool
        self._side = side
        self._timekeeper = timekeeper

    def submit(self, function: Any, /, *args: Any, **kwargs: Any) -> Future[Any]:
        deadlines = [each.call_details.deadline for each in args if hasattr(each, "call_details")]
        call = self.call = self._new_call(deadlines[0] - time.time() if deadlines else None)
        call.answer = answer = call.driver.offer(call.request, call.driver.clock())
        done: Future[Any] = Future()
        start = partial(self._start, call, partial(function, *args, **kwargs), done)
        if isinstance(answer, Ticket):
            self._timekeeper.wait(answer, start)
        else:
            start()
        return done

    def _start(self, call: Call, work: Callable[[], Any], done: Future[Any]) -> None:
        answer = call.answer = call.answer.answer if isinstance(call.answer, Ticket) else call.answer

        def finish(_: object) -> None:
            if isinstance(answer, Permit) and answer.route is not None:  # its caller left, at some point
                answer.outcome = Outcome.ABANDONED
                call.driver.release(answer)
            done.set_result(None)

        try:
            (self._pool if isinstance(answer, Permit) else self._side).submit(work).add_done_callback(finish)
        except RuntimeError:  # the pool has shut down
            finish(None)
