"""The breaker and the throttle hold back what is in trouble, and spare what is being answered."""

import asyncio
import json
import socket
from contextlib import suppress

import httpx
import pytest

from spillgate import Backoff
from spillgate.backoff.scopes import MOST_SCOPES
from spillgate.client.httpx import AsyncClient
from tests.support.clients import TRANSPORT_ERRORS
from tests.support.stub import answer
from tests.support.virtual import now, virtual

WORDS = ["".join("abcdefghij"[int(digit)] for digit in f"{number:03}") + "x" for number in range(1000)]


def was_sent(response):
    return "spillgate-local" not in response.headers


@pytest.mark.parametrize("status", [500, 429, 503])
@pytest.mark.parametrize(
    ("sick", "healthy"),
    [
        (lambda n: ("/v1/models/a:generate", {}), ("/v1/models/b:generate", {})),
        (lambda n: ("/v1/chat", {"model": "a"}), ("/v1/chat", {"model": "b"})),
        (lambda n: (f"/users/{n}/orders", {}), ("/users/7/profile", {})),
        (lambda n: (f"/files/{WORDS[n]}", {}), ("/search", {})),
        (lambda n: ("/", {}), ("/search", {})),
    ],
    ids=["model in path", "model in body", "ids", "names", "root"],
)
def test_a_healthy_path_is_sent_beside_one_in_trouble(connect, serve, clock, status, sick, healthy):
    def is_healthy(request):
        return (request.path, json.loads(request.body)) == healthy

    server, client = (
        serve(lambda request: answer(200 if is_healthy(request) else status)),
        connect(attempts=1),
    )

    def post(path, body):
        clock.now += 0.05
        return client.request(
            "POST", server.url + path, json.dumps(body).encode(), headers={"x-api-key": "k"}
        )

    sick_sent, served = [], []
    for n in range(200):
        sick_sent.append(was_sent(post(*sick(n))))
        if n >= 50 and n % 10 == 0:
            served.append(post(*healthy).status_code)

    assert set(served) == {200}
    assert sum(sick_sent[100:]) < 30


@pytest.mark.parametrize(
    "paths",
    [["/orders"], ["/api/v1/a", "/api/v1/b", "/api/v1/c"], [f"/{word}" for word in WORDS[:50]]],
    ids=len,
)
@pytest.mark.parametrize("reachable", [True, False])
def test_a_host_that_is_down_gets_about_ten_calls(connect, serve, stack, paths, reachable):
    closed = stack.enter_context(socket.socket())
    closed.bind(("127.0.0.1", 0))
    url = (
        serve(lambda request: answer(502)).url if reachable else f"http://127.0.0.1:{closed.getsockname()[1]}"
    )
    client, held_back = connect(attempts=1), 0

    for n in range(100):
        with suppress(*TRANSPORT_ERRORS):
            held_back += not was_sent(client.get(url + paths[n % len(paths)]))

    assert 10 <= 100 - held_back <= 13


def test_endless_paths_take_bounded_memory(connect, serve, clock):
    server, client = serve(lambda request: answer(503 if "a" in request.path else 200)), connect(attempts=1)

    for word in WORDS[:300]:
        clock.now += 1
        client.get(f"{server.url}/{word}/{word}")

    (channel,) = client.inner.backoff.caller.channels.table.values()
    assert len(channel.scopes.narrower) == MOST_SCOPES


@pytest.mark.parametrize(
    "message",
    [
        {"method": "notifications/cancelled"},
        {"id": 1, "method": "ping"},
        {"id": 1, "result": {"a": "b" * 999}},
    ],
    ids=["cancel", "ping", "answer"],
)
def test_mcps_housekeeping_is_sent_whatever_has_failed(connect, serve, message):
    server, client = serve(lambda request: answer(500)), connect(attempts=1)
    body = json.dumps({"jsonrpc": "2.0", **message}).encode()

    assert all(was_sent(client.request("POST", server.url + "/mcp", body)) for _ in range(30))


@pytest.mark.parametrize(("patience", "opens"), [(2, True), (0.3, False)])
@virtual
async def test_a_call_that_is_cancelled_after_a_long_wait_counts_as_a_timeout(patience, opens):
    client = AsyncClient(
        transport=httpx.MockTransport(lambda _: asyncio.sleep(999)), backoff=Backoff(clock=now)
    )
    held_back = 0

    for _ in range(11):
        with suppress(TimeoutError):
            async with asyncio.timeout(patience):
                held_back += not was_sent(await client.get("http://hung/"))

    assert held_back == opens
