"""Every server adapter on loopback, behind one interface. A call's text is a script for its handler."""

import asyncio
import json
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from typing import NamedTuple

import flask
import grpc
import httpx
import uvicorn
from fastapi import FastAPI
from fastapi.responses import StreamingResponse
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from mcp.server.mcpserver import MCPServer
from werkzeug.serving import make_server

import spillgate
from spillgate import Reason, Refused, ShedMiddleware
from spillgate.server import mcp, wsgi
from spillgate.server.a2a import protect
from spillgate.server.grpc import AioShedInterceptor, ShedInterceptor
from tests.support.agents import unguarded
from tests.support.sdk import params_of
from tests.support.waiting import PATIENCE, eventually


class Answer(NamedTuple):
    refused: str | None = None  # the reason, if it promises that no work began
    wait_ms: int | None = None
    attempt_id: str | None = None
    ok: bool = False
    text: str = ""
    load: str | None = None


class Work:
    """What every handler does: "hold" until released, "raise", "refused", "nest", or else return."""

    def __init__(self, shedder):
        self.shedder = shedder
        self.begun, self.contexts = [], []
        self.release = threading.Semaphore(0)

    def _begin(self, script):
        current = spillgate.current()
        self.contexts.append((current.criticality.label, current.time_left, current.tenant))
        self.begun.append(script)
        if script in ("raise", "refused"):
            raise RuntimeError if script == "raise" else Refused(Reason.OVERLOAD, 1)

    def run(self, script):
        self._begin(script)
        if script == "hold":
            self.release.acquire(timeout=PATIENCE)
        if script == "nest":
            with self.shedder.admit():
                pass
        return "done"

    async def arun(self, script):
        self._begin(script)
        while script == "hold" and not self.release.acquire(blocking=False):
            await asyncio.sleep(0.005)
        if script == "nest":
            async with self.shedder.admit():
                pass
        return "done"

    def chunks(self):
        while True:
            yield b"chunk"
            time.sleep(0.01)

    async def achunks(self):
        while True:
            yield b"chunk"
            await asyncio.sleep(0.01)


@contextmanager
def on_uvicorn(app):
    listener = socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(
        uvicorn.Config(app, log_level="critical", log_config=None, timeout_graceful_shutdown=1)
    )
    thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
    thread.start()
    try:
        eventually(lambda: server.started)
        yield f"http://127.0.0.1:{listener.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()


class Http:
    streams = True

    def __init__(self, stack: ExitStack, work, **options):
        self.client = stack.enter_context(
            httpx.Client(verify=False, timeout=PATIENCE, headers={"connection": "close"})
        )
        self.url = self.client.base_url = self.start(stack, work, **options)

    def request(self, script, headers):
        return self.client.get(f"/work/{script}", headers=headers)

    def call(self, script, headers=None):
        response = self.request(script, headers or {})
        refused, wait, echo = map(
            response.headers.get, ("spillgate-refused", "retry-after-ms", "spillgate-attempt-id")
        )
        return Answer(
            refused,
            wait and int(wait),
            echo,
            response.is_success and "error" not in response.text.replace('"isError":false', ""),
            response.text,
            response.headers.get("endpoint-load-metrics"),
        )

    def healthy(self):
        return self.client.get("/healthz").is_success

    def leave_a_stream(self):
        with self.client.stream("POST", "/stream") as response:
            next(response.iter_raw())


class Asgi(Http):
    def start(self, stack, work, **options):
        app = FastAPI()
        app.add_middleware(ShedMiddleware, shedder=work.shedder, **options)
        app.get("/work/{script}")(work.arun)
        app.get("/healthz")(lambda: "ok")
        app.post("/stream")(lambda: StreamingResponse(work.achunks()))
        return stack.enter_context(on_uvicorn(app))


class Wsgi(Http):
    def start(self, stack, work, **options):
        app = flask.Flask(__name__)
        app.config["PROPAGATE_EXCEPTIONS"] = True
        app.add_url_rule("/work/<script>", "work", work.run)
        app.add_url_rule("/healthz", "health", lambda: "ok")
        app.add_url_rule("/stream", "stream", work.chunks, methods=["POST"])
        app.wsgi_app = wsgi.ShedMiddleware(app.wsgi_app, shedder=work.shedder, **options)
        server = make_server("127.0.0.1", 0, app, threaded=True)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        stack.callback(server.shutdown)
        return f"http://127.0.0.1:{server.port}"


