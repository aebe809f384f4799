"""A2A agents under overload, on real servers with the official client: python -m benchmarks.agents"""

import asyncio
import time

import httpx
import uvloop
from a2a.client import ClientCallContext, ClientConfig, create_client
from a2a.helpers import new_text_message
from a2a.types import CancelTaskRequest, ListTasksRequest, Role, SendMessageRequest, TaskState
from a2a.utils.errors import A2AError

from benchmarks.support.rig import LOAD_CORE, chosen, mark, server, show, stream
from examples.agent import MODEL_SLOTS
from examples.planner import FAN_OUT, WORKERS, mesh
from spillgate.lab.agents import agent_stream
from spillgate.lab.load import run_load
from spillgate.lab.plan import Step
from spillgate.lab.process import pinned

IN_TIME = 5.0  # seconds
CALM, SETTLE, FLOOD = 5, 10, 35


async def stock_client(url, polling=False):
    http = httpx.AsyncClient(
        timeout=30, limits=httpx.Limits(max_connections=None, max_keepalive_connections=20)
    )
    return await create_client(url, ClientConfig(streaming=False, polling=polling, httpx_client=http))


async def send(client, seconds, tier="critical"):
    """The task, or None if it was refused or late."""
    request = SendMessageRequest(message=new_text_message(str(seconds), role=Role.ROLE_USER))
    context = ClientCallContext(service_parameters={"spillgate-criticality": tier})
    try:
        async with asyncio.timeout(IN_TIME):
            return [event async for event in client.send_message(request, context=context)][-1].task
    except (A2AError, TimeoutError):
        return None


def limit():
    async def burst(url):
        client = await stock_client(url, polling=True)
        admitted = sum(
            task is not None for task in await asyncio.gather(*(send(client, 1) for _ in range(200)))
        )
        await asyncio.sleep(3)
        return admitted, (await client.list_tasks(ListTasksRequest())).total_size

    with server("benchmarks.apps.agents:four") as agent:
        admitted, stored = uvloop.run(burst(agent.url))
        counts = httpx.get(agent.url + "/healthz").json()
    yield "limit 4, 200 sends: most executing", mark(counts["most"], counts["most"] <= 4), "4"
    yield "  tasks stored, of those admitted", mark(f"{stored} of {admitted}", stored == admitted), "all"
    yield "  in flight afterwards", mark(counts["in_flight"], not counts["in_flight"]), "0"


async def offer(client, tier, calm, flood):
    """For each message sent once the flood has settled, whether its task completed in time."""
    began, calls = time.monotonic(), []
    for at, _ in stream("", (calm * MODEL_SLOTS, CALM), (flood * MODEL_SLOTS, FLOOD), name=tier).arrivals(0):
        await asyncio.sleep(began + at - time.monotonic())
        calls.append((at, asyncio.create_task(send(client, 1, tier))))
    tasks = [(at, await call) for at, call in calls]
    return [
        bool(task) and task.status.state == TaskState.TASK_STATE_COMPLETED
        for at, task in tasks
        if at > CALM + SETTLE
    ]


async def cancels(url):
    """Each second, start a task and cancel it. Returns whether each cancel was answered."""
    client, answered = await stock_client(url, polling=True), []
    for _ in range(CALM + FLOOD):
        await asyncio.sleep(1)
        if task := await send(client, 100):
            try:
                cancelled = await client.cancel_task(CancelTaskRequest(id=task.id))
                answered.append(cancelled.status.state == TaskState.TASK_STATE_CANCELED)
            except A2AError:
                answered.append(False)
    return answered


def flood():
    async def plain(url):
        return await offer(await stock_client(url), "critical", 0.7, 4)

    async def tiers(url):
        low, high = await stock_client(url), await stock_client(url)
        return await asyncio.gather(
            offer(low, "sheddable", 0.2, 3.5), offer(high, "critical", 0.5, 0.5), cancels(url)
        )

    most = MODEL_SLOTS * (FLOOD - SETTLE)
    for app in ("bare", "guarded"):
        with server(f"benchmarks.apps.agents:{app}") as agent:
            share = sum(uvloop.run(plain(agent.url))) / most
        yield f"4x, {app}: completed in time", mark(f"{share:.0%}", app == "bare" or share >= 0.9), "90%"
    with server("benchmarks.apps.agents:guarded") as agent:
        low, high, answered = uvloop.run(tiers(agent.url))
    share, critical = (sum(low) + sum(high)) / most, sum(high) / len(high)
    yield "4x, of which 0.5x critical: completed in time", mark(f"{share:.0%}", share >= 0.9), "90%"
    yield "  critical tasks", mark(f"{critical:.1%}", critical >= 0.99), "99%"
    yield "  cancels answered", mark(f"{sum(answered)} of {len(answered)}", all(answered)), "all"


def jobs():
    """A guarded planner learns to refuse whole jobs itself. Without that, it is up to the workers."""
    most = WORKERS * MODEL_SLOTS / FAN_OUT
    for label, app, planner in (
        ("all guarded", "trusting", "examples.planner:app"),
        ("the workers guarded", "trusting", "benchmarks.apps.agents:open_planner"),
        ("the same, ignoring Spillgate-Job", "guarded", "benchmarks.apps.agents:open_planner"),
    ):
        with mesh(f"benchmarks.apps.agents:{app}", planner) as url:
            load = agent_stream(url, "1", steps=[Step(0.5 * most, CALM), Step(3 * most, 60)])
            run = run_load(url, [load], timeout=IN_TIME)
        early, share = (run.summary(*window).goodput / most for window in ((CALM, CALM + 25), (CALM + 25,)))
        yield f"whole jobs at 3x, {label}: first 25 s", f"{early:.0%}", ""
        yield "  the next 35 s", mark(f"{share:.0%}", app == "guarded" or share >= 0.85), "85%"


def main():
    for part in chosen(__doc__, limit, flood, jobs):
        with pinned(None if part is jobs else LOAD_CORE):
            show(part.__name__, ["", "measured", "target"], list(part()))


if __name__ == "__main__":
    main()
