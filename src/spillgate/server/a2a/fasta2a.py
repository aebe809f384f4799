"""Guards FastA2A, which Pydantic AI serves agents with, and which does not use a2a-sdk.

Its task manager stores a message's task and hands it to a broker. A worker, which runs outside any request,
takes it from there. So the slot is detached from the call, and the worker finds it again by the task's id.
"""

import asyncio
import sys
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from dataclasses import dataclass
from functools import cache, wraps
from importlib.metadata import version
from math import inf
from types import SimpleNamespace
from typing import Any, cast
from uuid import uuid4

import fasta2a
from fasta2a.broker import InMemoryBroker

from spillgate.runtime.detached import detach
from spillgate.runtime.refused_calls import RefusedCalls, outcome_of
from spillgate.runtime.serving import Serving
from spillgate.server.a2a.guard import MESSAGES, AgentCall, AgentGuard, binding_of
from spillgate.server.a2a.http import HTTP_BINDING
from spillgate.server.handover import Handover
from spillgate.terms import Outcome, Reason, Refusal
from spillgate.wire.a2a import EXTENSION_URI, PAUSED, TERMINAL, asks_to_return_at_once
from spillgate.wire.claims import Claims
from spillgate.wire.failures import failure_fields, failure_text

# The task manager's methods, with the names that a2a-sdk gives such calls. The rest do no work.
METHODS = {
    "send_message": "send_message",
    "stream_message": "send_message_streaming",
    "get_task": "get_task",
    "resubscribe_task": "subscribe",
}

_TASKS = "spillgate_tasks"  # the attribute of a guarded broker


def guard_task_manager(manager: Any, guard: AgentGuard) -> None:
    needed = [(manager, name) for name in METHODS]
    needed += [(fasta2a.Worker, "_handle_task_operation"), (manager.broker, "event_bus")]
    if not all(hasattr(*each) for each in needed):
        raise ImportError(f"Spillgate cannot guard fasta2a {version('fasta2a')}; it works with 2.1")
    tasks = _Tasks(manager, guard)
    for name, method in METHODS.items():
        setattr(manager, name, tasks.hooked(getattr(manager, name), method))
    _wrap_workers()


@dataclass(eq=False)
class _Running:
    work: Serving
    refused_calls: RefusedCalls
    note: dict[str, Any] | None = None  # the message that says why it failed


