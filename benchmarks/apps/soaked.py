"""The example mesh with every feature on. Each process writes its state to a file in SOAK_FOLDER."""

import asyncio
import json
import os
import threading
import time
from pathlib import Path

from a2a.server.tasks import InMemoryTaskStore
from a2a.types import TaskState
from starlette.responses import Response

import spillgate
from examples.agent import Sleeper, build
from examples.planner import WORKER_URLS, Planner
from spillgate import Quota, Shedder, ShedMiddleware, Tenant
from spillgate.observe import prometheus
from spillgate.proxy.app import Proxy

OPEN = (TaskState.TASK_STATE_SUBMITTED, TaskState.TASK_STATE_WORKING)
KEPT_FOR = 5  # seconds
PLANS = {
    "*": Tenant(quotas={"tokens": Quota(rate=1e6), "cpu_seconds": Quota(rate=2)}),
    "paying": Tenant(weight=3),
    "free": Tenant(max_criticality="sheddable_plus", quotas={"requests": Quota(rate=20)}),
}


class Store(InMemoryTaskStore):
    """Forgets finished tasks, which the SDK's store would keep for ever."""

    def __init__(self):
        super().__init__()
        self.open = set()

    async def save(self, task, context):
        await super().save(task, context)
        if task.status.state in OPEN:
            self.open.add(task.id)
        elif task.id in self.open:
            self.open.remove(task.id)
            forget = self.delete(task.id, context)
            asyncio.get_running_loop().call_later(KEPT_FOR, asyncio.ensure_future, forget)


class Worker(Sleeper):
    async def work(self, text, task):
        spillgate.charge(tokens=100)
        if text == "raise":
            raise RuntimeError("a handler's error")
        await super().work(text, task)


def report(role, shedder, open_tasks):
    path = Path(os.environ["SOAK_FOLDER"], f"{os.getpid()}.json")
    while True:
        seen = shedder.snapshot()
        state = {
            "role": role,
            "at": time.time(),
            "in_flight": seen.in_flight + seen.queued + seen.stalled + seen.subscriptions,
            "open_tasks": open_tasks(),
            "megabytes": int(Path("/proc/self/statm").read_text().split()[1])
            * os.sysconf("SC_PAGESIZE")
            / 1e6,
            "descriptors": len(list(Path("/proc/self/fd").iterdir())),
            "threads": len(list(Path("/proc/self/task").iterdir())),
        }
        path.with_suffix(".new").write_text(json.dumps(state))
        path.with_suffix(".new").replace(path)
        time.sleep(0.5)


def shedder_for(role):
    return Shedder(tenants=PLANS, fleet=f"{os.environ['SOAK_REDIS']}#{role}")


def guarded(role, executor):
    shedder, store = shedder_for(role), Store()
    app = build(executor, store, shedder=shedder, trust=True, tenant="header:X-Tenant")
    prometheus.export(shedder)
    app.mount("/metrics", prometheus.metrics_app())
    threading.Thread(target=report, args=(role, shedder, lambda: len(store.open)), daemon=True).start()
    return app, shedder


def worker():
    return guarded("worker", Worker())[0]


def planner():
    app, shedder = guarded("planner", Planner(WORKER_URLS))
    pool = asyncio.Semaphore(4)

    async def orders(request):
        async with pool:
            await asyncio.sleep(0.2)
        return Response()

    app.add_route("/orders", orders)
    return ShedMiddleware(app, shedder=shedder, trust=True)


def proxy():
    """As `spillgate proxy` builds it. What it counts on its upstreams stands for its open tasks."""
    os.environ["SPILLGATE_HTTP"] = json.dumps({"trust": True, "tenant": "header:X-Tenant"})
    shedder = shedder_for("proxy")
    app = Proxy(os.environ["PLANNER_URLS"].split(), shedder, timeout=600, proxies=())
    counted = "proxy", shedder, lambda: sum(each.in_flight for each in app._setup.upstreams.servers)
    threading.Thread(target=report, args=counted, daemon=True).start()
    return app