class Mcp(Http):
    streams = False

    def start(self, stack, work, **options):
        server = MCPServer("test")

        @server.tool()
        async def run(script: str) -> str:
            return await work.arun(script)

        app = server.streamable_http_app(stateless_http=True, json_response=True)
        return stack.enter_context(on_uvicorn(mcp.ShedMiddleware(app, shedder=work.shedder, **options)))

    def _rpc(self, method, params, headers=None):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return self.client.post("/mcp", json=body, headers={"accept": "application/json", **(headers or {})})

    def request(self, script, headers):
        return self._rpc("tools/call", {"name": "run", "arguments": {"script": script}}, headers)

    def healthy(self):
        return self._rpc("ping", {}).json().get("result") == {}


class A2a(Http):
    streams = False

    def start(self, stack, work, **options):
        app, handler = unguarded()
        follow = handler.agent_executor._follow

        async def scripted(context, queue):
            await work.arun(context.metadata["script"])
            await follow(context, queue)

        handler.agent_executor._follow = scripted
        return stack.enter_context(on_uvicorn(protect(app, handler, shedder=work.shedder, **options)))

    def request(self, script, headers):
        body = {**params_of("0"), "metadata": {"script": script}}
        return self.client.post(
            "/message:send", content=json.dumps(body), headers={"a2a-version": "1.0", **headers}
        )

    def healthy(self):
        return self.client.get("/.well-known/agent-card.json").is_success


def grpc_service(run, chunks):
    methods = {
        "Run": grpc.unary_unary_rpc_method_handler(run, bytes.decode, lambda _: b"done"),
        "Stream": grpc.unary_stream_rpc_method_handler(chunks),
    }
    return grpc.method_handlers_generic_handler("test.Work", methods)


class Grpc:
    streams = True

    def __init__(self, stack, work, **options):
        self.target = f"127.0.0.1:{self.start(stack, work, **options)}"
        self.channel = stack.enter_context(grpc.insecure_channel(self.target))

    def start(self, stack, work, **options):
        pool = ThreadPoolExecutor(1)
        server = grpc.server(pool, interceptors=[ShedInterceptor(pool, shedder=work.shedder, **options)])
        server.add_generic_rpc_handlers(
            [grpc_service(lambda script, _: work.run(script), lambda *_: work.chunks())]
        )
        health_pb2_grpc.add_HealthServicer_to_server(health.HealthServicer(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        stack.callback(server.stop, None)
        return port

    def call(self, script, headers=None):
        try:
            _, call = self.channel.unary_unary("/test.Work/Run").with_call(
                script.encode(), metadata=list((headers or {}).items())
            )
        except grpc.RpcError as error:
            refused, wait, echo, load = map(
                dict(error.trailing_metadata()).get,
                (
                    "spillgate-refused",
                    "grpc-retry-pushback-ms",
                    "spillgate-attempt-id",
                    "endpoint-load-metrics",
                ),
            )
            return Answer(refused, wait and int(wait), echo, text=error.code().name, load=load)
        return Answer(ok=True, load=dict(call.trailing_metadata()).get("endpoint-load-metrics"))

    def healthy(self):
        answer = health_pb2_grpc.HealthStub(self.channel).Check(
            health_pb2.HealthCheckRequest(), timeout=PATIENCE
        )
        return answer.status == health_pb2.HealthCheckResponse.SERVING

    def leave_a_stream(self):
        stream = self.channel.unary_stream("/test.Work/Stream")(b"")
        next(stream)
        stream.cancel()


class GrpcAio(Grpc):
    def service(self, work):
        async def run(script, context):
            return await work.arun(script)

        async def chunks(request, context):
            async for chunk in work.achunks():
                yield chunk

        return grpc_service(run, chunks)

    def start(self, stack, work, **options):
        async def begin():
            server = grpc.aio.server(interceptors=[AioShedInterceptor(shedder=work.shedder, **options)])
            server.add_generic_rpc_handlers([self.service(work)])
            health_pb2_grpc.add_HealthServicer_to_server(health.aio.HealthServicer(), server)
            port = server.add_insecure_port("127.0.0.1:0")
            await server.start()
            return server, port

        loop = asyncio.new_event_loop()
        threading.Thread(target=loop.run_forever, daemon=True).start()
        server, port = asyncio.run_coroutine_threadsafe(begin(), loop).result()
        stack.callback(loop.call_soon_threadsafe, loop.stop)
        stack.callback(lambda: asyncio.run_coroutine_threadsafe(server.stop(None), loop).result())
        return port


class GrpcAioWithPlainHandlers(GrpcAio):
    def service(self, work):
        return grpc_service(lambda script, _: work.run(script), lambda *_: work.chunks())


SERVERS = [Asgi, Wsgi, Mcp, A2a, Grpc, GrpcAio, GrpcAioWithPlainHandlers]
