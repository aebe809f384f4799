"""The breaker and the throttle hold back what is in trouble, and spare what is being answered."""

import asyncio
import json
import socket
from contextlib import suppress
from random import Random

import httpx
import pytest

from spillgate import Backoff
from spillgate.backoff.scopes import MOST_SCOPES
from spillgate.client.httpx import AsyncClient
from tests.support.clients import TRANSPORT_ERRORS
from tests.support.stub import answer
from tests.support.virtual import now, virtual

WORDS = ["".join("abcdefghij"[int(digit)] for digit in f"{number:03}") + "x" for number in range(1000)]


@pytest.fixture(autouse=True)
def seeded(monkeypatch):
    monkeypatch.setattr("spillgate.client.caller.chance", Random(0).random)


def was_sent(response):
    return "spillgate-local" not in response.headers


@pytest.mark.parametrize("status", [500, 429, 503])
@pytest.mark.parametrize(
    ("sick", "healthy"),
    [
        (lambda n: ("/v1/p/q/r/s/t/models/a:generate", {}), ("/v1/p/q/r/s/t/models/b:generate", {})),
        (lambda n: ("/v1/chat", {"model": "a"}), ("/v1/chat", {"model": "b"})),
        (
            lambda n: ("/v1/chat", {"x": {"model": "z"}, "model": "a"}),
            ("/v1/chat", {"x": {"model": "z"}, "model": "b"}),
        ),
        (lambda n: (f"/charges/ch_{n:012}/refund", {}), ("/charges/ch_3Nq8aBcD1234/capture", {})),
        (lambda n: (f"/users/{n}/orders", {}), ("/users/7/profile", {})),
        (lambda n: ("/shards/1/search", {}), ("/shards/2/search", {})),
        (lambda n: ("/v1/chat", {"model": WORDS[n % 5]}), ("/v1/chat", {"model": "b"})),
        (lambda n: (f"/files/{WORDS[n]}", {}), ("/search", {})),
        (lambda n: ("/", {}), ("/search", {})),
    ],
    ids=[
        "model in path",
        "model in body",
        "nested model",
        "long ids",
        "ids",
        "one id",
        "five models",
        "names",
        "root",
    ],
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
    assert sum(sick_sent[100:]) < 45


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

    (channel,) = client.inner.backoff.caller.channels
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


def rest_route(random):
    return f"http://shop/{WORDS[random.randrange(10)]}/" + random.choice(["", "7", "7/items", "search"])


async def sent_of_a_flood(answer_at, rate, seconds):
    """Calls over 40 routes. Returns when each was sent."""
    sent, random = [], Random(1)

    def server(request):
        sent.append(now())
        return httpx.Response(answer_at(now()))

    client = AsyncClient(transport=httpx.MockTransport(server), backoff=Backoff(attempts=1, clock=now))
    while now() < seconds:
        await asyncio.sleep(random.expovariate(rate))
        await client.get(rest_route(random))
    return sent


@virtual
async def test_a_flood_over_many_routes_is_throttled_as_one():
    free_at = 0.0

    def ten_a_second(at):
        nonlocal free_at
        accepted = free_at <= at + 0.2
        free_at = max(free_at, at) + 0.1 * accepted
        return 200 if accepted else 503

    assert sum(at > 10 for at in await sent_of_a_flood(ten_a_second, 100, 30)) / 20 < 30


@virtual
async def test_a_host_that_is_down_on_many_routes_gets_one_probe_at_a_time_until_it_is_back():
    sent = await sent_of_a_flood(lambda at: 502 if at < 30 else 200, 30, 40)

    assert sum(at < 30 for at in sent) <= 35 and sum(at > 35 for at in sent) > 120


@virtual
async def test_giving_up_on_one_batch_opens_no_breaker():
    async def slow(request):
        return await asyncio.sleep(5, httpx.Response(200))

    client = AsyncClient(transport=httpx.MockTransport(slow), backoff=Backoff(clock=now))
    with suppress(TimeoutError):
        await asyncio.wait_for(asyncio.gather(*(client.get("http://slow/") for _ in range(30))), 1.5)

    assert was_sent(await client.get("http://slow/"))
