"""A refusal on every binding and version, and the set-up."""

import asyncio
import json
import logging
from contextlib import suppress

import grpc
import pytest
from a2a.compat.v0_3 import a2a_v0_3_pb2 as old
from a2a.compat.v0_3 import a2a_v0_3_pb2_grpc as old_grpc
from a2a.compat.v0_3.grpc_handler import CompatGrpcHandler
from a2a.plugins import ServerPlugin, sequential
from a2a.server.context import ServerCallContext
from a2a.server.request_handlers import GrpcHandler
from a2a.types import SendMessageRequest, a2a_pb2_grpc
from a2a.utils.grpc_status import status_from_call
from google.protobuf.json_format import ParseDict
from google.rpc.error_details_pb2 import RetryInfo
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import Response
from starlette.routing import Route

from spillgate import Refused, Shedder, ShedMiddleware
from spillgate.server.a2a import protect
from spillgate.testing import refusing
from tests.support.agents import Agent, message, unguarded
from tests.support.asgi import Call
from tests.support.virtual import now, virtual

NEW = {"message": message("1")}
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


@pytest.mark.parametrize(("way", "body", "version"), WAYS)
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
    assert await agent.states() == ["COMPLETED", "WORKING"]
    assert [
        each.message for each in caplog.records if each.name.startswith("a2a") and each.levelno > logging.INFO
    ] == []


@pytest.mark.parametrize("version", ["1.0", "0.3"])
@pytest.mark.parametrize("streaming", [False, True])
def test_a_refusal_over_grpc_has_pushback_and_retry_info(version, streaming):
    async def refused():
        agent, server = Agent(), grpc.aio.server()
        a2a_pb2_grpc.add_A2AServiceServicer_to_server(GrpcHandler(agent.handler), server)
        old_grpc.add_A2AServiceServicer_to_server(CompatGrpcHandler(agent.handler), server)
        port = server.add_insecure_port("127.0.0.1:0")
        await server.start()
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            stub = (a2a_pb2_grpc if version == "1.0" else old_grpc).A2AServiceStub(channel)
            request = ParseDict({"message": message("0")}, SendMessageRequest())
            if version == "0.3":
                request = ParseDict(OLD_REST, old.SendMessageRequest())
            with refusing(retry_after=1.5), pytest.raises(grpc.aio.AioRpcError) as caught:
                await (stub.SendStreamingMessage(request).read() if streaming else stub.SendMessage(request))
            stored = await agent.states()
            await stub.SendMessage(request, timeout=30)
        await server.stop(None)
        return caught.value, stored, agent.executor.begun

    error, stored, begun = asyncio.run(refused())

    delay = RetryInfo()
    assert status_from_call(error).details[1].Unpack(delay)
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


@virtual
async def test_the_users_plugins_stay_and_see_a_refusal():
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
            await agent.handler.on_message_send(
                ParseDict({"message": message("0")}, SendMessageRequest()), ServerCallContext()
            )
        return Response(status_code=201)

    agent.app.routes.insert(0, Route("/orders", order, methods=["POST"]))
    with refusing():
        call = await agent.post("/orders", {})

    assert (call.status, "spillgate-refused" in call.headers) == (201, False)
