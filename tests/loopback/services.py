"""Factories for the services that the loopback tests start. Each has one slot, and a queue.

`/hold` keeps the slot until `/release`, and `/state` tells what the shedder sees.
"""

import asyncio
import json

from spillgate import Rule, Shedder, ShedMiddleware

EXEMPT = Rule(exempt=True)
OPTIONS = {
    "shedder": Shedder(limit=1, max_wait=30, max_queue=1),
    "rules": {"/state": EXEMPT, "/release": EXEMPT},
}
holds = asyncio.Queue()
urlpatterns = []


async def answer(name, body):
    if name == "hold":
        await holds.get()
    elif name == "release":
        holds.put_nowait(None)
    elif name == "state":
        snapshot = OPTIONS["shedder"].snapshot()
        return json.dumps([snapshot.in_flight, snapshot.queued, snapshot.admitted])
    return body


def starlette(**options):
    from starlette.applications import Starlette
    from starlette.responses import Response

    async def view(request):
        return Response(await answer(request.path_params["name"], await request.body()))

    app = Starlette()
    app.router.add_route("/{name}", view, methods=["GET", "POST"])
    app.add_middleware(ShedMiddleware, **OPTIONS, **options)
    return app


def fastapi():
    from fastapi import FastAPI, Request, Response

    app = FastAPI()
    app.add_middleware(ShedMiddleware, **OPTIONS)

    @app.api_route("/{name}", methods=["GET", "POST"])
    async def view(name: str, request: Request):
        return Response(await answer(name, await request.body()))

    return app


def django():
    from django.conf import settings
    from django.core.asgi import get_asgi_application
    from django.http import HttpResponse
    from django.urls import path

    async def view(request, name):
        return HttpResponse(await answer(name, request.body))

    urlpatterns.append(path("<name>", view))
    settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
    return ShedMiddleware(get_asgi_application(), **OPTIONS)


def misconfigured():
    return starlette(status=500)
