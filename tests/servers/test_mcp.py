"""The official MCP client against a full server."""

import asyncio
import json
import threading

import httpx
import httpx2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import Client, MCPError
from mcp.client.streamable_http import streamable_http_client
from mcp.server.mcpserver import MCPServer

import spillgate
from spillgate import Backoff, Shedder
from spillgate.client.httpx2 import AsyncClient
from spillgate.server.mcp import ShedMiddleware
from spillgate.testing import refusing
from spillgate.wire.mcp import read_envelope
from tests.support.asgi import Call, Service, start
from tests.support.servers import on_uvicorn
from tests.support.virtual import now, settle, virtual
from tests.support.waiting import eventually


@pytest.fixture
def served():
    server, shedder = MCPServer("test"), Shedder(limit=1, max_wait=1)

    @server.tool()
    async def tier() -> str:
        return spillgate.current().criticality.label

    with on_uvicorn(
        ShedMiddleware(server.streamable_http_app(), shedder=shedder, tools={"tier": "sheddable"})
    ) as url:
        yield url + "/mcp", shedder


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_the_client_sees_a_refusal_and_its_session_goes_on(served, mode):
    async def session():
        async with Client(served[0], mode=mode) as client:
            with refusing(retry_after=1.2), pytest.raises(MCPError) as caught:
                await client.call_tool("tier")
            return caught.value.error, (await client.call_tool("tier")).content[0].text

    error, text = asyncio.run(session())

    assert (error.code, error.data, text) == (
        503,
        {"reason": "overload", "retryAfterMs": 1200, "id": None},
        "sheddable",
    )


@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_refusals_that_our_client_gives_up_on_or_makes_itself_keep_their_reason_and_hint(served, mode):
    async def session():
        http, errors = AsyncClient(backoff=Backoff(attempts=1)), []
        async with http, Client(streamable_http_client(served[0], http_client=http), mode=mode) as client:
            with refusing(retry_after=1.2):
                for _ in range(60):
                    with pytest.raises(MCPError) as caught:
                        await client.call_tool("tier")
                    errors.append(caught.value.error)
        return errors

    errors = asyncio.run(session())

    assert {(error.code, error.data["reason"]) for error in errors} == {(503, "overload")}
    hints = [error.data["retryAfterMs"] for error in errors]
    assert min(hints) == 1200 < max(hints)  # the throttle's own are jittered


@pytest.mark.parametrize("json_response", [False, True])
@pytest.mark.parametrize("mode", ["auto", "legacy"])
def test_a_tool_that_fails_after_its_model_was_refused_says_so(mode, json_response):
    server = MCPServer("test")

    @server.tool()
    async def ask(status: int, check: bool) -> str:
        model = httpx2.MockTransport(lambda request: httpx2.Response(status, headers={"retry-after": "7"}))
        answer = await AsyncClient(transport=model).post("http://model")
        return str(answer.raise_for_status() if check else answer)

    async def session(url):
        async with Client(url + "/mcp", mode=mode) as client:
            cases = [(429, True), (500, True), (429, False)]
            return [
                await client.call_tool("ask", {"status": status, "check": check}) for status, check in cases
            ]

    with on_uvicorn(ShedMiddleware(server.streamable_http_app(json_response=json_response))) as url:
        results = asyncio.run(session(url))

    causes = [(each.is_error, (each.meta or {}).get("spillgate/failure")) for each in results]
    assert causes == [(True, {"reason": "overload", "retryAfterMs": 7000}), (True, None), (False, None)]
    assert results[0].content[-1].text.endswith("Try again in 7 s.")


@pytest.mark.filterwarnings("ignore:.*ping")
def test_ping_and_clean_up_pass_and_the_listening_stream_holds_no_slot(served, caplog):
    url, shedder = served

    async def session():
        async with Client(url, mode="legacy") as client:
            await asyncio.to_thread(eventually, lambda: shedder.snapshot().subscriptions == 1)
            await client.call_tool("tier")
            shedder.drain()
            await client.send_ping()

    asyncio.run(session())

    assert shedder.snapshot().refused == 0
    assert eventually(lambda: shedder.snapshot().subscriptions == 0)


