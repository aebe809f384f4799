"""A refusal on every binding and version, and the set-up."""

import asyncio
import json
import logging
from contextlib import suppress

import grpc
import pytest
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import GrpcHandler
from google.protobuf.json_format import ParseDict
from google.rpc.error_details_pb2 import RetryInfo
from google.rpc.status_pb2 import Status
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route

from spillgate import Refused, Shedder, ShedMiddleware
from spillgate.a2a_sdk import IS_OLD
from spillgate.server.a2a import protect
from spillgate.testing import refusing
from tests.support import sdk
from tests.support.agents import Agent, unguarded
from tests.support.asgi import Call
from tests.support.virtual import now, virtual

NEW = sdk.params_of("1", version="1.0")
OLD_RPC = {"message": {"messageId": "m", "role": "user", "parts": [{"kind": "text", "text": "1"}]}}
OLD_REST = {"message": {"messageId": "m", "role": "ROLE_USER", "content": [{"text": "1"}]}}
WAYS = [
    ("SendMessage", NEW, "1.0"),
    ("SendStreamingMessage", NEW, "1.0"),
    ("message/send", OLD_RPC, "0.3"),
    ("message/stream", OLD_RPC, "0.3"),
    ("/message:send", NEW, "1.0"),
    ("/message:stream", NEW, "1.0"),
    ("/v1/message:send", OLD_REST, "0.3"),
    ("/v1/message:stream", OLD_REST, "0.3"),
]


@pytest.mark.parametrize(("way", "body", "version"), [way for way in WAYS if way[2] <= sdk.VERSION])
@virtual
async def test_a_refusal_is_a_429_in_the_protocols_shape_and_stores_nothing(way, body, version, caplog):
    agent, is_rest = Agent(max_wait=20), way.startswith("/")
    send = agent.post if is_rest else agent.rpc
    served = await send(way, body, None, version)
    await agent.start("100")

    call = await send(way, body, {"spillgate-attempt-id": "a1"}, version)

    answer = json.loads(call.body)
    details = answer["error"]["details" if is_rest else "data"]
    assert (served.status, call.status, call.headers["spillgate-attempt-id"]) == (200, 429, "a1")
    assert answer["error"]["code"] == (429 if is_rest else -32000)
    assert answer.get("id") == (None if is_rest else "r7")
    assert float(details[1]["retryDelay"].removesuffix("s")) == int(call.headers["retry-after-ms"]) / 1000
    assert await agent.states() == ["completed", "working"]
    assert [
        each.message for each in caplog.records if each.name.startswith("a2a") and each.levelno > logging.INFO
    ] == []


def serve_grpc(handler, server, version):
    """Returns the class of its stub, and a request."""
    if IS_OLD:
        from a2a.grpc import a2a_pb2 as messages
        from a2a.grpc import a2a_pb2_grpc as services

        servicer = GrpcHandler(sdk.card_at("localhost"), handler)
    elif version == "0.3":
        from a2a.compat.v0_3 import a2a_v0_3_pb2 as messages
        from a2a.compat.v0_3 import a2a_v0_3_pb2_grpc as services
        from a2a.compat.v0_3.grpc_handler import CompatGrpcHandler

        servicer = CompatGrpcHandler(handler)
    else:
        from a2a.types import a2a_pb2 as messages
        from a2a.types import a2a_pb2_grpc as services

        servicer = GrpcHandler(handler)
    services.add_A2AServiceServicer_to_server(servicer, server)
    request = OLD_REST if version == "0.3" else sdk.params_of("0")
    return services.A2AServiceStub, ParseDict(request, messages.SendMessageRequest())


@pytest.mark.parametrize("version", sorted({sdk.VERSION, "0.3"}))
@pytest.mark.parametrize("streaming", [False, True])
def test_a_refusal_over_grpc_has_pushback_and_retry_info(version, streaming):
    async def refused():
        agent, server = Agent(), grpc.aio.server()
        stub_on, request = serve_grpc(agent.handler, server, version)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            stub = stub_on(channel)
            with refusing(retry_after=1.5), pytest.raises(grpc.aio.AioRpcError) as caught:
                await (stub.SendStreamingMessage(request).read() if streaming else stub.SendMessage(request))
            stored = await agent.states()
            await stub.SendMessage(request, timeout=30)
        await server.stop(None)
        return caught.value, stored, agent.executor.begun

    error, stored, begun = asyncio.run(refused())

    delay = RetryInfo()
    assert Status.FromString(error.trailing_metadata()["grpc-status-details-bin"]).details[1].Unpack(delay)
    assert (error.code(), delay.retry_delay.ToMilliseconds()) == (grpc.StatusCode.RESOURCE_EXHAUSTED, 1500)
    assert error.trailing_metadata()["grpc-retry-pushback-ms"] == "1500"
    assert (stored, len(begun)) == ([], 1)


@virtual
async def test_the_card_and_cancel_pass_even_beside_the_http_middleware_and_cors_applies():
    agent = Agent()
    agent.app.add_middleware(ShedMiddleware, shedder=Shedder(clock=now))
    agent.app.add_middleware(CORSMiddleware, allow_origins=["*"])
    task = await agent.start("100")

    with refusing():
        refused = await agent.send("1", headers={"origin": "http://page"})
        card = await Call(agent.app, "/.well-known/agent-card.json")
        cancel = await agent.post(f"/v1/tasks/{task}:cancel", {}, version="0.3")

    assert (refused.status, refused.headers["access-control-allow-origin"]) == (429, "*")
    assert (card.status, cancel.status) == (200, 200)


@sdk.only_with_plugins
@virtual
async def test_the_users_plugins_stay_and_see_a_refusal():
    from a2a.plugins import ServerPlugin, sequential

    errors = []

    class Mine(ServerPlugin):
        async def after_handler_run(self, response):
            errors.append(response.error is not None)

    agent = Agent()
    agent.app, handler = unguarded(plugins=sequential(Mine()))
    protect(agent.app, handler, shedder=agent.shedder)

    await agent.start("5")
    await agent.send("1")

    assert errors == [False, True]


@virtual
async def test_half_a_set_up_fails_loudly():
    agent = Agent()
    agent.app, handler = unguarded()
    with pytest.raises(ValueError, match="another handler"):
        protect(agent.app, unguarded()[1])
    protect(None, handler)

    assert b"pass the app to protect()" in (await agent.send("1")).body
    with pytest.raises(ValueError, match="already"):
        protect(agent.app, handler)


@virtual
async def test_an_ordinary_route_that_calls_the_handler_keeps_its_own_answer():
    agent = Agent()

    async def order(request):
        with suppress(Refused):
            await agent.handler.on_message_send(sdk.request_of("0"), ServerCallContext())
        return Response(status_code=201)

    agent.app.routes.insert(0, Route("/orders", order, methods=["POST"]))
    with refusing():
        call = await agent.post("/orders", {})

    assert (call.status, "spillgate-refused" in call.headers) == (201, False)
