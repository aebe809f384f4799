"""A planner that fans each job out to worker agents. This starts the mesh, overloads it and reports:

python -m examples.planner

A job is whole only if all three of its subtasks complete. They carry the same `Spillgate-Job`, so overloaded
workers keep or refuse them together, and little work is wasted on jobs that will fail anyway.
"""

import argparse
import asyncio
import os
from contextlib import ExitStack, contextmanager

from a2a.client import ClientConfig
from a2a.helpers import new_text_message
from a2a.types import Role, SendMessageRequest, TaskState
from httpx import Limits

from examples.agent import MODEL_SLOTS, Sleeper, build
from spillgate.client.a2a import connect
from spillgate.lab.agents import agent_stream
from spillgate.lab.load import run_load
from spillgate.lab.plan import Step
from spillgate.lab.process import serve_asgi

WORKERS, FAN_OUT = 2, 3
WORKER_URLS = os.environ.get("WORKER_URLS", "").split()
CARD = "/.well-known/agent-card.json"


class Planner(Sleeper):
    def __init__(self, urls):
        self.urls = urls
        self.workers = []
        self.connecting = asyncio.Lock()
        self.turn = 0

    async def work(self, text, task):
        async with self.connecting:
            if not self.workers:
                options = {
                    "timeout": 30,
                    "limits": Limits(max_connections=None, max_keepalive_connections=20),
                }
                self.workers = [
                    await connect(url, ClientConfig(streaming=False), **options) for url in self.urls
                ]
        async with asyncio.TaskGroup() as subtasks:  # a refusal escapes from here, and fails the job's task
            for _ in range(FAN_OUT):
                self.turn += 1
                subtasks.create_task(self.delegate(self.workers[self.turn % len(self.workers)], text))
        await task.complete()

    async def delegate(self, worker, text):
        request = SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
        async for event in worker.send_message(request):
            if event.task.status.state != TaskState.TASK_STATE_COMPLETED:
                raise RuntimeError(f"a subtask ended as {TaskState.Name(event.task.status.state)}")


app = build(Planner(WORKER_URLS), trust=True)


@contextmanager
def mesh(worker="examples.agent:app", planner="examples.planner:app"):
    """The planner's URL, while it and its workers run on loopback."""
    with ExitStack() as stack:
        starts = (serve_asgi(worker, env={"AGENT_TRUST": "1"}, ready_path=CARD) for _ in range(WORKERS))
        urls = " ".join(stack.enter_context(start).url for start in starts)
        yield stack.enter_context(serve_asgi(planner, env={"WORKER_URLS": urls}, ready_path=CARD)).url


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--load", type=float, default=3, help="times the workers' capacity")
    parser.add_argument("--seconds", type=float, default=45)
    options = parser.parse_args()
    capacity = WORKERS * MODEL_SLOTS / FAN_OUT  # jobs a second, of subtasks that take 1 s
    with mesh() as url:
        stream = agent_stream(url, "1", steps=[Step(options.load * capacity, options.seconds)])
        result = run_load(url, [stream], timeout=10).summary(options.seconds / 2)
    print(
        f"offered {result.offered:.1f} jobs/s; {result.goodput:.1f}/s were whole, of at most {capacity:.1f}/s"
    )


if __name__ == "__main__":
    main()
