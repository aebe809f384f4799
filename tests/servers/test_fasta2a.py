"""FastA2A, whose workers take tasks from a broker, outside any request."""

import asyncio
import json
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field

import httpx
import pytest
from fasta2a import FastA2A, Worker
from fasta2a.broker import Broker, InMemoryBroker
from fasta2a.storage import InMemoryStorage

import spillgate
from spillgate import Backoff, Shedder, ShedMiddleware
from spillgate.client.httpx import AsyncClient
from spillgate.server.a2a import protect
from spillgate.testing import refusing
from spillgate.wire.a2a import EXTENSION_URI
from tests.support.agents import Agent, task_in
from tests.support.asgi import started
from tests.support.virtual import now, virtual


@dataclass
class Sleeper(Worker):
    running: int = 0
    most: int = 0
    contexts: list = field(default_factory=list)

    async def run_task(self, params):
        current, text = spillgate.current(), params["message"]["parts"][0]["text"]
        self.contexts.append((current.criticality.label, current.time_left, current.tenant))
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            if text == "model":
                full = httpx.MockTransport(lambda request: httpx.Response(503, headers={"retry-after": "7"}))
                await AsyncClient(transport=full, backoff=Backoff(clock=now)).post("http://model")
            await asyncio.sleep(float(text))
        finally:
            self.running -= 1
        await self.storage.update_task(params["id"], state="completed", progress=100)

    async def cancel_task(self, params):
        pass

    build_message_history = build_artifacts = None


class OwnStorage(InMemoryStorage):
    async def update_task(self, task_id, state, progress=0, **options):
        return await super().update_task(task_id, state, **options)


class Elsewhere(Broker):
    """Its worker is another process, which shares only the storage."""

    async def run_task(self, params):
        pass

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        pass

    cancel_task = receive_task_operations = None


class FastAgent(Agent):
    def __init__(self, limit=4, workers=30, guard=protect, broker=None, max_wait=0, **options):
        self.storage, broker = OwnStorage(), broker or InMemoryBroker()
        self.worker, self.path = Sleeper(broker, self.storage), "/"

        @asynccontextmanager
        async def lifespan(app):
            async with app.task_manager, AsyncExitStack() as stack:
                for _ in range(workers):
                    await stack.enter_async_context(self.worker.run())
                yield

        self.shedder = Shedder(limit=limit, max_wait=max_wait, clock=now)
        app = FastA2A(storage=self.storage, broker=broker, lifespan=lifespan)
        self.app = guard(app, shedder=self.shedder, **options)

    def states(self):
        return [task["status"]["state"] for task in self.storage.tasks.values()]


@pytest.mark.parametrize("guard", [protect, ShedMiddleware])
@pytest.mark.parametrize("method", ["SendMessage", "SendStreamingMessage"])
@pytest.mark.parametrize("workers", [1, 30])
@virtual
async def test_tasks_keep_to_the_limit_and_nothing_is_stored_for_a_refusal(workers, method, guard):
    agent = FastAgent(workers=workers, guard=guard)

    async with started(agent.app):
        calls = await asyncio.gather(*(agent.send("1", method=method) for _ in range(24)))

    refused = [call for call in calls if call.status == 429]
    assert (len(refused), agent.worker.most) == (20, min(4, workers))
    assert (agent.states(), agent.in_flight) == (["completed"] * 4, 0)
    assert refused[0].headers["spillgate-refused"] and refused[0].headers["retry-after"]
    assert json.loads(refused[0].body)["id"] == "r7"


@pytest.mark.parametrize(
    ("header", "at_once", "time_left"),
    [
        ("spillgate-timeout-ms", False, 3),
        ("spillgate-timeout-ms", True, None),
        ("x-envoy-expected-rq-timeout-ms", False, None),
        ("spillgate-task-timeout-ms", True, 3),
    ],
)
@virtual
async def test_tier_tenant_and_the_tasks_own_deadline_reach_the_worker(header, at_once, time_left):
    agent = FastAgent(workers=1, trust=True, tenant=lambda call: call.state["headers"].get("x-tenant"))

    async with started(agent.app):
        headers = {"spillgate-criticality": "sheddable", "x-tenant": "acme", header: "3000"}
        await agent.send("1", at_once=at_once, headers=headers)
        await asyncio.sleep(2)
        await agent.send("1")

    assert agent.worker.contexts == [("sheddable", time_left, "acme"), ("critical", None, None)]


@pytest.mark.parametrize(
    ("script", "cause"),
    [
        ("model", {"reason": "overload", "retryAfterMs": 7000, "origin": "http://model"}),
        ("9", {"reason": "expired"}),
    ],
)
@virtual
async def test_a_failure_for_overload_or_the_deadline_is_explained(script, cause):
    agent = FastAgent(trust=True, cancel=True)

    async with started(agent.app):
        stream = await agent.send(
            script, method="SendStreamingMessage", headers={"spillgate-timeout-ms": "2000"}
        )
        update = json.loads(stream.body.rpartition(b"data: ")[2])["result"]["statusUpdate"]
        stored = task_in(await agent.rpc("GetTask", {"id": update["taskId"]}))

    assert update["status"]["message"] == stored["status"]["message"]
    assert stored["status"]["message"]["metadata"] == {EXTENSION_URI: cause}
    assert (agent.states(), agent.in_flight, len(stored["history"])) == (["failed"], 0, 2)


@virtual
async def test_a_stream_that_is_given_up_behind_a_busy_worker_returns_its_slot():
    agent = FastAgent(workers=1)

    async with started(agent.app):
        task = await agent.start("5")
        waiting = agent.send("1", method="SendStreamingMessage")
        await asyncio.sleep(1)
        before = agent.in_flight
        waiting.hang_up()
        await waiting

        assert (before, agent.in_flight) == (2, 1)
        with refusing():
            assert (await agent.rpc("CancelTask", {"id": task})).status == 200


@virtual
async def test_a_task_in_another_process_holds_its_slot_until_the_storage_shows_its_end():
    agent = FastAgent(limit=1, workers=0, broker=Elsewhere())

    async with started(agent.app):
        task = await agent.start("1")
        await asyncio.sleep(100)
        second = await agent.send("1")
        await agent.storage.update_task(task, state="completed")
        await asyncio.sleep(1.1)

        assert (second.status, agent.in_flight) == (429, 0)


@virtual
async def test_the_line_for_its_one_worker_is_seen_and_kept_short():
    agent, calls = FastAgent(limit=None, max_wait=None, workers=1), []

    async with started(agent.app):
        for pause in [1.5] * 4 + [0.33] * 90:
            calls.append(agent.send("1"))
            await asyncio.sleep(pause)
        (lane,) = [each for each in agent.shedder.snapshot().lanes if each.limit]

    assert (lane.bottleneck.kind, lane.in_flight <= 3) == ("a FastA2A worker", True)
    assert {call.status for call in await asyncio.gather(*calls)} == {200, 429}
