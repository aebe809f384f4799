"""The service of the tenants' benchmark. `TENANTS` holds their terms as JSON, and `FLEET` a Redis URL."""

import asyncio
import json
import os

import spillgate
from benchmarks.apps.services import about, build, burn
from spillgate import Shedder, ShedMiddleware, Tenant

SLOTS = 10

app = build()
slots = asyncio.Semaphore(SLOTS)


@app.get("/slots/{seconds}")
async def hold(seconds: float):
    async with slots:
        await asyncio.sleep(about(seconds))


@app.get("/cpu-def")
def cpu_def():
    burn(0.005)


@app.get("/tokens")
async def tokens():
    await asyncio.sleep(0.02)
    spillgate.charge(tokens=10)


terms = {name: Tenant(**plan) for name, plan in json.loads(os.environ.get("TENANTS", "{}")).items()}
shedder = Shedder(tenants=terms, fleet=os.environ.get("FLEET"))
app.add_middleware(ShedMiddleware, shedder=shedder, tenant="header:X-Tenant")
