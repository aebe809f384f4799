"""Holds a message's permit for as long as the executor works on it.

The SDK may never execute an admitted message, or do so only after its call has ended, or behind another
execution of the same task. So a permit is given up whenever nothing is known to be working under it, and work
that turns up later waits for a slot again, ahead of all others. That second wait is never refused.
"""

import asyncio
import sys
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass, field
from functools import partial, wraps
from typing import Any, cast
from weakref import WeakSet

from a2a.server import agent_execution as sdk
from a2a.server.events import Event, EventQueue
from a2a.types import Message, Task, TaskStatusUpdateEvent

from spillgate import a2a_sdk
from spillgate.admission.lane import Ticket
from spillgate.runtime.driver import Driver
from spillgate.runtime.refused_calls import RefusedCalls
from spillgate.runtime.serving import Serving
from spillgate.runtime.waiting import wait_for_turn
from spillgate.server.a2a.guard import Admitted
from spillgate.server.agents import GUARDED
from spillgate.system.log import logger
from spillgate.terms import Outcome, Reason, Refusal, Refused
from spillgate.wire.a2a import EXTENSION_URI, PAUSED, TERMINAL
from spillgate.wire.failures import failure_fields, failure_text, quotes_a_refusal

EXECUTION = "spillgate.execution"  # the key of a call's `Execution` in its context's state

Execute = Callable[[sdk.RequestContext, EventQueue], Awaitable[None]]


@dataclass(eq=False)
class Line:
    """The messages for one task, which the SDK executes one at a time. It lasts as long as any of them."""

    executing: bool = False
    waiting: "WeakSet[Execution]" = field(default_factory=WeakSet)


class Execution:
    """One admitted message's permit, from admission until the executor has finished with the message."""

    def __init__(
        self, driver: Driver, admitted: Admitted, lines: MutableMapping[str, Line], cancel: bool
    ) -> None:
        self.begun = False
        self._driver = driver
        self._permit = admitted.permit
        self._serving = Serving(driver, *admitted)
        self._refused_calls = RefusedCalls()
        self._lines = lines
        self._line: Line | None = None
        self._cancel = cancel
        self._turn = asyncio.Lock()
        self._has_task = self._over = self._ended = False
        self._answers_with_refusal = False  # its last artifact quotes the error of a refused call

    def join_line(self, task_id: str) -> None:
        """Line up for the task. A message that must wait behind another gives up its slot meanwhile."""
        self._line = line = self._lines.setdefault(task_id, Line())
        if line.executing or line.waiting:
            self._driver.vacate(self._permit)
        line.waiting.add(self)

    def call_ended(self) -> None:
        if not self.begun:
            self._driver.vacate(self._permit)

    async def _take_slot(self) -> None:
        async with self._turn:
            if self._permit.route is None and not self._ended:
                answer = self._driver.reenter(self._permit)
                if isinstance(answer, Ticket):
                    await wait_for_turn(self._driver, answer)

    async def run(self, execute: Execute, request: sdk.RequestContext, queue: EventQueue) -> None:
        self.begun, self._has_task = True, request.current_task is not None
        self._line = line = self._lines.setdefault(request.task_id or "", Line())
        line.waiting.discard(self)
        line.executing = True
        serving = self._serving
        serving.begin(asyncio.current_task(), None)
        limit = asyncio.timeout(serving.time_left if self._cancel else None)
        try:
            with self._refused_calls:
                async with limit:
                    waits = self._permit.route is None
                    await self._take_slot()
                    if not (waits and serving.time_left == 0):
                        await execute(request, _Events(queue, partial(self.observe, request=request)))
                    elif not self._has_task:  # a task that exists is left as it was
                        raise Refused(Reason.EXPIRED)
        except BaseException as error:
            serving.note_error(error)
            if limit.expired() and isinstance(error, TimeoutError):
                serving.count_as(Outcome.ABANDONED)
                await self._fail(request, queue, Refusal(Reason.EXPIRED))
            elif not isinstance(error, Exception):
                serving.count_as(Outcome.DECLINED)  # a task that its caller cancels is no sign of load
                raise
            elif (cause := serving.cause_of_failure(error, self._refused_calls)) is None:
                raise
            else:
                if serving.escaped is None:  # it may be a fault of its own, which the SDK would have logged
                    logger.warning("a task failed: %s", failure_text(cause), exc_info=error)
                await self._fail(request, queue, cause)
        else:
            if limit.expired():  # the executor swallowed the cancellation
                await self._fail(request, queue, Refusal(Reason.EXPIRED))
        finally:
            line.executing, self._ended = False, True
            serving.finish()

    async def observe(self, event: Event, request: sdk.RequestContext) -> Event:
        """Update the permit from the task's state. Returns the event, with any refusal that failed it."""
        self._over |= isinstance(event, Message)
        quotes_refusal = bool(self._refused_calls.refusals) and quotes_a_refusal(str(event))
        if not isinstance(event, Task | TaskStatusUpdateEvent) or self._ended:
            self._answers_with_refusal = quotes_refusal
            return event
        state, self._has_task = a2a_sdk.state_of(event), True
        if state == "completed" and (quotes_refusal or self._answers_with_refusal):  # as ADK's tools have it
            event, state = a2a_sdk.failed_update(request), "failed"
        if state in TERMINAL:
            self._over, self._permit.outcome = True, TERMINAL[state]
        elif state not in PAUSED:
            await self._take_slot()
        elif isinstance(event, TaskStatusUpdateEvent) and not self._permit.sharers:
            # Some executors wait for the input without returning.
            self._driver.release(self._permit)
        # Frameworks report a failure while they are handling its exception.
        if state == "failed" and (
            cause := self._serving.cause_of_failure(sys.exception(), self._refused_calls)
        ):
            return self._explained(event, cause)
        return event

    async def _fail(self, request: sdk.RequestContext, queue: EventQueue, cause: Refusal) -> None:
        if not self._over:
            if not self._has_task:
                await queue.enqueue_event(a2a_sdk.submitted_task(request))
            await queue.enqueue_event(self._explained(a2a_sdk.failed_update(request), cause))

    def _explained(self, event: Event, cause: Refusal) -> Event:
        fields = failure_fields(cause, self._permit.request.confides)
        return cast(Event, a2a_sdk.with_note(event, failure_text(cause), {EXTENSION_URI: fields}))


class _Events(EventQueue):
    """The executor's event queue, wrapped so that the `Execution` sees each event first."""

    def __init__(self, inner: EventQueue, observe: Callable[[Event], Awaitable[Event]]) -> None:
        self._inner = inner
        self._observe = observe

    async def enqueue_event(self, event: Event) -> None:
        await self._inner.enqueue_event(await self._observe(event))

    def __setattr__(self, name: str, value: object) -> None:
        """The queue of a2a-sdk 0.3 has methods of its own, such as `close`, which change its state."""
        if name in ("_inner", "_observe"):
            vars(self)[name] = value
        else:
            setattr(self._inner, name, value)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)


def guard_executor(executor: sdk.AgentExecutor) -> None:
    """No hook wraps `execute()`, so the executor's own method is replaced. Handlers may share an executor."""
    execute = executor.execute

    @wraps(execute)
    async def guarded(context: sdk.RequestContext, event_queue: EventQueue) -> None:
        execution = context.call_context.state.get(EXECUTION) if context.call_context else None
        if execution is None or execution.begun:
            await execute(context, event_queue)
        else:
            await execution.run(execute, context, event_queue)

    if GUARDED not in vars(executor):
        vars(executor).update({"execute": guarded, GUARDED: True})
