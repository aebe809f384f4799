"""Which upstream gets a call: by what it serves, by what it holds, and by what callers get from it."""

import asyncio
import json
from collections import Counter
from random import Random

import pytest
from starlette.requests import Request
from starlette.responses import JSONResponse, Response

from benchmarks.proxy import replicas
from spillgate.backoff.balance import Backend, Balancer, Need
from tests.support.network import Service, is_the_proxys_own, networked, without_card
from tests.support.virtual import now

CHAT, URL = "/v1/chat/completions", "http://127.0.0.1:8000"


def serve(net, port, handle):
    """`handle` takes a Starlette request. Returns the paths of the callers' requests."""
    seen = []

    async def app(scope, receive, send):
        request = Request(scope, receive)
        if not is_the_proxys_own(scope):
            seen.append(scope["path"])
        await request.body()
        await (await handle(request) or Response(status_code=404))(scope, receive, send)

    net.serve(port, app)
    return seen


def serve_models(net, port, *models, lists=True, slots=100, seconds=0.0):
    batch = asyncio.Semaphore(slots)

    async def handle(request):
        if request.url.path == "/v1/models":
            is_known = lists or "authorization" in request.headers
            return JSONResponse({"data": [{"id": each} for each in models]}, 200 if is_known else 401)
        if request.url.path == "/api/tags":
            return JSONResponse({"models": [{"name": each} for each in models]})
        asked = (await request.json())["model"] if request.method == "POST" else request.url.path[11:]
        if asked in models or f"{asked}:latest" in models:
            async with batch:
                return await asyncio.sleep(seconds, JSONResponse({"port": port}))
        return None

    return serve(net, port, handle)


def ask(net, model, path=CHAT):
    return net.start("POST", path, json={"model": model, "messages": [{"role": "user", "content": "Hi"}]})


@pytest.mark.parametrize("lists", [True, False], ids=["listed", "listed only for a key"])
@pytest.mark.parametrize("path", [CHAT, "/api/chat", "/v1/embeddings", "/api/show"])
@networked
async def test_a_call_goes_where_its_model_is(net, lists, path):
    seen = [serve_models(net, 9000, "a:latest", lists=lists), serve_models(net, 9001, "b", lists=lists)]
    await net.proxy(9000, 9001)
    await ask(net, "b")

    answers = [await ask(net, model, path) for model in "aabbabab"]

    assert [each.json()["port"] - 9000 for each in answers] == [0, 0, 1, 1, 0, 1, 0, 1]
    assert sum(map(len, seen)) <= 9 + 2 * (not lists)
    assert [(await ask(net, "c")).status, (await net.call(path="/v1/models/b")).status] == [404, 200]


@pytest.mark.parametrize(
    ("path", "field", "key"), [("/v1/models", "data", "id"), ("/api/tags", "models", "name")]
)
@networked
async def test_a_listing_covers_all_that_are_up_and_names_each_model_once(net, path, field, key):
    for port, models in ((9000, "ab"), (9001, "bc")):
        serve_models(net, port, *models, lists=False)
    net.serve(9003, without_card(replicas.hangs))
    await net.proxy(9000, 9001, 9002, 9003)

    listing = await net.call(path=path, headers={"authorization": "Bearer k"})

    assert sorted(each[key] for each in listing.json()[field]) == ["a", "b", "c"] and now() < 4


@networked
async def test_a_model_that_is_loaded_later_is_found(net):
    serve_models(net, 9000, "a"), serve_models(net, 9001, "b")
    await net.proxy(9000, 9001)
    await ask(net, "a")
    net.kill(9001)
    serve_models(net, 9001, "a", "c")
    await asyncio.sleep(6)

    assert {each.json()["port"] for each in await asyncio.gather(*(ask(net, "a") for _ in range(20)))} == {
        9000,
        9001,
    }


