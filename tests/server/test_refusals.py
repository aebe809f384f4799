"""What a refused caller is told."""

import json

import pytest
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from websockets import ConnectionClosed
from websockets.sync.client import connect

from spillgate import ShedMiddleware
from spillgate.testing import refusing
from tests.support.asgi import Call, full, guarded, start
from tests.support.servers import on_uvicorn
from tests.support.virtual import virtual


@pytest.mark.parametrize(("options", "status"), [({}, 503), ({"status": 429}, 429)])
@virtual
async def test_a_refusal_explains_itself(options, status):
    app = await full(**options)

    call = await Call(app, headers={"Spillgate-Attempt-Id": "abc123"})

    assert call.status == json.loads(call.body)["status"] == status
    assert call.headers.keys() >= {"retry-after", "retry-after-ms"}
    assert call.headers.items() >= {
        ("spillgate-refused", "overload"),
        ("spillgate-attempt-id", "abc123"),
        ("cache-control", "no-store"),
        ("content-type", "application/problem+json"),
        ("content-length", str(len(call.body))),
    }
    assert app.app.started == ["/hold"]


@virtual
async def test_a_refusal_carries_nothing_over_from_the_one_before():
    app = await full()
    await Call(app, "/", "POST", {"Spillgate-Attempt-Id": "abc123", "Expect": "100-continue"})

    call = await Call(app, headers={"Spillgate-Attempt-Id": "not a token"})

    assert not call.headers.keys() & {"spillgate-attempt-id", "connection"}


@pytest.mark.parametrize(
    ("wait", "seconds", "millis"), [(1.2, "2", "1200"), (0.01, "1", "10"), (3, "3", "3000")]
)
@virtual
async def test_retry_after_is_rounded_up(wait, seconds, millis):
    with refusing(retry_after=wait):
        call = await Call(guarded())

    assert (call.headers["retry-after"], call.headers["retry-after-ms"]) == (seconds, millis)


@virtual
async def test_a_passed_deadline_is_a_408_with_no_hint():
    call = await Call(guarded(), headers={"Spillgate-Timeout-Ms": "0"})

    assert (call.status, call.headers["spillgate-refused"]) == (408, "expired")
    assert "retry-after" not in call.headers


@pytest.mark.parametrize("max_wait", [0, 1])
@pytest.mark.parametrize(("version", "connection"), [("1.1", "close"), ("2", None)])
@virtual
async def test_a_body_that_awaits_continue_is_never_asked_for(max_wait, version, connection):
    app = await full(max_wait)

    call = await Call(app, "/", "POST", {"Expect": "100-Continue"}, b"data", http_version=version)

    assert (call.status, call.reads, call.headers.get("connection")) == (503, 0, connection)


@virtual
async def test_a_browser_can_read_a_refusal_when_cors_is_outermost():
    app = CORSMiddleware(await full(), allow_origins=["*"])

    call = await Call(app, headers={"Origin": "http://localhost"})

    assert (call.status, call.headers["access-control-allow-origin"]) == (503, "*")


@pytest.mark.parametrize("path", ["/", "/healthz"])
@pytest.mark.parametrize("container", [list, tuple, iter])
@virtual
async def test_a_relayed_refusal_loses_the_promise_that_no_work_began(path, container):
    async def relay(scope, receive, send):
        headers = container([(b"Spillgate-Refused", b"overload"), (b"retry-after", b"1")])
        await send({"type": "http.response.start", "status": 503, "headers": headers})

    assert (await Call(guarded(relay), path)).headers == {"retry-after": "1"}


@virtual
async def test_a_websocket_is_refused_over_http_where_the_server_allows():
    app = guarded()

    with refusing():
        plain = await start(app, type="websocket")
        extended = await start(app, type="websocket", extensions={"websocket.http.response": {}})

    assert plain.sent[-1] == {"type": "websocket.close", "code": 1013}
    assert (extended.status, extended.headers["spillgate-refused"]) == (503, "overload")


@virtual
async def test_a_websocket_handler_cannot_relay_the_promise_either():
    async def relay(scope, receive, send):
        headers = [(b"spillgate-refused", b"overload")]
        await send({"type": "websocket.http.response.start", "status": 503, "headers": headers})

    assert (await Call(guarded(relay), type="websocket")).headers == {}


@pytest.mark.parametrize(("origin", "allowed"), [("http://shop", "http://shop"), ("http://other", None)])
@virtual
async def test_a_refusal_has_the_cors_headers_of_the_app_inside(origin, allowed):
    app = FastAPI()
    app.add_middleware(CORSMiddleware, allow_origins=["http://shop"])

    with refusing():
        call = await Call(guarded(app), headers={"origin": origin})

    assert (call.status, call.headers.get("access-control-allow-origin")) == (503, allowed)


def test_a_websocket_hears_1013_from_a_server_that_cannot_deny_it_with_a_response():
    async def without_extensions(scope, receive, send):
        await ShedMiddleware(FastAPI())({**scope, "extensions": {}}, receive, send)

    with on_uvicorn(without_extensions) as url, refusing(), connect("ws" + url[4:], proxy=None) as socket:
        with pytest.raises(ConnectionClosed) as closed:
            socket.recv()

        assert closed.value.rcvd.code == 1013