class _Tasks:
    def __init__(self, manager: Any, guard: AgentGuard) -> None:
        self._guard = guard
        self._storage = storage = manager.storage
        self._is_local = isinstance(broker := manager.broker, InMemoryBroker)
        self._admitted: dict[int, Serving] = {}  # by `id()` of the message, until it is submitted
        self._handover = Handover()
        self._running: dict[str, _Running] = {}
        self._run_task, broker.run_task = broker.run_task, self._submit
        self._update_task, storage.update_task = storage.update_task, self._update
        self._emit, broker.event_bus.emit = broker.event_bus.emit, self._publish
        setattr(broker, _TASKS, self)

    def hooked(self, original: Callable[[Any], Any], method: str) -> Callable[[Any], Any]:
        async def unary(request: Any) -> Any:
            async with self._admission(method, request):
                response = await original(request)
            return _with_status_message(response) if method == "get_task" else response

        async def streaming(request: Any) -> AsyncIterator[bytes]:
            async with self._admission(method, request), aclosing(original(request)) as events:
                async for event in events:
                    yield event

        return wraps(original)(unary if method in ("send_message", "get_task") else streaming)

    @asynccontextmanager
    async def _admission(self, method: str, request: Any) -> AsyncIterator[None]:
        guard, admitted = self._guard, None
        if not guard.driver.off:
            call = AgentCall(method, request["params"], _call_context(request))
            task_time = _task_time if method == "send_message" else lambda claims: claims.time_left
            binding = binding_of(call.context)
            at_once = method == "send_message" and asks_to_return_at_once(HTTP_BINDING.get().parsed_body())
            admitted = await guard.admit(call, binding, task_time=task_time, at_once=at_once)
        if admitted is None:
            yield
            return
        serving, key = Serving(guard.driver, *admitted), id(request["params"].get("message"))
        if method in MESSAGES:
            self._admitted[key] = serving
        if method == "send_message_streaming" and admitted.permit.watched:
            binding.on_hang_up(admitted.permit.hang_up)
        try:
            yield
        except BaseException as error:
            serving.count_as(outcome_of(error))
            raise
        finally:
            self._admitted.pop(key, None)
            serving.finish()

    async def _submit(self, params: Any) -> None:
        async def has_ended() -> bool:
            stored = await self._storage.load_task(params["id"])
            return stored is None or stored["status"]["state"] in (*TERMINAL, *PAUSED)

        if (serving := self._admitted.pop(id(params["message"]), None)) is None:
            await self._run_task(params)
            return
        with serving:  # so that a look at the stacks finds the request while it waits for a worker
            watch = None if self._is_local else has_ended
            await self._handover.submit(params["id"], detach(), self._run_task(params), watch)
        serving.finish()  # a stream that is read slowly must not keep the slot after its task

    async def run(self, worker: Any, operation: Any, handle: Callable[[Any, Any], Any]) -> None:
        params = operation["params"]
        if operation["operation"] != "run" or (detached := self._handover.take(params["id"])) is None:
            await handle(worker, operation)
            return
        with detached as work, RefusedCalls() as refused_calls:
            task = self._running[params["id"]] = _Running(cast(Serving, work), refused_calls)
            limit = asyncio.timeout(work.time_left if self._guard.cancels_late_work else None)
            try:
                async with limit:
                    await handle(worker, operation)
            except TimeoutError:
                if not limit.expired():
                    raise
                task.work.count_as(Outcome.ABANDONED)
                await self._fail_late(worker, task, params)
            finally:
                del self._running[params["id"]]

    async def _fail_late(self, worker: Any, task: _Running, params: Any) -> None:
        stored = await self._storage.load_task(params["id"])
        if stored["status"]["state"] not in TERMINAL:
            task.note = _note(Refusal(Reason.EXPIRED))
            await self._update_task(params["id"], state="failed", new_messages=[task.note])
            await worker.publish_status(params["id"], params["context_id"], "failed")
        await worker.broker.event_bus.close(params["id"])

    async def _update(self, task_id: str, state: str, *more: Any, **options: Any) -> Any:
        """The storage keeps no message with a status, so the reason for a failure goes into the history."""
        task = self._running.get(task_id)
        if task is not None and state in TERMINAL and task.note is None:
            task.work.count_as(TERMINAL[state])
            if state == "failed" and (
                cause := task.work.cause_of_failure(sys.exception(), task.refused_calls)
            ):
                task.note = _note(cause, task.work.request.confides)
                await self._update_task(task_id, state, new_messages=[task.note])
        return await self._update_task(task_id, state, *more, **options)

    async def _publish(self, task_id: str, event: Any) -> None:
        task = self._running.get(task_id)
        if task is not None and task.note is not None and "status_update" in event:
            event["status_update"]["status"].setdefault("message", task.note)
        await self._emit(task_id, event)


@cache
def _wrap_workers() -> None:
    """An app does not know its workers, so each one asks its broker whether it is guarded."""
    handle = fasta2a.Worker._handle_task_operation

    @wraps(handle)
    async def within_its_slot(worker: Any, operation: Any) -> None:
        tasks = getattr(worker.broker, _TASKS, None)
        await (handle(worker, operation) if tasks is None else tasks.run(worker, operation, handle))

    setattr(fasta2a.Worker, "_handle_task_operation", within_its_slot)  # noqa: B010 (type checkers forbid it)


def _call_context(request: Any) -> Any:
    """A stand-in for a2a-sdk's ServerCallContext, with the `state` and `user` that hooks usually read."""
    scope = exchange.scope if (exchange := HTTP_BINDING.get(None)) is not None else {}
    known = getattr(user := scope.get("user"), "is_authenticated", False)
    state = {"request_id": request.get("id")}
    if exchange is not None and exchange.is_the_agents:
        state["headers"] = {
            name.decode("latin-1"): value.decode("latin-1") for name, value in scope["headers"]
        }
    name = getattr(user, "display_name", "") if known else ""
    return SimpleNamespace(state=state, user=SimpleNamespace(is_authenticated=known, user_name=name))


def _task_time(claims: Claims) -> float:
    """Seconds that a task may take, or infinity.

    FastA2A always answers at once, so a proxy's timeout never bounds the task. The caller's own timeout does,
    unless the caller asked for an immediate answer.
    """
    if claims.result_time_left == inf or asks_to_return_at_once(HTTP_BINDING.get().parsed_body()):
        return inf
    return claims.result_time_left


def _note(cause: Refusal, confides: bool = False) -> dict[str, Any]:
    metadata = {EXTENSION_URI: failure_fields(cause, confides)}
    return {
        "role": "agent",
        "message_id": str(uuid4()),
        "parts": [{"text": failure_text(cause)}],
        "metadata": metadata,
    }


def _with_status_message(response: Any) -> Any:
    """Copy a failure's note from the task's history into its status, where other agents put it."""
    task = response.get("result", {})
    last = (task.get("history") or [{}])[-1]
    if last.get("role") != "agent" or EXTENSION_URI not in (last.get("metadata") or ()):
        return response
    return {**response, "result": {**task, "status": {"message": last, **task["status"]}}}