@pytest.mark.parametrize("limit", [None, 6])
@networked
async def test_a_flooded_model_gets_no_call_for_another_servers_refused(net, limit):
    serve_models(net, 9000, "a", slots=4, seconds=0.5), serve_models(net, 9001, "b", seconds=0.5)
    await net.proxy(9000, 9001, limit=limit)
    calls = {"a": [], "b": []}

    for number in range(400):
        calls[model := "b" if number % 8 == 0 else "a"].append(ask(net, model))
        await asyncio.sleep(1 / 30)

    flooded, other = [Counter(each.status for each in await asyncio.gather(*own)) for own in calls.values()]
    assert flooded[503] > 100 and other == {200: 50}


@pytest.mark.parametrize("load", [0.8, 2])
@networked
async def test_conversations_keep_their_prefix_cache_and_the_servers_share_the_work(net, load):
    models = [replicas.CachingModel() for _ in range(3)]
    for port, model in enumerate(models, 9000):
        net.serve(port, model)
    await net.proxy(9000, 9001, 9002)

    goodput = await replicas.chat(net.session, URL, 3, load, 24, seed=1)

    assert replicas.hits(models) > 0.75 and replicas.busiest(models) < 1.3 and goodput > 0.6


@networked
async def test_a_prompt_that_all_calls_share_does_not_send_them_to_one_server(net):
    seen = [serve_models(net, port, "a") for port in (9000, 9001, 9002)]
    await net.proxy(9000, 9001, 9002)

    for number in range(90):
        await net.call("POST", CHAT, json={"model": "a", "prompt": "Be brief. " * 200 + str(number)})

    assert max(map(len, seen)) <= 45


HANDED_OUT = {
    "a response": (
        "/v1/responses",
        {"id": "resp_N"},
        "POST /v1/responses",
        {"previous_response_id": "resp_N"},
    ),
    "a stored response": ("/v1/responses", {"id": "resp_N"}, "GET /v1/responses/resp_N", None),
    "a file": ("/v1/files", {"id": "file-N"}, "POST /v1/batches", {"input_file_id": "file-N"}),
    "any id": ("/jobs", {"job_id": "j-N"}, "GET /jobs/j-N/log", None),
    "an MCP task": ("/mcp", {"result": {"taskId": "tN"}}, "POST /mcp", {"params": {"taskId": "tN"}}),
    "an elicitation": (
        "/mcp",
        {"result": {"requestState": "N=/"}},
        "POST /mcp",
        {"params": {"requestState": "N=/"}},
    ),
}


@pytest.mark.parametrize("is_streamed", [False, True])
@pytest.mark.parametrize("kind", HANDED_OUT)
@networked
async def test_a_name_goes_back_to_the_upstream_that_handed_it_out(net, kind, is_streamed):
    path, answer, later, body = HANDED_OUT[kind]

    def named(value, port):
        return json.dumps(value).replace("N", str(port))

    seen = []
    for port in (9000, 9001, 9002):

        async def handle(request, port=port):
            if is_streamed:
                return replicas.one_event(f"data: {named(answer, port)}\n\n")
            return Response(named(answer, port), headers={"content-type": "application/json"})

        seen.append(serve(net, port, handle))
    await net.proxy(9000, 9001, 9002)
    for _ in range(3):
        await net.call("POST", path, json={})

    for _ in range(5):
        method, target = later.replace("_N", "_9001").replace("-N", "-9001").split()
        await net.call(method, target, json=json.loads(named(body, 9001)))

    assert [len(each) for each in seen] == [1, 6, 1]


@pytest.mark.parametrize("name", ["resp_1", "task"])
@networked
async def test_a_name_that_this_process_has_not_seen_is_sought(net, name):
    async def denies(request):
        return JSONResponse({"error": {"code": -32602}}, 200 if name == "task" else 404)

    serve(net, 9000, denies), serve(net, 9001, denies)
    serve(net, 9002, lambda request: asyncio.sleep(0, JSONResponse({"result": {}})))
    await net.proxy(9000, 9001, 9002)
    call = {"jsonrpc": "2.0", "id": 1, "method": "tasks/get", "params": {"taskId": "t1"}}

    for _ in range(3):
        answer = await (
            net.call("POST", "/mcp", json=call) if name == "task" else net.call(path="/v1/responses/resp_1")
        )
        assert answer.json() == {"result": {}}


