"""What crosses the proxy, and what it says when the upstream fails."""

import asyncio
import gzip
import time
from itertools import pairwise

import pytest
from aiohttp import ClientPayloadError

from spillgate import Shedder, ShedMiddleware
from spillgate.testing import refusing
from tests.support.network import CALLER, Service, answer, is_idle, networked, without_card
from tests.support.virtual import now, settle

OK = b"HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nok"
LAST = b"host: shop.example:81\r\nconnection: close\r\n"


def lines_of(message):
    return message.partition(b"\r\n\r\n")[0].split(b"\r\n")


@pytest.mark.parametrize(
    "target",
    [b"/a%2Fb/../c//d/%7e;x=1?q=%20+&q=%zz&", b"//other.example/x", b"/%ff%00", b"/a/./b?x=/../y", b"/a?"],
)
@networked
async def test_a_request_arrives_as_it_was_sent(net, target):
    heads = net.serve_bytes(9000, lambda head: OK)
    await net.proxy(9000)
    own = b"cookie: a=1\r\nx-bytes: caf\xe9 \xc3\xa9\xff\r\ncookie: b=2\r\nx-empty: \r\n"
    hop = b"connection: x-private\r\nx-private: 1\r\nte: trailers\r\nproxy-authorization: x\r\n"

    await net.exchange(b"GET %s HTTP/1.1\r\n%s%s%s\r\n" % (target, own, hop, LAST))

    assert [line for line in lines_of(heads[0]) if not line.startswith(b"spillgate-")] == [
        b"GET %s HTTP/1.1" % target,
        *own.split(b"\r\n")[:-1],
        b"host: shop.example:81",
        b"x-forwarded-for: " + CALLER.encode(),
        b"x-forwarded-proto: http",
        b"x-forwarded-host: shop.example:81",
        b"via: 1.1 spillgate",
    ]


@networked
async def test_an_answer_arrives_as_it_was_sent_and_leaves_no_trace(net):
    body = gzip.compress(b"hello")
    own = b"set-cookie: a=1\r\nset-cookie: b=\xe9\r\nlocation: /elsewhere\r\ncontent-encoding: gzip\r\n"
    own += b"content-length: %d\r\n" % len(body)
    hop = b"connection: close, x-private\r\nx-private: 1\r\nkeep-alive: timeout=5\r\n"
    heads = net.serve_bytes(9000, lambda head: b"HTTP/1.1 302 Found\r\n%s%s\r\n%s" % (own, hop, body))
    await net.proxy(9000)

    received = [await net.exchange(b"GET / HTTP/1.1\r\n%s\r\n" % LAST) for _ in range(2)]

    assert received == [b"HTTP/1.1 302 Found\r\n%sconnection: close\r\n\r\n%s" % (own, body)] * 2
    assert len(heads) == 2 and b"cookie" not in heads[1].lower()


@pytest.mark.parametrize(("method", "status"), [("HEAD", 200), ("GET", 304), ("DELETE", 204)])
@networked
async def test_an_answer_with_no_body_may_state_a_length(net, method, status):
    net.serve_bytes(9000, lambda head: b"HTTP/1.1 %d X\r\netag: 1\r\ncontent-length: 99\r\n\r\n" % status)
    shedder = await net.proxy(9000)

    response = await net.call(method)

    assert (response.status, response.headers["etag"], response.body) == (status, "1", b"")
    assert is_idle(shedder) and now() < 1


