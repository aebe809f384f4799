"""The official client over our transport."""

import asyncio

import httpx
import pytest
from a2a.client import A2AClientError, ClientConfig

import spillgate
from spillgate import Backoff
from spillgate.a2a_sdk import state_of
from spillgate.client.a2a import connect
from spillgate.testing import refusing
from tests.support.agents import Agent
from tests.support.sdk import cancel_task, get_task, send
from tests.support.virtual import now, virtual


async def client_of(*agents, streaming=False, polling=False):
    mounts = {f"http://agent{n}": httpx.ASGITransport(agent.app) for n, agent in enumerate(agents)}
    config = ClientConfig(streaming=streaming, polling=polling)
    return await connect(list(mounts), config, mounts=mounts, backoff=Backoff(clock=now), verify=False)


def two_agents():
    return [Agent(url=f"http://agent{n}/") for n in range(2)]


@pytest.mark.parametrize("streaming", [False, True])
@virtual
async def test_a_refused_message_is_sent_again_and_makes_one_task(streaming):
    agent = Agent(url="http://agent0/")
    await agent.start("0.2")

    async with await client_of(agent, streaming=streaming) as client:
        await send(client, "1")

    assert agent.shedder.snapshot().refused == 1
    assert await agent.states() == ["completed"] * 2


@pytest.mark.parametrize("streaming", [False, True])
@pytest.mark.parametrize("same_client", [True, False])
@virtual
async def test_a_task_that_went_to_another_agent_is_followed_there(streaming, same_client):
    full, spare = two_agents()
    await full.start("5")
    client = await client_of(full, spare, streaming=streaming)

    task = await send(client, "ask")
    await asyncio.sleep(10)
    client = client if same_client else await client_of(full, spare, streaming=streaming)
    await send(client, "1", task_id=task.id)

    assert (full.executor.begun, spare.executor.begun) == (["5"], ["ask", "1"])
    assert state_of(await get_task(client, task.id)) == "completed"


@pytest.mark.parametrize("name", ["task_id", "context_id"])
@virtual
async def test_a_refused_follow_up_is_not_sent_elsewhere(name):
    home, other = two_agents()
    client = await client_of(home, other)
    task = await send(client, "ask")
    await home.start("1000")

    with pytest.raises(A2AClientError, match="429"):
        await send(client, "1", **{name: task.id if name == "task_id" else task.context_id})

    assert other.shedder.snapshot().admitted == 0


@virtual
async def test_a_cancel_is_sent_though_messages_are_throttled_and_the_deadline_has_passed():
    agent = Agent(url="http://agent0/")
    client = await client_of(agent, polling=True)
    task = await send(client, "1000")
    for _ in range(100):
        with pytest.raises(A2AClientError):
            await send(client, "1")

    with spillgate.context(time_left=0):
        cancelled = await cancel_task(client, task.id)

    assert state_of(cancelled) == "canceled"


@virtual
async def test_one_clients_routing_does_not_steer_another():
    first, second = two_agents()
    mounts = {
        "http://agent0": httpx.ASGITransport(first.app),
        "http://agent1": httpx.ASGITransport(second.app),
    }
    client = await client_of(first, second)
    await get_task(client, (await send(client, "ask")).id)

    await send(await connect("http://agent1", mounts=mounts, verify=False), "1")

    assert second.executor.begun == ["1"]


@virtual
async def test_a_task_is_not_called_unknown_while_an_agent_could_not_be_asked():
    first, second = two_agents()
    task, client = await second.start("ask"), await client_of(first, second)

    with refusing(second.shedder), pytest.raises(A2AClientError, match="429"):
        await send(client, "1", task_id=task)


@virtual
async def test_an_agent_that_was_down_at_first_is_used_once_it_is_back():
    first, second = two_agents()
    task, down = await second.start("ask"), True

    async def net(request):
        if down and request.url.host == "agent1":
            raise httpx.ConnectError("restarting")
        agent = second if request.url.host == "agent1" else first
        return await httpx.ASGITransport(agent.app).handle_async_request(request)

    options = {"transport": httpx.MockTransport(net), "backoff": Backoff(attempts=1, clock=now)}
    async with await connect(["http://agent0", "http://agent1"], **options) as client:
        with pytest.raises(A2AClientError, match="agent card"):  # and not "no such task"
            await get_task(client, task)
        down = False

        assert (await get_task(client, task)).id == task