@pytest.mark.parametrize("prefix", ["", "/app"])
@networked
async def test_a_session_of_mcps_older_transport_stays_with_its_server(net, prefix):
    for port in (9000, 9001):

        async def handle(request, port=port):
            if request.url.path == prefix + "/sse":
                event = f"event: endpoint\r\ndata: {prefix}/messages/?sessionId={port}\r\n\r\n"
                return replicas.one_event(event)
            is_known = (request.url.path, request.url.query) == (f"{prefix}/messages/", f"sessionId={port}")
            return Response(status_code=202 if is_known else 400)

        serve(net, port, handle)
    await net.proxy(*(f"127.0.0.1:{port}{prefix}" for port in (9000, 9001)))
    link = (await net.call(path="/sse")).body.split()[-1].decode()

    assert [(await net.call("POST", link, json={})).status for _ in range(4)] == [202] * 4


@pytest.mark.parametrize("trouble", ["dies", "never accepts", *replicas.TROUBLES])
@networked
async def test_one_of_four_in_trouble_costs_few_calls_and_is_used_again_when_well(net, trouble):
    services, fates = [Service(name, 0.1) for name in "abcd"], []
    for port, service in enumerate(services, 9000):
        net.serve(port, service)
    await net.proxy(9000, 9001, 9002, 9003)

    async def call(number):
        if number == 50:
            net.kill(9000)
            net.black_holes |= {9000} if trouble == "never accepts" else set()
            trouble in replicas.TROUBLES and net.serve(9000, replicas.TROUBLES[trouble])
        done, _ = await asyncio.wait([answer := net.start("POST", data=b"%d" % number)], timeout=2)
        fates.append(bool(done) and answer.result().body == b"%d" % number)
        answer.cancel()

    await replicas.offer(call, [(30, 25)], seed=1)
    assert sum(fates[50:]) >= 0.99 * len(fates[50:])
    assert max(Counter(each.body for service in services for each in service.seen).values()) == 1

    net.kill(9000)
    net.black_holes.clear()
    net.serve(9000, back := Service("back", 0.1))
    await asyncio.sleep(35)
    await asyncio.gather(*(net.start("POST") for _ in range(12)))
    assert 1 <= len(back.seen) <= (3 if trouble in ("dies", "never accepts") else 2)
    for _ in range(6):
        await asyncio.gather(*(net.start("POST") for _ in range(12)))
    assert len(back.seen) >= 16


def judged(failing, results=20_000, unsure=0):
    """How often each server is put out, when each fails this share of its calls."""
    random, balancer, outs = Random(1), Balancer(), Counter()
    balancer.take([Backend(str(number)) for number in range(4)])
    for at in range(results):
        server = balancer.order(Need(), at)[0]
        balancer.judge(server, random.random() < failing(at, int(server.name)), Need(), at)
        if server.is_out:
            outs[int(server.name)] += at >= unsure
            server.bring_back()
            server.doubt = 0.0
    return outs


