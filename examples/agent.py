"""A guarded A2A agent whose task takes as many seconds as its message says.

uvicorn examples.agent:app --port 9999
spillgate load --a2a localhost:9999 -d 1 --rate 10,80 --timeout 5
"""

import asyncio
import os
from contextlib import suppress

from a2a.helpers import new_task_from_user_message
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.types import AgentCapabilities, AgentCard, AgentInterface, AgentSkill, Part
from starlette.applications import Starlette
from starlette.routing import Route

from spillgate.server.a2a import extension, protect

MODEL_SLOTS = 20  # Spillgate is not told of these
LONGEST = 3600.0  # seconds


class Sleeper(AgentExecutor):
    def __init__(self):
        self.model = asyncio.Semaphore(MODEL_SLOTS)

    async def execute(self, context, event_queue):
        if context.current_task is None:
            await event_queue.enqueue_event(new_task_from_user_message(context.message))
        task = TaskUpdater(event_queue, context.task_id, context.context_id)
        await task.start_work()
        await self.work(context.get_user_input(), task)

    async def work(self, text, task):
        with suppress(ValueError):
            if 0 <= (seconds := float(text)) <= LONGEST:
                async with self.model:
                    await asyncio.sleep(seconds)
                return await task.complete(task.new_agent_message([Part(text=f"slept {seconds:g} s")]))
        return await task.reject(task.new_agent_message([Part(text="send a number of seconds, such as 0.5")]))

    async def cancel(self, context, event_queue):
        await TaskUpdater(event_queue, context.task_id, context.context_id).cancel()


def card_at(url):
    return AgentCard(
        name="Sleeper",
        description="Works for as many seconds as a message says.",
        version="1.0",
        supported_interfaces=[AgentInterface(url=url, protocol_binding="JSONRPC", protocol_version="1.0")],
        capabilities=AgentCapabilities(streaming=True, extensions=[extension()]),
        default_input_modes=["text/plain"],
        default_output_modes=["text/plain"],
        skills=[AgentSkill(id="sleep", name="Sleep", description="Takes its time.", tags=["example"])],
    )


async def serve_card(request):
    """The card names the address at which it was asked for, so that the example runs on any port."""
    return await create_agent_card_routes(card_at(str(request.base_url)))[0].endpoint(request)


def build(executor, store=None, **options):
    handler = DefaultRequestHandler(executor, store or InMemoryTaskStore(), card_at("http://localhost:9999/"))
    rpc = create_jsonrpc_routes(handler, "/", enable_v0_3_compat=True)
    app = Starlette(routes=[Route("/.well-known/agent-card.json", serve_card), *rpc])
    return protect(app, **options)


# Trust callers only inside a mesh of your own, as in the planner's.
app = build(Sleeper(), trust=os.environ.get("AGENT_TRUST") == "1")
