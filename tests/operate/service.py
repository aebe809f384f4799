"""An app that knows nothing of Spillgate's server half, for `spillgate run`."""

import asyncio
import os

from fastapi import FastAPI, Request, WebSocket

from spillgate import Backoff, Refused, Shedder, ShedMiddleware
from spillgate.observe.status import StatusPage

app = FastAPI()
backoff = Backoff()


@app.get("/healthz")
@app.get("/readyz")
async def health():
    return os.getpid()


@app.get("/sleep/{seconds}")
async def sleep(seconds: float):
    await asyncio.sleep(seconds)


@app.get("/call")
@backoff.guard("upstream", fallback=lambda refused: None)
async def call():
    raise Refused("overload", 3600)


@app.api_route("/pid", methods=["GET", "POST"])
async def pid():
    await asyncio.sleep(0.02)
    return os.getpid()


@app.get("/host")
async def host(request: Request):
    return request.headers["host"]


@app.websocket("/echo")
async def echo(socket: WebSocket):
    await socket.accept()
    await socket.send_text(await socket.receive_text())


def with_status():
    """The same with the server half, for a plain uvicorn."""
    shedder = Shedder()
    app.mount("/status", StatusPage(shedder))
    return ShedMiddleware(app, shedder=shedder)
