"""Servers whose handlers do nothing, for each interface. With GUARDED set they have Spillgate in front.

python -m benchmarks.apps.trivial aio|threaded PORT READY_PORT runs a gRPC one.
"""

import asyncio
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer

from spillgate import Shedder, ShedMiddleware, Tenant

GUARDED = bool(os.environ.get("GUARDED"))


def fastapi_app(**options):
    from fastapi import FastAPI, Request

    app = FastAPI()

    @app.post("/")
    async def count(request: Request):
        return len(await request.body())

    if GUARDED:
        app.add_middleware(ShedMiddleware, **options)
    return app


def trusting_app():
    return fastapi_app(trust=True)


def tenanted_app():
    shedder = Shedder(tenants={"*": Tenant(quotas={"requests": 1e6})})
    return fastapi_app(shedder=shedder, tenant="header:X-Tenant")


def flask_app():
    import flask

    app = flask.Flask(__name__)
    app.post("/")(lambda: str(len(flask.request.get_data())))
    return app


def mcp_app():
    from mcp.server.mcpserver import MCPServer

    from spillgate.server import mcp

    server = MCPServer("trivial", log_level="WARNING")

    @server.tool()
    async def count(text: str) -> int:
        return len(text)

    app = server.streamable_http_app(stateless_http=True, json_response=True)
    return mcp.ShedMiddleware(app) if GUARDED else app


def a2a_app():
    from a2a.helpers import new_text_message
    from a2a.server.agent_execution import AgentExecutor
    from a2a.server.request_handlers import DefaultRequestHandler
    from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
    from a2a.server.tasks import InMemoryTaskStore
    from starlette.applications import Starlette

    from examples.agent import card_at
    from spillgate.server.a2a import protect

    class Counter(AgentExecutor):
        async def execute(self, context, event_queue):
            await event_queue.enqueue_event(new_text_message(str(len(context.get_user_input()))))

        async def cancel(self, context, event_queue):
            raise NotImplementedError

    card = card_at(f"http://127.0.0.1:{sys.argv[sys.argv.index('--port') + 1]}/")
    handler = DefaultRequestHandler(Counter(), InMemoryTaskStore(), card)
    app = Starlette(routes=create_agent_card_routes(card) + create_jsonrpc_routes(handler, "/"))
    return protect(app, handler) if GUARDED else app


def serve_grpc(kind, grpc_port, ready_port):
    import grpc

    from spillgate.server.grpc import AioShedInterceptor, ShedInterceptor

    def add(server, behaviour):
        methods = {"Count": grpc.unary_unary_rpc_method_handler(behaviour)}
        server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler("trivial.Trivial", methods)])
        server.add_insecure_port(f"127.0.0.1:{grpc_port}")
        return server

    def count(request, context):
        return b"%d" % len(request)

    async def count_async(request, context):
        return count(request, context)

    async def serve_aio():
        server = add(grpc.aio.server(interceptors=[AioShedInterceptor()] if GUARDED else []), count_async)
        await server.start()
        await asyncio.to_thread(ready.serve_forever)

    ready = HTTPServer(("127.0.0.1", int(ready_port)), BaseHTTPRequestHandler)
    if kind == "aio":
        asyncio.run(serve_aio())
    else:
        pool = ThreadPoolExecutor(16)
        server = add(grpc.server(pool, interceptors=[ShedInterceptor(pool)] if GUARDED else []), count)
        server.start()
        ready.serve_forever()


if __name__ == "__main__":
    serve_grpc(*sys.argv[1:])
