"""The official MCP client against a full server."""

import asyncio

import pytest
from hypothesis import given
from hypothesis import strategies as st
from mcp import Client, MCPError
from mcp.server.mcpserver import MCPServer

import spillgate
from spillgate import Shedder
from spillgate.server.mcp import ShedMiddleware
from spillgate.testing import refusing
from spillgate.wire.mcp import read_envelope
from tests.support.servers import on_uvicorn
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

    assert (error.code, error.data, text) == (503, {"reason": "overload", "retryAfterMs": 1200}, "sheddable")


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
