"""Calls an agent with its framework's own client, in its environment, and prints how each call ended.

python -m benchmarks.frameworks.callers NAME URL SCRIPT COUNT ours|stock
"""

import asyncio
import json
import sys
from uuid import uuid4

import spillgate

TIME_LEFT = 30.0
TENANT = {"X-Tenant": "acme"}


def http_client(ours):
    import httpx

    from spillgate.client.httpx import AsyncClient

    return (AsyncClient if ours else httpx.AsyncClient)(headers=TENANT, timeout=60)


async def adk(url, script, ours):
    from google.adk.agents.remote_a2a_agent import RemoteA2aAgent
    from google.adk.runners import InMemoryRunner

    agent = RemoteA2aAgent("remote", url + "/.well-known/agent-card.json", httpx_client=http_client(ours))
    events = await InMemoryRunner(agent).run_debug(script, quiet=True)
    return " ".join(each.error_message or str(each.content) for each in events)


async def strands(url, script, ours):
    from a2a.client import ClientConfig
    from strands.agent.a2a_agent import A2AAgent

    return await A2AAgent(url, client_config=ClientConfig(httpx_client=http_client(ours))).invoke_async(
        script
    )


async def maf(url, script, ours):
    from agent_framework.a2a import A2AAgent

    return (await A2AAgent(url=url + "/", http_client=http_client(ours)).run(script)).text


async def pydantic(url, script, ours):
    from fasta2a.client import A2AClient

    client = A2AClient(url, http_client=http_client(ours))
    sent = await client.send_message(
        {"role": "user", "parts": [{"text": script}], "message_id": str(uuid4())}
    )
    task = sent["result"]["task"]
    while task["status"]["state"] in ("submitted", "working"):
        await asyncio.sleep(0.2)
        task = (await client.get_task(task["id"]))["result"]
    return task


async def fastmcp(url, script, ours):
    import fastmcp_tasks  # noqa: F401 (the client then asks for background tasks)
    from fastmcp import Client
    from fastmcp.client.transports import StreamableHttpTransport

    from spillgate.client.httpx2 import AsyncClient

    factory = AsyncClient if ours else None
    async with Client(StreamableHttpTransport(url + "/mcp", TENANT, httpx_client_factory=factory)) as client:
        return (await client.call_tool("ask", {"question": script})).data


async def main(name, url, script, count, client):
    with spillgate.context(criticality="sheddable_plus", time_left=TIME_LEFT):
        calls = (globals()[name](url, script, client == "ours") for _ in range(int(count)))
        print(json.dumps([str(each) for each in await asyncio.gather(*calls, return_exceptions=True)]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