@pytest.mark.parametrize("size", [0, 5, 64 * 1024, 64 * 1024 + 1, 3_000_000])
@pytest.mark.parametrize("options", [{}, {"chunked": True}, {"expect100": True}])
@networked
async def test_a_body_goes_both_ways(net, size, options):
    net.serve(9000, service := Service())
    shedder = await net.proxy(9000)
    body = (bytes(range(256)) * (size // 256 + 1))[:size]

    response = await net.call("POST", data=bytearray(body), **options)

    assert response.body == body
    assert service.seen[0].headers.get("content-length") == (None if "chunked" in options else str(size))
    assert is_idle(shedder)


@pytest.mark.parametrize(
    ("proxies", "expected"),
    [
        ((), (CALLER, "http", "127.0.0.1:8000", None)),
        ([CALLER], (f"10.0.0.1, {CALLER}", "https", "a.example", "x")),
    ],
)
@networked
async def test_forwarding_headers_count_only_from_a_known_proxy(net, proxies, expected):
    net.serve(9000, service := Service())
    await net.proxy(9000, proxies=proxies)
    names = "x-forwarded-for", "x-forwarded-proto", "x-forwarded-host", "forwarded"

    await net.call(headers=dict(zip(names, ("10.0.0.1", "https", "a.example", "x"), strict=True)))

    assert tuple(map(service.seen[0].headers.get, names)) == expected


CLAIMS = {
    "spillgate-criticality": "critical_plus",
    "spillgate-timeout-ms": "10000",
    "spillgate-task-timeout-ms": "60000",
    "spillgate-job": "j1",
    "spillgate-attempt": "3",
}


@networked
async def test_a_strangers_claims_do_not_reach_the_upstream(net):
    net.serve(9000, service := Service())
    await net.proxy(9000)
    others = {"spillgate_criticality": "critical_plus", "grpc-timeout": "9S", "x-request-start": "1"}

    await net.call(headers=CLAIMS | others | {"spillgate-attempt-id": "mine"})

    seen = service.seen[0].headers
    assert seen.keys() & (CLAIMS | others) == {"spillgate-attempt"}
    assert seen["spillgate-attempt"] == "1" and seen["spillgate-attempt-id"] != "mine"


@networked
async def test_a_trusted_deadline_arrives_less_its_wait_and_a_rule_sets_the_tier(net):
    net.serve(9000, service := Service(seconds=2))
    await net.proxy(9000, limit=1, http={"trust": True, "rules": {"/low": "sheddable"}})
    first = net.start(path="/low")
    await settle()

    await net.call(headers=CLAIMS)

    assert (await first).status == 200 and service.seen[0].headers["spillgate-criticality"] == "sheddable"
    seen = {name: service.seen[1].headers[name] for name in CLAIMS}
    assert seen == CLAIMS | {"spillgate-timeout-ms": "8000", "spillgate-task-timeout-ms": "58000"}


@pytest.mark.parametrize("name", ["spillgate-timeout-ms", "spillgate-task-timeout-ms"])
@networked
async def test_the_time_spent_in_a_proxy_further_out_is_taken_off_once(net, name):
    net.serve(9000, service := Service())
    await net.proxy(9000, http={"trust": True})

    for age in (0, 0.2):
        await net.call(headers={name: "600000", "x-request-start": f"{time.time() - age:.4f}"})

    assert int(service.seen[1].headers[name]) < 599_850 and "x-request-start" not in service.seen[1].headers


@networked
async def test_a_prefix_goes_before_each_path_and_cannot_be_left(net):
    net.serve(9000, service := Service())
    await net.proxy("http://127.0.0.1:9000/shop/")

    answers = [
        await net.exchange(b"GET %s HTTP/1.1\r\n%s\r\n" % (target, LAST))
        for target in (
            b"/cart",
            b"http://other.example/cart",
            b"/../admin",
            b"/%2e%2E/admin",
            b"/a/..%2f../b",
        )
    ]

    assert [each[9:12] for each in answers] == [b"200", b"200", b"400", b"400", b"400"]
    assert [each.path for each in service.seen] == ["/shop/cart"] * 2


@pytest.mark.parametrize(
    "line",
    [b"CONNECT 127.0.0.1:9001", b"CONNECT /x", b"OPTIONS *", b"GET @127.0.0.1:9001/", b"GET .example/"],
)
@networked
async def test_no_target_leads_to_another_server(net, line):
    heads = net.serve_bytes(9000, lambda head: OK), net.serve_bytes(9001, lambda head: OK)
    await net.proxy(9000)

    assert (await net.exchange(line + b" HTTP/1.1\r\n%s\r\n" % LAST)).startswith(b"HTTP/1.1 400")
    assert heads == ([], [])


@networked
async def test_events_pass_as_they_come_and_a_subscription_holds_no_slot(net):
    async def ticks(scope, receive, send):
        await answer(send, 200, b"", {"content-type": "text/event-stream"}, more=True)
        for _ in range(3):
            await asyncio.sleep(5)
            await send({"type": "http.response.body", "body": b"data: x\n\n", "more_body": True})
        await send({"type": "http.response.body"})

    net.serve(9000, without_card(ticks))
    shedder = await net.proxy(9000)

    async with net.open("GET", "/") as response:
        assert now() < 0.1 and (shedder.snapshot().in_flight, shedder.snapshot().subscriptions) == (0, 1)
        assert [round(now()) async for _ in response.content.iter_any()] == [5, 10, 15]


@networked
async def test_a_caller_that_does_not_read_holds_the_upstream_back_and_is_cut_off(net):
    sent = []

    async def endless(scope, receive, send):
        await answer(send, 200, more=True)
        leaving = asyncio.gather(receive(), receive())
        while not leaving.done() and len(sent) < 1000:
            await send({"type": "http.response.body", "body": bytes(2**16), "more_body": True})
            sent.append(now())
            await settle()

    net.serve(9000, without_card(endless))
    shedder = await net.proxy(9000, timeout=5)
    await net.connect(b"POST / HTTP/1.1\r\n%s\r\n" % LAST)

    await asyncio.sleep(50)
    assert len(sent) < 32 and (shedder.snapshot().in_flight, shedder.snapshot().stalled) == (0, 1)
    await asyncio.sleep(30)
    assert len(sent) < 40 and is_idle(shedder)


@networked
async def test_an_upstream_that_does_not_read_holds_the_caller_back_and_times_out(net):
    async def deaf(scope, receive, send):
        await asyncio.sleep(100)

    net.serve(9000, without_card(deaf))
    shedder = await net.proxy(9000, timeout=40)
    reader, writer = await net.connect(
        b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 20000000\r\n\r\n" + bytes(20_000_000)
    )

    await asyncio.sleep(39)
    assert writer.transport.get_write_buffer_size() > 18_000_000
    assert (await reader.readline()).startswith(b"HTTP/1.1 504") and is_idle(shedder)


@pytest.mark.parametrize(
    "rest",
    [
        b"\r\n",
        b"content-length: 2\r\n\r\nab",
        b"content-length: 900000\r\n\r\nab",
        b"transfer-encoding: chunked\r\n\r\n1\r\na\r\n",
    ],
)
@networked
async def test_a_hang_up_reaches_the_upstream_and_a_cut_body_never_looks_whole(net, rest):
    net.serve(9000, service := Service(seconds=100))
    shedder = await net.proxy(9000)
    _, writer = await net.connect(b"POST / HTTP/1.1\r\nhost: a\r\n" + rest)
    await asyncio.sleep(3)

    writer.close()
    await asyncio.sleep(0.1)

    is_whole = b"900000" not in rest and b"chunked" not in rest
    assert service.hang_ups == [pytest.approx(3, abs=0.1)] and len(service.seen) == is_whole
    assert is_idle(shedder) != is_whole  # the upstream may be going on with it
    await asyncio.sleep(4)
    assert is_idle(shedder)


@pytest.mark.parametrize("how", ["hang-up", "deadline"])
@networked
async def test_callers_who_leave_do_not_get_work_past_the_limit(net, how):
    running = []

    async def goes_on(scope, receive, send):
        running.append(now())
        await asyncio.sleep(2)
        await answer(send, 200)

    net.serve(9000, without_card(goes_on))
    await net.proxy(9000, limit=1, http={"trust": True})
    await net.call("POST")

    for _ in range(60):
        call = net.start("POST", headers={"spillgate-timeout-ms": "100"} if how == "deadline" else {})
        await asyncio.sleep(0.15)
        call.cancel()

    assert len(running) > 3 and min(later - sooner for sooner, later in pairwise(running)) >= 2


@networked
async def test_a_post_is_not_sent_on_a_connection_that_has_just_had_a_500(net):
    async def handle(reader, writer):
        raises = b"/raises" in await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 %d X\r\ncontent-length: 0\r\n\r\n" % (500 if raises else 200))
        await asyncio.sleep(0.03)
        writer.close()

    net.listeners[9000] = lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), handle)
    await net.proxy(9000)
    await asyncio.sleep(1)

    assert [(await net.call("POST", path)).status for path in ("/raises", "/")] == [500, 200]


