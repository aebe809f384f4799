"""Names and paths: `Host`, links, cards and CORS."""

import asyncio

import pytest
from starlette.responses import JSONResponse, Response

from tests.proxy.test_choice import CHAT, serve
from tests.support.network import networked
from tests.support.virtual import settle

BROWSER = {"user-agent": "Mozilla/5.0"}


def serve_only_locals(net, status, text=""):
    async def handle(request):
        is_local = request.url.hostname == "127.0.0.1"
        return Response("ok") if is_local else Response(text, status)

    return serve(net, 9000, handle)


@pytest.mark.parametrize(
    ("status", "text"),
    [(403, ""), (421, "No"), (400, "Invalid host header"), (403, "This host is not allowed")],
)
@pytest.mark.parametrize("path", [CHAT, "/mcp", "/api/version"])
@networked
async def test_an_upstream_that_wants_a_local_host_gets_its_own(net, status, text, path):
    seen = serve_only_locals(net, status, text)
    await net.proxy(9000)

    answers = [await net.call("POST", path, json={}, headers={"host": "models.example"}) for _ in range(3)]

    assert [each.body for each in answers] == [b"ok"] * 3 and len(seen) == 4


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"origin": "http://evil.example:8000"}, 403),
        (BROWSER, 403),
        ({"accept-language": "en", "x-forwarded-host": "localhost"}, 403),
        ({"origin": "https://chat.example", **BROWSER}, 200),
        ({"host": "192.168.1.5:8000", **BROWSER}, 200),
        ({"user-agent": "node", "accept-language": "*", "sec-fetch-mode": "cors"}, 200),
    ],
)
@networked
async def test_a_page_that_has_pointed_its_name_at_the_proxy_is_still_turned_down(net, headers, status):
    serve_only_locals(net, 403)
    await net.proxy(9000)
    await net.call(headers={"host": "evil.example:8000"})

    assert (await net.call(headers={"host": "evil.example:8000", **headers})).status == status


@pytest.mark.parametrize(("first", "text"), [("/", ""), ("/admin", "Wrong password")])
@networked
async def test_another_kind_of_403_is_not_tried_under_another_host(net, first, text):
    seen = serve(
        net, 9000, lambda request: asyncio.sleep(0, Response(text, 200 if request.url.path == "/" else 403))
    )
    await net.proxy(9000)

    for path in (first, "/admin"):
        await net.call("POST", path, headers={"host": "shop.example"})

    assert seen == [first, "/admin"]


@pytest.mark.parametrize(
    ("name", "sent", "expected"),
    [
        ("location", "/app/new?a=1#b", "/new?a=1#b"),
        ("location", "/app", "/"),
        ("location", "/app//evil.example", "/evil.example"),
        ("location", "http://localhost:9000/app/new", "http://shop.example/new"),
        ("location", "https://shop.example/app/new", "https://shop.example/new"),
        ("content-location", "http://127.0.0.1:9000/app/x", "http://shop.example/x"),
        ("location", "/application", None),
        ("location", "new", None),
        ("location", "https://login.example/app/new", None),
        ("location", "http://localhost:3000/app/new", None),
        ("location", "http://[bad/app/", None),
        ("set-cookie", "a=1; Path=/app/cart; Secure", "a=1; Path=/cart; Secure"),
        ("set-cookie", "a=1; path=/app", "a=1; path=/"),
    ],
)
@networked
async def test_a_link_leads_through_the_proxy(net, name, sent, expected):
    serve(net, 9000, lambda request: asyncio.sleep(0, Response(status_code=302, headers={name: sent})))
    await net.proxy("127.0.0.1:9000/app")

    assert (await net.call(path="/old", headers={"host": "shop.example"})).headers[name] == (expected or sent)


@pytest.mark.parametrize(
    ("named", "headers", "expected"),
    [
        ("https://agents.example/a", {"x-real-ip": "10.0.0.1"}, None),
        (
            "http://localhost:9000/a",
            {"forwarded": 'for=x;host="agents.example";proto=https'},
            "https://agents.example/a",
        ),
        (
            "http://localhost:9000/a",
            {"x-forwarded-port": "81", "host": "agents.example"},
            "http://agents.example:81/a",
        ),
        (
            "http://localhost:9000/a",
            {"x-forwarded-prefix": "/x", "host": "agents.example"},
            "http://agents.example/x/a",
        ),
        ("http://agent.internal:8080/a", {}, "http://127.0.0.1:8000/a"),
    ],
)
@networked
async def test_behind_another_proxy_a_card_has_the_public_address_and_no_stale_tag(
    net, named, headers, expected
):
    serve(net, 9000, lambda request: asyncio.sleep(0, JSONResponse({"url": named}, headers={"etag": '"1"'})))
    await net.proxy(9000, proxies=["203.0.113.7"])

    card = await net.call(path="/.well-known/agent-card.json", headers=headers)

    assert (card.json()["url"], card.headers["etag"] == '"1"') == (expected or named, expected is None)


@pytest.mark.parametrize("path", ["/work", CHAT, "/mcp"])
@networked
async def test_a_refusal_has_the_cors_headers_that_the_upstream_gives_that_origin(net, path):
    async def handle(request):
        await asyncio.sleep(request.method == "POST")
        allowed = {
            "access-control-allow-origin": "https://a.example",
            "access-control-allow-credentials": "true",
        }
        return Response(headers=allowed if request.headers.get("origin") == "https://a.example" else {})

    serve(net, 9000, handle)
    await net.proxy(9000, limit=1, max_wait=0)
    await net.call(
        "OPTIONS", path, headers={"origin": "https://a.example", "access-control-request-method": "POST"}
    )
    holder = net.start("POST", path)
    await settle()

    other, *_, own = [
        await net.call("POST", path, headers={"origin": f"https://{name}.example"}) for name in "baaa"
    ]

    assert (own.status, other.status, (await holder).status) == (503, 503, 200)
    assert (
        own.headers["access-control-allow-credentials"] == "true"
        and "retry-after" in own.headers["access-control-expose-headers"]
    )
    assert "access-control-allow-origin" not in other.headers


@networked
async def test_an_upstream_that_leads_back_to_the_proxy_ends_in_an_error(net):
    await net.proxy(8000)
    await asyncio.sleep(1)

    assert b"loop" in (await net.call()).body