@pytest.mark.parametrize(
    ("body", "passes"),
    [
        (b'{"method": "notifications/cancelled"}', True),
        (b'{"id": 1, "result": {}}', True),
        (b'{"id": 1, "method": "notifications/cancelled"}', False),
        (b'{"method": "tools/call", "result": {}}', False),
        (b'{"id": 1, "method": "tools/call", "params": {"method": "ping"}}', False),
        (b"[" * 100_000, False),
    ],
    ids=range(6),
)
def test_only_housekeeping_passes(body, passes):
    assert read_envelope(body).is_housekeeping == passes


@given(st.binary())
def test_junk_is_work_of_no_known_kind(body):
    assert not read_envelope(b"x" + body).method


def rpc(app, message, session="s1"):
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()
    return Call(app, "/mcp", "POST", {"mcp-session-id": session}, body)


@pytest.mark.parametrize(("session", "runs"), [("s1", False), ("another", True)])
@virtual
async def test_a_cancel_takes_effect_on_a_queued_call_of_its_own_session(session, runs):
    app = ShedMiddleware(service := Service(), shedder=Shedder(limit=1, clock=now))
    holder = await start(app, "/hold")
    queued = rpc(app, {"id": 7, "method": "tools/call", "params": {"name": "delete"}})
    await settle()

    await rpc(app, {"method": "notifications/cancelled", "params": {"requestId": 7}}, session)
    service.finish.set()
    await asyncio.gather(holder, queued)

    assert (service.started.count("/mcp") - 1, "error" in json.loads(queued.body)) == (runs, not runs)


def test_a_stateful_tool_keeps_its_slot_after_its_caller_has_gone():
    server, shedder, finish = MCPServer("test"), Shedder(), threading.Event()

    @server.tool()
    async def slow() -> str:
        await asyncio.to_thread(finish.wait)
        return "done"

    with (
        on_uvicorn(ShedMiddleware(server.streamable_http_app(), shedder=shedder)) as url,
        httpx.Client() as client,
    ):
        hello = {
            "protocolVersion": "2025-06-18",
            "capabilities": {},
            "clientInfo": {"name": "a", "version": "1"},
        }
        client.headers["accept"] = "application/json, text/event-stream"

        def request(**message):
            return client.build_request("POST", url + "/mcp", json={"jsonrpc": "2.0", **message})

        greeting = client.send(request(id=1, method="initialize", params=hello))
        client.headers["mcp-session-id"] = greeting.headers["mcp-session-id"]
        client.send(request(method="notifications/initialized"))
        try:
            client.send(request(id=2, method="tools/call", params={"name": "slow"}), stream=True).close()
            for number in range(3, 9):
                client.send(request(id=number, method="ping"))
            held = shedder.snapshot().in_flight
        finally:
            finish.set()

        assert held == 1 and eventually(lambda: not shedder.snapshot().in_flight)


def test_a_refusal_does_not_send_the_client_back_to_the_old_protocol(served):
    async def version():
        async with Client(served[0]) as client:
            return client.protocol_version

    calm = asyncio.run(version())
    with refusing():
        assert asyncio.run(version()) == calm


@pytest.mark.parametrize(
    ("start_of_body", "end", "status", "reads"),
    [
        (b'{"id": 7, "method": "tools/call", "params": {"name": "x", "text": "', b'"}}', 503, 1),
        (b'{"id": 7, "result": {"text": "', b'"}}', 200, 9),
        (b'{"id": 7, "result": {"text": "', b'"}, "method": "tools/call"}', 503, 9),
    ],
    ids=["a call", "an answer", "a call that poses as one"],
)
@virtual
async def test_a_long_body_is_read_before_admission_only_if_it_needs_none(start_of_body, end, status, reads):
    with refusing():
        call = Call(ShedMiddleware(Service()), "/mcp", "POST", body=start_of_body + b"a" * 65536, more=True)
        for _ in range(7):
            call.upload(b"a" * 65536, more=True)
        call.upload(end)
        await call

    assert (call.status, call.reads, json.loads(call.body)["id"]) == (status, reads, 7)
