"""An agent on the real SDK whose message is a script, with every HTTP binding mounted."""

import asyncio
import json
from itertools import count

from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes, create_rest_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import ListTasksRequest, TaskState
from starlette.applications import Starlette

import spillgate
from examples.agent import card_at
from spillgate import Shedder
from spillgate.server.a2a import protect
from tests.support.asgi import Call
from tests.support.virtual import now

_ids = count(1)


class Scripted(AgentExecutor):
    """Each word is a step: seconds to work, or "ask", "wait-for-auth", "raise" or "refused"."""

    def __init__(self):
        self.running = self.most = 0
        self.begun = []
        self.contexts = []

    async def execute(self, context, event_queue):
        self.running += 1
        self.most = max(self.most, self.running)
        self.begun.append(context.get_user_input())
        current = spillgate.current()
        self.contexts.append((current.criticality.label, current.time_left, current.job))
        try:
            await self._follow(context, event_queue)
        finally:
            self.running -= 1

    async def _follow(self, context, event_queue):
        if context.get_user_input().startswith("silent"):
            await asyncio.sleep(100)
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        for step in context.get_user_input().split():
            if step == "ask":
                return await task.requires_input()
            if step == "wait-for-auth":
                await task.requires_auth()
                await asyncio.sleep(10)
                await task.start_work()
            elif step in ("raise", "refused"):
                raise RuntimeError if step == "raise" else spillgate.Refused(spillgate.Reason.OVERLOAD, 1)
            else:
                await asyncio.sleep(float(step))
        return await task.complete()

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def unguarded(url="http://agent/", **options):
    executor, card = Scripted(), card_at(url)
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card, **options)
    routes = create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
    return Starlette(routes=routes + create_rest_routes(handler, enable_v0_3_compat=True)), handler


class Agent:
    def __init__(self, limit=1, max_wait=0, url="http://agent/", shedder=None, **options):
        self.shedder = shedder or Shedder(limit=limit, max_wait=max_wait, clock=now)
        self.app, self.handler = unguarded(url)
        self.executor = self.handler.agent_executor
        protect(self.app, self.handler, shedder=self.shedder, **options)

    @property
    def in_flight(self):
        snapshot = self.shedder.snapshot()
        return snapshot.in_flight + snapshot.stalled + snapshot.subscriptions

    def post(self, path, body, headers=None, version="1.0"):
        headers = {"a2a-version": version, "content-type": "application/json", **(headers or {})}
        return Call(self.app, path, "POST", headers, json.dumps(body).encode())

    def rpc(self, method, params, headers=None, version="1.0"):
        return self.post(
            "/", {"jsonrpc": "2.0", "id": "r7", "method": method, "params": params}, headers, version
        )

    def send(self, script, task=None, at_once=False, headers=None, method="SendMessage"):
        params = {"message": message(script, task), "configuration": {"returnImmediately": at_once}}
        return self.rpc(method, params, headers)

    async def start(self, script, **options):
        """The new task's id."""
        return task_in(await self.send(script, at_once=True, **options))["id"]

    async def states(self):
        page = await self.handler.task_store.list(ListTasksRequest(page_size=100), ServerCallContext())
        return sorted(TaskState.Name(task.status.state).removeprefix("TASK_STATE_") for task in page.tasks)


def message(script, task=None):
    return {
        "messageId": f"m{next(_ids)}",
        "role": "ROLE_USER",
        "parts": [{"text": script}],
        "taskId": task or "",
    }


def task_in(call):
    return json.loads(call.body)["result"]["task"]