@pytest.mark.parametrize(
    "failing",
    [lambda at, _: 0.02, lambda at, _: 0.3, lambda at, _: 0.9, lambda at, _: at // 1000 % 2],
    ids=["few", "many", "most", "all at once"],
)
def test_servers_that_fail_alike_are_not_put_out(failing):
    assert judged(failing, unsure=1000).total() <= 1  # at first, a peer may only have been lucky


@pytest.mark.parametrize(("usual", "own"), [(0, 0.2), (0.3, 0.8)])
def test_a_server_that_fails_far_more_than_the_others_is_put_out(usual, own):
    assert set(judged(lambda at, number: own if number < 2 else usual, 2000)) == {0, 1}


def answering(status, body=None, seconds=0.0):
    return lambda request: asyncio.sleep(seconds, JSONResponse(body or {}, status))


@networked
async def test_one_that_fails_is_put_out_although_each_call_names_a_new_session(net):
    sick = serve(net, 9000, answering(401))
    serve(net, 9001, answering(200))
    await net.proxy(9000, 9001)

    for number in range(40):
        await net.call("POST", "/chat", json={"session_id": f"session {number}"})

    assert len(sick) <= 4


@networked
async def test_one_callers_bad_prompt_puts_no_upstream_out(net, caplog):
    async def handle(request):
        return JSONResponse({}, 400 if b"long" in await request.body() else 200)

    for port in (9000, 9001, 9002):
        serve(net, port, handle)
    await net.proxy(9000, 9001, 9002)

    for number, text in enumerate(["short"] * 9 + ["long" * 100] * 9):
        call = {"model": "m", "messages": [{"role": "user", "content": text + "?" * number * (number < 9)}]}
        await net.call("POST", CHAT, json=call)

    assert "fails far more" not in caplog.text


@networked
async def test_a_plain_post_that_gets_a_404_is_not_run_again(net):
    seen = [serve(net, port, answering(404)) for port in (9000, 9001, 9002)]
    await net.proxy(9000, 9001, 9002)

    answer = await net.call("POST", "/orders", json={"session_id": "abc123"})

    assert (answer.status, sum(map(len, seen))) == (404, 1)


@pytest.mark.parametrize(("down_for", "status"), [(1, 200), (100, 404)])
@networked
async def test_a_call_waits_for_the_upstream_that_has_its_state(net, down_for, status):
    serve(net, 9000, answering(404))
    serve(net, 9001, holder := answering(200, {"id": "resp_1"}))
    await net.proxy(9000, 9001)
    await net.call("POST", "/v1/responses", json={"model": "m"})
    net.kill(9001)
    asyncio.get_running_loop().call_later(down_for, serve, net, 9001, holder)

    answer = await net.call("POST", "/v1/responses", json={"previous_response_id": "resp_1"})

    assert answer.status == status


@networked
async def test_a_server_that_lacks_one_endpoint_still_gets_the_models_other_calls(net):
    async def only_chat(request):
        return JSONResponse({}) if request.url.path == CHAT else None

    older = serve(net, 9000, only_chat)
    serve(net, 9001, answering(200))
    await net.proxy(9000, 9001)

    for number, path in enumerate(["/v1/responses"] * 2 + [CHAT] * 10):
        await net.call("POST", path, json={"model": "m", "user": number})

    assert older.count(CHAT) == 5


@networked
async def test_an_mcp_session_is_sought_past_servers_that_answer_400(net):
    for port in (9000, 9001):
        serve(net, port, answering(400, {"error": {"message": "No valid session ID provided"}}))
    serve(net, 9002, answering(200, {"result": {}}))
    await net.proxy(9000, 9001, 9002)

    for number in range(3):
        assert (
            await net.call("POST", "/mcp", json={}, headers={"mcp-session-id": f"s{number}"})
        ).status == 200


@networked
async def test_a_listing_is_refused_and_not_given_in_part_while_an_upstream_is_busy(net):
    serve_models(net, 9000, "a")
    serve(net, 9001, answering(503))
    await net.proxy(9000, 9001)

    assert (await net.call(path="/v1/models")).status == 503


@networked
async def test_calls_that_come_together_are_spread_although_their_bodies_lag(net):
    async def lagging():
        yield b"{"
        await asyncio.sleep(0.01)
        yield b"}"

    seen = [serve(net, port, answering(200, seconds=1)) for port in (9000, 9001)]
    await net.proxy(9000, 9001)

    first = net.start("POST")
    await asyncio.sleep(0.5)
    await asyncio.gather(
        first, *(net.start("POST", data=lagging(), headers={"content-length": "2"}) for _ in range(9))
    )

    assert [len(each) for each in seen] == [5, 5]
