"""Bare servers to put behind a proxy: a model that batches, a pool, large bodies, and an instant agent."""

import asyncio
import json
import random
from contextlib import asynccontextmanager
from uuid import uuid4

from starlette.applications import Starlette
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.routing import Route

from spillgate import ShedMiddleware

BATCH, PROMPT, TOKENS = 16, 0.1, (15, 45)  # streams at once; seconds to read a prompt; tokens in an answer
POOL, WORK = 10, 0.05  # slots; seconds
ANSWER = {"id": "chat_1", "created": 1, "model": "mock", "object": "chat.completion"}


def step_time(streams):
    """A larger batch is slower for each stream, and makes more tokens in all."""
    return 0.015 + 0.001 * streams


class Model:
    def __init__(self):
        self.slots, self.streams = asyncio.Semaphore(BATCH), 0

    @asynccontextmanager
    async def in_batch(self):
        async with self.slots:
            self.streams += 1
            try:
                yield
            finally:
                self.streams -= 1

    async def events(self):
        def chunk(**delta):
            choices = [{"index": 0, "delta": delta}]
            return f"data: {json.dumps(ANSWER | {'object': 'chat.completion.chunk', 'choices': choices})}\n\n"

        yield chunk(role="assistant", content="")  # before it queues, as some servers do
        async with self.in_batch():
            await asyncio.sleep(PROMPT * random.uniform(0.5, 1.5))
            for _ in range(random.randint(*TOKENS)):
                await asyncio.sleep(step_time(self.streams))
                yield chunk(content="word ")
        yield "data: [DONE]\n\n"


model, pool = Model(), asyncio.Semaphore(POOL)


async def complete(request):
    """What is not streamed is answered at once."""
    if (await request.json()).get("stream"):
        return StreamingResponse(model.events(), media_type="text/event-stream")
    choice = {"index": 0, "message": {"role": "assistant", "content": "Fine."}, "finish_reason": "stop"}
    usage = {"prompt_tokens": 9, "completion_tokens": 2, "total_tokens": 11}
    return JSONResponse(ANSWER | {"choices": [choice], "usage": usage})


async def work(request):
    """It prints each order as it begins, since the process may be killed."""
    if order := await request.body():
        print(f"order {order.decode()}")
    async with pool:
        await asyncio.sleep(WORK * random.uniform(0.5, 1.5))
    return Response("done")


async def upload(request):
    return JSONResponse(sum([len(piece) async for piece in request.stream()]))


async def download(request):
    async def pieces():
        for _ in range(request.path_params["megabytes"]):
            yield bytes(2**20)

    return StreamingResponse(pieces())


async def ticks(request):
    async def events():
        for _ in range(120):
            yield "data: tick\n\n"
            await asyncio.sleep(1)

    return StreamingResponse(events(), media_type="text/event-stream")


async def card(request):
    interface = {"url": str(request.base_url), "protocolBinding": "JSONRPC", "protocolVersion": "1.0"}
    return JSONResponse({"name": "instant", "supportedInterfaces": [interface]})


async def finished_task(request):
    task = {"id": str(uuid4()), "contextId": str(uuid4()), "status": {"state": "TASK_STATE_COMPLETED"}}
    return JSONResponse({"jsonrpc": "2.0", "id": (await request.json())["id"], "result": {"task": task}})


agent = Starlette(
    routes=[Route("/.well-known/agent-card.json", card), Route("/", finished_task, methods=["POST"])]
)
bare = Starlette(
    routes=[
        Route("/v1/chat/completions", complete, methods=["POST"]),
        Route("/work", work, methods=["GET", "POST"]),
        Route("/upload", upload, methods=["POST"]),
        Route("/download/{megabytes:int}", download),
        Route("/ticks", ticks, methods=["GET", "POST"]),
        Route("/cheap", Response("ok")),
    ]
)
guarded = ShedMiddleware(bare)