@networked
async def test_with_too_few_descriptors_a_call_is_refused_and_its_connection_closed(net, monkeypatch):
    net.serve(9000, service := Service(seconds=1))
    await net.proxy(9000)
    first = net.start("POST")
    await asyncio.sleep(0.1)
    monkeypatch.setattr("spillgate.system.descriptors.most_files", lambda: 3)

    refused = await net.call("POST", headers={"spillgate-attempt-id": "a1"})

    assert (refused.status, (await first).status, len(service.seen)) == (503, 200, 1)
    assert (refused.headers["spillgate-attempt-id"], refused.headers["connection"]) == ("a1", "close")


GARBLED = [
    b"",
    b"SSH-2.0-OpenSSH\r\n\r\n",
    b"HTTP/1.1 200 OK\r\ncontent-len",
    b"HTTP/1.1 999 X\r\ncontent-length: 0\r\n\r\n",
    b"HTTP/1.1 101 X\r\nconnection: upgrade\r\nupgrade: x\r\n\r\n",
    b"HTTP/1.1 200 OK\r\ncontent-length: x\r\n\r\n",
    b"HTTP/1.1 200 OK\r\ncontent-length: 1\r\ncontent-length: 2\r\n\r\nab",
    b"HTTP/1.1 200 OK\r\ncontent-length: 9\r\ntransfer-encoding: chunked\r\n\r\n0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nx: a\x01b\r\ncontent-length: 0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nx y: a\r\ncontent-length: 0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\ntransfer-encoding: gzip, chunked\r\n\r\n0\r\n\r\n",
    b"HTTP/1.1 200 OK\r\nx: %s\r\n\r\n" % (b"a" * 70_000),
]


