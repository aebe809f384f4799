"""Holds a message's permit for as long as the executor works on it.

The SDK may never execute an admitted message, or do so only after its call has ended, or behind another
execution of the same task. So a permit is given up whenever nothing is known to be working under it, and work
that turns up later waits for a slot again, ahead of all others. That second wait is never refused.
"""

import asyncio
from collections.abc import Awaitable, Callable, MutableMapping
from dataclasses import dataclass, field, replace
from functools import wraps
from secrets import token_hex
from typing import Any
from weakref import WeakSet

from a2a.helpers import new_task
from a2a.server import agent_execution as sdk
from a2a.server.events import Event, EventQueue
from a2a.server.tasks import TaskUpdater
from a2a.types import Message, Part, Task, TaskState, TaskStatusUpdateEvent

from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.request import Request
from spillgate.runtime.driver import Driver
from spillgate.runtime.serving import Serving
from spillgate.runtime.waiting import wait_for_turn
from spillgate.server.agents import GUARDED
from spillgate.terms import Outcome, Reason, Refused

EXECUTION = "spillgate.execution"  # its key in the call's state

PAUSED = (TaskState.TASK_STATE_INPUT_REQUIRED, TaskState.TASK_STATE_AUTH_REQUIRED)
TERMINAL = {
    TaskState.TASK_STATE_COMPLETED: Outcome.SERVED,
    TaskState.TASK_STATE_REJECTED: Outcome.DECLINED,
    TaskState.TASK_STATE_CANCELED: Outcome.DECLINED,
    TaskState.TASK_STATE_FAILED: Outcome.FAILED,
}

Execute = Callable[[sdk.RequestContext, EventQueue], Awaitable[None]]


@dataclass(eq=False)
class Line:
    """The messages for one task, which the SDK executes one at a time. It lasts as long as any of them."""

    executing: bool = False
    waiting: "WeakSet[Execution]" = field(default_factory=WeakSet)


class Execution:
    def __init__(
        self, driver: Driver, permit: Permit, vouched: Request, lines: MutableMapping[str, Line], cancel: bool
    ) -> None:
        self.begun = False
        self._driver = driver
        self._permit = permit
        # With no job from its caller it is one itself, so that the calls it fans out share a fate.
        self._vouched = replace(vouched, job=vouched.job or token_hex(8))
        self._lines = lines
        self._line: Line | None = None
        self._cancel = cancel
        self._turn = asyncio.Lock()
        self._has_task = self._over = self._ended = False

    def join_line(self, task_id: str) -> None:
        if task_id:
            self._line = line = self._lines.setdefault(task_id, Line())
            if line.executing or line.waiting:
                self._give_up_slot()
            line.waiting.add(self)

    def call_ended(self) -> None:
        if not self.begun:
            self._give_up_slot()

    def hung_up(self) -> None:
        self._driver.hung_up(self._permit)

    def _give_up_slot(self) -> None:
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
        serving = Serving(self._driver, self._permit, self._vouched)
        serving.begin(asyncio.current_task(), None)
        limit = asyncio.timeout(serving.time_left if self._cancel else None)
        try:
            async with limit:
                waits = self._permit.route is None
                await self._take_slot()
                if not (waits and serving.time_left == 0):
                    await execute(request, _Events(queue, self))
                elif not self._has_task:  # a task that exists is left as it was
                    raise Refused(Reason.EXPIRED)
        except BaseException as error:
            serving.note_error(error)
            if limit.expired() and isinstance(error, TimeoutError):
                serving.count_as(Outcome.ABANDONED)
            elif serving.escaped is None:
                if not isinstance(error, Exception):  # a task that its caller cancels is no sign of load
                    serving.count_as(Outcome.DECLINED)
                raise
            late = serving.escaped is None or serving.escaped.reason is Reason.EXPIRED
            await self._fail(
                request, queue, "The deadline passed." if late else "A service that it needs is overloaded."
            )
        else:
            if limit.expired():  # the executor swallowed the cancellation
                await self._fail(request, queue, "The deadline passed.")
        finally:
            line.executing, self._ended = False, True
            serving.finish()

    async def observe(self, event: Event) -> None:
        self._has_task |= isinstance(event, Task)
        self._over |= isinstance(event, Message)
        if not isinstance(event, Task | TaskStatusUpdateEvent) or self._ended:
            return
        state = event.status.state
        if state in TERMINAL:
            self._over, self._permit.outcome = True, TERMINAL[state]
        elif state not in PAUSED:
            await self._take_slot()
        elif isinstance(event, TaskStatusUpdateEvent):  # some executors wait for the input without returning
            self._driver.release(self._permit)

    async def _fail(self, request: sdk.RequestContext, queue: EventQueue, why: str) -> None:
        if self._over:
            return
        ids = request.task_id or "", request.context_id or ""
        if not self._has_task:
            history = [request.message] if request.message else None
            await queue.enqueue_event(new_task(*ids, TaskState.TASK_STATE_SUBMITTED, history=history))
        updater = TaskUpdater(queue, *ids)
        await updater.failed(updater.new_agent_message([Part(text=why)]))


class _Events(EventQueue):
    def __init__(self, inner: EventQueue, execution: Execution) -> None:
        self._inner = inner
        self._execution = execution

    async def enqueue_event(self, event: Event) -> None:
        await self._execution.observe(event)
        await self._inner.enqueue_event(event)

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_inner"), name)


def guard_executor(executor: sdk.AgentExecutor) -> None:
    """No hook wraps `execute()`, so the executor's own method is replaced. Handlers may share an executor."""
    execute = executor.execute

    @wraps(execute)
    async def guarded(context: sdk.RequestContext, event_queue: EventQueue) -> None:
        execution = context.call_context.state.get(EXECUTION)
        if execution is None or execution.begun:
            await execute(context, event_queue)
        else:
            await execution.run(execute, context, event_queue)

    if GUARDED not in vars(executor):
        vars(executor).update({"execute": guarded, GUARDED: True})
