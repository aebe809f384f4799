"""Leads each call of an a2a-sdk request handler to the guard."""

from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from functools import wraps
from math import inf
from typing import Any
from weakref import WeakValueDictionary

from a2a.server.context import ServerCallContext

from spillgate import a2a_sdk
from spillgate.runtime.refused_calls import outcome_of
from spillgate.server.a2a.execution import EXECUTION, Execution, Line, guard_executor
from spillgate.server.a2a.guard import MESSAGES, AgentCall, AgentGuard, binding_of
from spillgate.server.a2a.http import HTTP_BINDING, hush_refusals
from spillgate.system.log import logger
from spillgate.terms import Outcome
from spillgate.wire.a2a import TERMINAL

MOST_IN_LINE = 100  # messages that wait for one task's execution to end

_PERMIT = "spillgate.permit"
_HALF_SET_UP = "Spillgate guards this agent's handler but not this app; pass the app to protect()"


def guard_handler(handler: Any, guard: AgentGuard) -> None:
    if not (hasattr(handler, "agent_executor") and hasattr(handler, "task_store")):
        raise TypeError(
            f"Spillgate cannot see the tasks of a {type(handler).__name__}; "
            "pass the DefaultRequestHandler that runs them, as in protect(app, handler)"
        )
    hooks = _Hooks(handler, guard)
    if hasattr(handler, "plugins"):
        _add_plugin(handler, hooks)
    else:
        for name, method in a2a_sdk.HANDLER_METHODS.items():
            if hasattr(handler, name):
                setattr(handler, name, _hooked(getattr(handler, name), method, hooks))
    guard_executor(handler.agent_executor)
    hush_refusals(a2a_sdk.ERROR_LOGGERS)


class _Hooks:
    def __init__(self, handler: Any, guard: AgentGuard) -> None:
        self._store = handler.task_store
        self._guard = guard
        self._driver = guard.driver
        self._in_turn = a2a_sdk.executes_in_turn(handler)
        self._lines: WeakValueDictionary[str, Line] = WeakValueDictionary()

    async def before(self, call: AgentCall) -> None:
        if self._driver.off:
            return
        guard, state, binding = self._guard, call.context.state, binding_of(call.context)
        if guard.terms.explicit and "headers" in state and HTTP_BINDING.get(None) is None:
            logger.error(_HALF_SET_UP)
            raise a2a_sdk.internal_error(_HALF_SET_UP)
        task_id = call.payload.message.task_id if call.method in MESSAGES else None
        at_once = call.method == "send_message" and a2a_sdk.returns_at_once(call.payload)
        line = self._lines.get(task_id) if task_id else None
        admitted = await guard.admit(
            call,
            binding,
            task_time=lambda claims: inf if at_once else claims.time_left,
            at_once=at_once,
            follow_up=bool(task_id) and await self._is_open(task_id, call.context),
            crowded=line is not None and len(line.waiting) >= MOST_IN_LINE,
        )
        if admitted is None:
            return
        if call.method not in MESSAGES:
            state[_PERMIT] = admitted.permit
            return
        execution = state[EXECUTION] = Execution(self._driver, admitted, self._lines, guard.cancels_late_work)
        if task_id and self._in_turn:
            execution.join_line(task_id)
        if admitted.permit.watched and not at_once:
            binding.on_hang_up(admitted.permit.hang_up)

    async def _is_open(self, task_id: Any, context: ServerCallContext) -> bool:
        """Whether the store has this task, unfinished. A made-up id must not earn a follow-up's priority."""
        task = await a2a_sdk.stored_task(self._store, task_id, context)
        return task is not None and a2a_sdk.state_of(task) not in TERMINAL

    def after(self, context: ServerCallContext, error: BaseException | None) -> None:
        if (permit := context.state.pop(_PERMIT, None)) is not None:
            if error is not None:
                permit.outcome = (
                    Outcome.DECLINED if isinstance(error, a2a_sdk.ServerError) else outcome_of(error)
                )
            self._driver.release(permit)
        if (execution := context.state.get(EXECUTION)) is not None:
            execution.call_ended()


def _add_plugin(handler: Any, hooks: _Hooks) -> None:
    """From a2a-sdk 1.4. The user's plugins go first, so that strangers can be kept out of the queue."""
    from a2a.plugins import ServerPlugin, ServerResponse

    class AdmissionPlugin(ServerPlugin):
        name = "spillgate"

        async def before_handler_run(self, request: Any) -> None:
            await hooks.before(request)

        async def after_handler_run(self, response: ServerResponse) -> None:
            if response.is_final:
                hooks.after(response.context, response.error)

    a2a_sdk.add_plugin(handler, AdmissionPlugin())


def _hooked(original: Callable[..., Any], method: str, hooks: _Hooks) -> Callable[..., Any]:
    """Wrap one method of a handler in the hooks, for an a2a-sdk that has no plugins."""

    @asynccontextmanager
    async def admitted(params: Any, given: ServerCallContext | None) -> AsyncIterator[ServerCallContext]:
        context = given or ServerCallContext()
        await hooks.before(AgentCall(method, params, context))
        try:
            yield context
        except BaseException as error:
            hooks.after(context, error)
            raise
        hooks.after(context, None)

    async def unary(params: Any, context: ServerCallContext | None = None) -> Any:
        async with admitted(params, context) as context:
            return await original(params, context)

    async def streaming(params: Any, context: ServerCallContext | None = None) -> AsyncIterator[Any]:
        async with admitted(params, context) as context, aclosing(original(params, context)) as events:
            async for event in events:
                yield event

    is_stream = method in ("send_message_streaming", "subscribe")
    return wraps(original)(streaming if is_stream else unary)