@pytest.mark.parametrize("garbled", GARBLED, ids=range(len(GARBLED)))
@networked
async def test_a_garbled_answer_is_a_502_that_promises_nothing(net, garbled):
    heads = net.serve_bytes(9000, lambda head: garbled), net.serve_bytes(9001, lambda head: garbled)
    shedder = await net.proxy(9000, 9001)

    response = await net.call("POST", data=b"x", headers={"spillgate-attempt-id": "a1"})

    assert (response.status, response.headers["x-should-retry"]) == (502, "false")
    assert "spillgate-refused" not in response.headers
    assert len(heads[0] + heads[1]) == 1 and is_idle(shedder)


@pytest.mark.parametrize(
    "rest", [b"content-length: 9\r\n\r\nab", b"transfer-encoding: chunked\r\n\r\n2\r\nab\r\n"]
)
@networked
async def test_an_answer_that_breaks_off_does_not_look_whole(net, rest):
    net.serve_bytes(9000, lambda head: b"HTTP/1.1 200 OK\r\n" + rest)
    shedder = await net.proxy(9000)

    with pytest.raises(ClientPayloadError):
        await net.call("POST")
    assert is_idle(shedder)


def serve_by(net, handle):
    """`handle` takes the streams of each connection, once its first head has been read."""

    async def serve(reader, writer):
        if b"/.well-known/" in await reader.readuntil(b"\r\n\r\n"):
            writer.write(b"HTTP/1.1 404 No\r\nconnection: close\r\n\r\n")
        else:
            await handle(reader, writer)
        writer.close()

    net.listeners[9000] = lambda: asyncio.StreamReaderProtocol(asyncio.StreamReader(), serve)


