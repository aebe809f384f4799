"""The servers of the callers' benchmark. `NEXT` is the URL that `/hop` calls, and `CALLER` says how."""

import asyncio
import os
import time

from fastapi import FastAPI, Response

from benchmarks.apps.services import about
from benchmarks.support.callers import getter
from spillgate import Backoff, Shedder, ShedMiddleware

SLOTS, WORK = 5, 0.2  # so /work serves 25 a second
PROVIDER_SLOTS, PROVIDER_WORK = 50, 0.5
CROWD, CROWD_SLOTS = 1000, 400
HOP_TIMEOUT = 2.0

api = FastAPI()
slots = asyncio.Semaphore(SLOTS)
arrivals, refusals, answers = [], [], []
all_came = asyncio.Event()
busy = 0

NEXT = os.environ.get("NEXT", "")
backoff = Backoff(shared=[NEXT] if NEXT.endswith("/provider") else [])
get = getter(os.environ.get("CALLER", "spillgate"), [], HOP_TIMEOUT, backoff)


@api.get("/healthz")
async def record():
    return {"arrivals": arrivals, "refusals": refusals, "answers": answers}


@api.get("/work")
async def work():
    async with slots:
        await asyncio.sleep(about(WORK))


@api.get("/crowd")
async def crowd():
    """The first to come keep their slots until the whole crowd has, however slowly it is sent."""
    await all_came.wait()
    await asyncio.sleep(about(0.5))


@api.get("/provider")
async def provider():
    global busy
    if busy >= PROVIDER_SLOTS:
        refusals.append(time.time())
        return Response(status_code=429, headers={"retry-after": "1"})
    busy += 1
    await asyncio.sleep(about(PROVIDER_WORK))
    busy -= 1
    answers.append(time.time())
    return None


@api.get("/hop")
async def hop():
    await get(NEXT)


def counting(app):
    async def count(scope, receive, send):
        if scope.get("path", "/healthz") != "/healthz":
            arrivals.append(time.time())
            if len(arrivals) >= CROWD:
                all_came.set()
        await app(scope, receive, send)

    return count


bare = counting(api)
guarded = counting(ShedMiddleware(api, trust=True))
capped = counting(ShedMiddleware(api, shedder=Shedder(limit=CROWD_SLOTS, max_wait=0)))
