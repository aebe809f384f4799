"""Serves the manual's own code for one framework, in that framework's environment.

python -m benchmarks.frameworks.served HEADING SET-UP PORT MODEL-PORT
"""

import logging
import os
import re
import sys
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from importlib.metadata import version
from pathlib import Path

import uvicorn
from starlette.responses import JSONResponse

from spillgate import Quota, Shedder, Tenant
from spillgate.server import a2a, mcp
from spillgate.server.a2a.finding import agents_under

PAGE = Path(__file__).parents[2] / "docs/frameworks.md"
BURST = 10**9
WORKERS = 200  # of FastA2A, unless the set-up has one


def blocks_under(heading):
    section = PAGE.read_text().split(f"\n## {heading}\n")[1].split("\n## ")[0]
    return re.findall(r"```python\n(.*?)```", section, re.DOTALL)


def options_for(set_up):
    if "bare" in set_up:
        return {"shedder": Shedder(mode="off")}
    if "four" in set_up:
        return {"shedder": Shedder(limit=4, max_wait=0)}
    if "trusting" in set_up:
        plans = {"*": Tenant(quotas={"tokens": Quota(rate=1e-9, burst=BURST)})}
        return {"shedder": Shedder(tenants=plans), "trust": True, "tenant": "header:X-Tenant"}
    return {"shedder": Shedder()}


def with_workers(app):
    """What the manual advises for more than one task at a time."""
    lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def several(app):
        async with lifespan(app), AsyncExitStack() as stack:
            for _ in range(WORKERS - 1):
                await stack.enter_async_context(lifespan.keywords["worker"].run())
            yield

    app.router.lifespan_context = several


async def stored_tasks(app):
    agent = next((agent for agent, _, _ in agents_under(app)), None)
    if agent is None:
        docket = NAMES["mcp"]._docket
        async with docket.redis() as redis:
            return len(await redis.keys("*:created_at"))
    if hasattr(agent, "storage"):
        return len(agent.storage.tasks)
    store = agent.task_store
    if version("a2a-sdk").startswith("0."):  # ADK wraps the store
        return next(len(each.tasks) for each in (store, *vars(store).values()) if hasattr(each, "tasks"))
    from a2a.server.context import ServerCallContext
    from a2a.types import ListTasksRequest

    return (await store.list(ListTasksRequest(), ServerCallContext())).total_size


NAMES = {"__name__": "manual"}


def main(heading, set_up, port, model_port):
    options = options_for(set_up)
    a2a.protect = partial(a2a.protect, **options)
    mcp.ShedMiddleware = partial(mcp.ShedMiddleware, **options)
    os.environ |= {"OPENAI_BASE_URL": f"http://127.0.0.1:{model_port}/v1", "OPENAI_API_KEY": "none"}
    serving, *tools = blocks_under(heading)
    if "mcp" in set_up:
        argument = "toolsets" if "toolsets" in tools[0] else "tools"
        serving = tools[0] + re.sub(r"tools=\[\w+\]", f"{argument}=tools", serving)
    code = blocks_under("Tier and deadline")[0] + serving
    exec(code.replace("8000", port).replace("localhost:9000", f"127.0.0.1:{model_port}"), NAMES)
    app, shedder = NAMES["app"], options["shedder"]
    if hasattr(app, "task_manager"):
        app.url = f"http://localhost:{port}"
        if "one worker" not in set_up:
            with_workers(app)

    async def counts(scope, receive, send):
        if scope.get("path") != "/counts":
            return await app(scope, receive, send)
        found = {"in_flight": shedder.snapshot().in_flight, "stored": await stored_tasks(app)}
        if "trusting" in set_up:
            async with shedder.admit(tenant="acme", route="counts") as context:
                found["tokens"] = round(BURST - context.quota_left("tokens"))
        return await JSONResponse(found)(scope, receive, send)

    logging.getLogger("spillgate").setLevel(logging.ERROR)
    uvicorn.run(counts, port=int(port), log_level="warning", timeout_keep_alive=3600)


if __name__ == "__main__":
    main(*sys.argv[1:])