@pytest.mark.parametrize("garbled", [False, True], ids=["reset", "garbled chunk"])
@networked
async def test_an_answer_that_goes_wrong_later_fails_at_once(net, garbled):
    async def handle(reader, writer):
        writer.transport.pause_reading()  # a close with unread bytes is a reset
        writer.write(
            b"HTTP/1.1 200 OK\r\n" + b"transfer-encoding: chunked\r\n" * garbled + b"\r\n2\r\nab\r\n"
        )
        await asyncio.sleep(1)
        writer.write(b"zz\r\nqq")
        await asyncio.sleep(100 * garbled)

    serve_by(net, handle)
    await net.proxy(9000)

    with pytest.raises(ClientPayloadError):
        await net.call("POST", data=bytearray(300_000))
    assert now() < 2


@pytest.mark.parametrize("early", [b"204 X\r\n\r\n", b"202 X\r\ncontent-length: 2\r\n\r\nok"])
@networked
async def test_an_upload_that_is_accepted_early_arrives_whole(net, early):
    sizes = []

    async def handle(reader, writer):
        writer.write(b"HTTP/1.1 " + early)
        await asyncio.sleep(3)
        sizes.append(len(await reader.readexactly(3_000_000)))

    serve_by(net, handle)
    shedder = await net.proxy(9000)

    assert (await net.call("POST", data=bytearray(3_000_000))).status == int(early[:3])
    await settle()
    assert sizes == [3_000_000] and is_idle(shedder)


@networked
async def test_an_upload_that_is_rejected_early_gets_that_answer(net):
    async def handle(reader, writer):
        await reader.readexactly(100_000)
        await asyncio.sleep(1)
        caller.write(bytes(100_000))  # so that the proxy's write comes before its read
        await asyncio.sleep(0)
        writer.write(b"HTTP/1.1 413 X\r\ncontent-length: 0\r\n\r\n")
        writer.transport.abort()

    serve_by(net, handle)
    await net.proxy(9000)
    reader, caller = await net.connect(
        b"POST / HTTP/1.1\r\nhost: a\r\ncontent-length: 900000\r\n\r\n" + bytes(100_000)
    )

    assert (await reader.readline()).startswith(b"HTTP/1.1 413")


@networked
async def test_a_dead_upstream_is_a_502_until_it_is_back(net, caplog):
    await net.proxy(9000)

    answers = [await net.call("POST", "/?key=secret") for _ in range(3)]
    net.serve(9000, Service())

    assert {(each.status, "spillgate-refused" in each.headers) for each in answers} == {(502, False)}
    assert (await net.call()).status == 200
    assert caplog.text.count("cannot be reached") == 1 and "secret" not in caplog.text


@pytest.mark.parametrize(("trust", "seconds"), [(False, 20), (True, 3)])
@networked
async def test_a_slow_upstream_is_a_504_at_the_timeout_or_a_trusted_deadline(net, trust, seconds):
    net.serve(9000, service := Service(seconds=100))
    shedder = await net.proxy(9000, timeout=20, http={"trust": trust})

    response = await net.call("POST", headers={"spillgate-timeout-ms": "3000"})
    await settle()

    assert (response.status, round(now())) == (504, seconds) and "spillgate-refused" not in response.headers
    await asyncio.sleep(4 * trust)
    assert len(service.hang_ups) == 1 and is_idle(shedder)


@networked
async def test_an_answer_that_goes_on_outlasts_the_timeout_and_the_deadline(net):
    async def drips(scope, receive, send):
        await answer(send, 200, b"a", more=True)
        for _ in range(5):
            await asyncio.sleep(4)
            await send({"type": "http.response.body", "body": b"a", "more_body": True})
        await send({"type": "http.response.body"})

    net.serve(9000, without_card(drips))
    await net.proxy(9000, timeout=5, http={"trust": True})

    assert (await net.call(headers={"spillgate-timeout-ms": "1000"})).body == b"a" * 6


