"""The example mesh with every feature on. Each process writes its state to a file in SOAK_FOLDER."""

import asyncio
import json
import os
import threading
import time
from pathlib import Path

from a2a.server.tasks import InMemoryTaskStore
from a2a.types import TaskState

import spillgate
from examples.agent import Sleeper, build
from examples.planner import WORKER_URLS, Planner
from spillgate import Quota, Shedder, Tenant
from spillgate.observe import prometheus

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


def report(role, shedder, store):
    path = Path(os.environ["SOAK_FOLDER"], f"{os.getpid()}.json")
    while True:
        seen = shedder.snapshot()
        state = {
            "role": role,
            "at": time.time(),
            "in_flight": seen.in_flight + seen.queued + seen.stalled + seen.subscriptions,
            "open_tasks": len(store.open),
            "megabytes": int(Path("/proc/self/statm").read_text().split()[1])
            * os.sysconf("SC_PAGESIZE")
            / 1e6,
        }
        path.with_suffix(".new").write_text(json.dumps(state))
        path.with_suffix(".new").replace(path)
        time.sleep(0.5)


def guarded(role, executor):
    shedder, store = Shedder(tenants=PLANS, fleet=f"{os.environ['SOAK_REDIS']}#{role}"), Store()
    app = build(executor, store, shedder=shedder, trust=True, tenant="header:X-Tenant")
    prometheus.export(shedder)
    app.mount("/metrics", prometheus.metrics_app())
    threading.Thread(target=report, args=(role, shedder, store), daemon=True).start()
    return app


def worker():
    return guarded("worker", Worker())


def planner():
    return guarded("planner", Planner(WORKER_URLS))