@networked
async def test_an_upstreams_promise_is_passed_on_only_if_it_is_of_this_attempt(net):
    net.serve(9000, ShedMiddleware(Service(), shedder=(guard := Shedder(clock=now))))
    relayed = b"HTTP/1.1 503 X\r\nspillgate-refused: overload\r\nspillgate-attempt-id: a1\r\n\r\n"
    net.serve_bytes(9001, lambda head: relayed)
    await net.proxy(9000)
    await net.proxy(9001, port=8001)

    with refusing(guard):
        own, other = [
            await net.call("POST", port=port, headers={"spillgate-attempt-id": "a1"}) for port in (8000, 8001)
        ]

    assert (own.status, own.headers["spillgate-refused"], own.headers["spillgate-attempt-id"]) == (
        503,
        "overload",
        "a1",
    )
    assert other.status == 503 and not [name for name in other.headers if name.startswith("spillgate")]


@networked
async def test_a_full_proxy_refuses_at_the_door_and_still_passes_health_checks(net):
    net.serve(9000, service := Service(seconds=5))
    shedder = await net.proxy(9000, limit=1, max_wait=0)
    first = net.start()
    await settle()

    refusals = [await net.call("POST", data=b"x") for _ in range(5)]

    assert {each.headers["spillgate-refused"] for each in refusals} == {"overload"}
    assert refusals[-1].headers.keys() == refusals[0].headers.keys() and shedder.snapshot().refused == 5
    assert (await net.call(path="/healthz")).status == (await first).status == 200 and len(service.seen) == 2


async def chat(scope, receive, send):
    await receive()
    if scope["path"] == "/moved":
        await send({"type": "websocket.http.response.start", "status": 302, "headers": [(b"location", b"/")]})
        return await send({"type": "websocket.http.response.body", "body": b"moved"})
    headers = [
        (b"x-seen", scope["raw_path"] + b"?" + scope["query_string"] + dict(scope["headers"])[b"cookie"])
    ]
    await send({"type": "websocket.accept", "subprotocol": scope["subprotocols"][-1], "headers": headers})
    while (message := await receive())["type"] == "websocket.receive":
        if message.get("text") == "bye":
            return await send({"type": "websocket.close", "code": 4001, "reason": "enough"})
        await send({**message, "type": "websocket.send"})
    chat.closed = message["code"], message.get("reason")
    return None


def open_chat(net, path="/chat?room=1"):
    return net.session.ws_connect(
        f"http://127.0.0.1:8000{path}", protocols=["v1", "v2"], headers={"cookie": "c"}
    )


@pytest.mark.parametrize("closer", ["caller", "upstream", "crash"])
@networked
async def test_a_websocket_passes_with_its_handshake_and_its_close(net, closer):
    net.serve(9000, without_card(chat))
    shedder = await net.proxy(9001, 9000, timeout=5)

    async with open_chat(net) as link:
        assert (link.protocol, link._response.headers["x-seen"]) == ("v2", "/chat?room=1c")
        await asyncio.sleep(15)
        await link.send_str("é")
        await link.send_bytes(bytes(300_000))
        assert [await link.receive_str(), await link.receive_bytes()] == ["é", bytes(300_000)]
        assert (shedder.snapshot().in_flight, shedder.snapshot().subscriptions) == (0, 1)
        if closer == "caller":
            await link.close(code=4000, message=b"done")
            await settle()
            assert chat.closed == (4000, "done")
        else:
            await link.send_str("bye") if closer == "upstream" else net.kill(9000)
            last = await link.receive()
            assert (last.data, last.extra) == ((4001, "enough") if closer == "upstream" else (1011, ""))
    await asyncio.sleep(0.1)
    assert is_idle(shedder)


@pytest.mark.parametrize(("port", "status"), [(9000, 302), (9001, 502)])
@networked
async def test_a_websocket_that_is_not_accepted_gets_the_reason(net, port, status):
    net.serve(9000, without_card(chat))
    await net.proxy(port)
    upgrade = b"connection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n"
    key = b"sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"

    received = await net.exchange(b"GET /moved HTTP/1.1\r\nhost: a\r\n%s%s\r\n" % (upgrade, key))

    assert received.startswith(b"HTTP/1.1 %d" % status) and received.endswith(
        b"moved" if port == 9000 else b"}"
    )
