"""The door answers and counts as the middleware does, only sooner."""

import asyncio
import importlib
import re
from dataclasses import replace
from random import Random

import pytest
import uvicorn
from fastapi import FastAPI
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

import spillgate.server.uvicorn
from spillgate import Rule, Shedder, ShedMiddleware, Tenant
from spillgate.server.asgi.pages import Pages
from spillgate.server.uvicorn import Door
from spillgate.server.uvicorn.protocol import LINGER, MOST_DISCARDED
from spillgate.system import chance
from tests.support.asgi import Service, guarded, load, read_body, reply
from tests.support.virtual import burn, now, settle, virtual
from tests.support.wires import Site, request

RULES = {"/batch/*": "sheddable", "/reports/*": Rule(lane="reports"), "/free/*": Rule(exempt=True)}
TENANTS = {"*": Tenant(), "small": Tenant(quotas={"requests": 5})}
SETUPS = {
    "no queue": ({"limit": 2, "max_wait": 0}, {"rules": RULES, "status": 429}),
    "a short queue": ({"limit": 2, "max_queue": 3}, {"rules": RULES, "trust": True}),
    "tenants": ({"limit": 3, "max_queue": 4, "tenants": TENANTS}, {"tenant": "header:X-Tenant"}),
    "trust by address": (
        {"limit": 2, "max_queue": 3},
        {"trust": lambda scope: scope["client"][0] == "10.0.0.1"},
    ),
}


async def sleeper(scope, receive, send):
    body = await read_body(receive)
    await asyncio.sleep(0.1)
    await reply(send, body, headers=[(b"content-length", b"%d" % len(body))])


def site_for(setup, shape, http):
    shedder = Shedder(clock=now, **SETUPS[setup][0])
    options = {"shedder": shedder, **SETUPS[setup][1]}
    if shape == "wrapped":
        return Site(ShedMiddleware(sleeper, **options), http, root_path="/shop"), shedder
    app = FastAPI()
    app.mount("/", sleeper)
    app.add_middleware(ShedMiddleware, **options)
    app.add_middleware(CORSMiddleware, allow_origins=["https://app.example"])
    return Site(app, http), shedder


def any_request(random):
    headers = {
        "Spillgate-Criticality": random.choice(["sheddable", "critical_plus", "nonsense"]),
        "Spillgate-Timeout-Ms": random.choice(["0", "150", "5000"]),
        "Spillgate-Attempt-Id": f"a{random.randrange(99)}",
        "X-Forwarded-For": "10.0.0.1",
        "Origin": "https://app.example",
        "Connection": "close",
    }
    headers = {name: value for name, value in headers.items() if random.random() < 0.15}
    headers["X-Tenant"] = random.choice(["small", "small", "large"])
    path = random.choice(["/work", "/work?q=1", "/b%61tch/1", "/reports/2", "/free/3", "/healthz"])
    method = random.choice(["GET", "GET", "HEAD", "POST"])
    body = b"x" * random.choice([0, 10, 5000]) if method == "POST" else b""
    if body and random.random() < 0.2:
        headers["Expect"] = "100-continue"
    return request(path, method, headers, body)


async def play(site, shedder, seed):
    random, wires = Random(seed), []
    chance._generator.seed(seed)
    for step in range(400):
        idle = [
            each for each in wires if each.done() and not each.closed and b"n: close" not in each.received
        ]
        wire = random.choice(idle) if idle and random.random() < 0.8 else site.connect()
        wires += [] if wire in wires else [wire]
        data = any_request(random)
        data += any_request(random) if random.random() < 0.05 and b"close" not in data else b""
        wire.asked = getattr(wire, "asked", 0) + data.count(b" HTTP/1.1\r\n")
        wire.done = lambda wire=wire: sum(status >= 200 for status in wire.statuses) == wire.asked
        cut = random.randrange(len(data))
        await wire.send(data[:cut])
        await wire.send(data[cut:])
        if random.random() < 0.03:
            wire.close()
        if step == 380:
            shedder.drain()
        await asyncio.sleep(random.choice([0.001, 0.004, 0.02]))
    await asyncio.sleep(3)
    return wires


@pytest.mark.parametrize("shape", ["wrapped", "fastapi"])
@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("seed", range(2))
def test_random_requests_get_the_same_bytes_and_counts_both_ways(setup, shape, seed):
    results, tasks = {}, {}

    @virtual
    async def run(http):
        site, shedder = site_for(setup, shape, http)
        wires = await play(site, shedder, seed)
        snapshot = replace(shedder.snapshot(), limit_changes=())
        results[http], tasks[http] = ([each.received for each in wires], snapshot), site.tasks.made

    run("httptools")
    run(Door)

    for ours, theirs in zip(results[Door][0], results["httptools"][0], strict=True):
        assert ours.split(b"\r\n") == theirs.split(b"\r\n")
    assert results[Door][1] == results["httptools"][1]
    assert results[Door][1].in_flight == results[Door][1].queued == 0
    assert tasks["httptools"] - tasks[Door] > 20


async def refusing(app=None, **options):
    """A site whose one slot is taken, and that has begun to refuse."""
    site = Site(app or guarded(max_wait=0), Door, **options)
    await site.get("/hold")
    await site.get("/")
    await site.connect().send(request(method="POST"))
    return site


@virtual
async def test_a_refusal_makes_no_task_and_counts_as_a_request_for_uvicorn():
    site = await refusing()

    wire = await site.get("/", Spillgate_Attempt_Id="abc")

    assert (wire.statuses, site.tasks.made, site.state.total_requests) == ([503], 3, 3)
    assert re.search(rb"retry-after-ms: \d+\r\n(.*\r\n)*spillgate-attempt-id: abc\r\n", wire.received)


@virtual
async def test_a_refused_body_is_never_read_as_a_request():
    app = guarded(max_wait=0)
    site = await refusing(app)
    data = request("/", "POST", body=request("/smuggled"))
    wire = await site.connect().send(data[:-20])

    app.app.finish.set()
    await settle()
    await wire.send(data[-20:] + request("/next"))

    assert (wire.statuses, app.app.started) == ([503, 200], ["/hold", "/next"])


@pytest.mark.parametrize("framing", ["Content-Length: 999999999", "Transfer-Encoding: chunked"])
@virtual
async def test_a_body_past_the_bound_ends_the_connection(framing):
    site = await refusing()
    wire = await site.connect().send(b"POST / HTTP/1.1\r\nHost: x\r\n%s\r\n\r\n" % framing.encode())

    sent = 0
    while not wire.paused and sent < 10 * MOST_DISCARDED:
        await wire.send(b"10000\r\n" + b"x" * 0x10000 + b"\r\n")
        sent += 0x10000
    assert not wire.closed  # or the refusal could be lost in a reset
    await asyncio.sleep(2 * LINGER)

    assert wire.statuses == [503] and wire.closed and sent <= MOST_DISCARDED + 0x10000


@virtual
async def test_an_idle_connection_is_closed_in_uvicorns_time_and_a_working_one_is_not():
    app = guarded(max_wait=0)
    site = await refusing(app, timeout_keep_alive=5)
    idle, again, working = [await site.get() for _ in range(3)]

    await asyncio.sleep(3)
    await again.send(request())
    app.shedder.update(limit=2)
    await working.send(request("/hold"))
    await asyncio.sleep(3)
    assert (idle.closed, again.closed) == (True, False)
    await asyncio.sleep(3)

    assert (again.closed, working.closed) == (True, False)


@pytest.mark.parametrize("asking", [{"version": "1.0"}, {"headers": {"Connection": "close"}}])
@virtual
async def test_a_connection_that_is_not_kept_closes_once_its_body_has_had_time_to_arrive(asking):
    site = await refusing()

    plain = await site.connect().send(request(**asking))
    posting = await site.connect().send(request(method="POST", body=b"x" * 100, **asking)[:-50])
    assert (plain.closed, posting.closed) == (True, False)
    await asyncio.sleep(2 * LINGER)

    assert posting.closed and b"connection: close\r\n" in posting.received


@virtual
async def test_nothing_runs_that_was_sent_behind_a_refusal_which_closes():
    app = guarded(max_wait=0)
    site = await refusing(app)
    app.shedder.drain()

    wire = await site.connect().send(request() + request("/healthz"))

    assert (wire.statuses, wire.closed, app.app.started) == ([503], True, ["/hold"])


@virtual
async def test_a_caller_that_reads_nothing_meets_uvicorns_back_pressure():
    site = await refusing()
    wire = site.connect()
    wire.protocol.pause_writing()

    await wire.send(request() * 50)

    assert wire.statuses == []
    wire.protocol.resume_writing()
    await settle()
    assert wire.statuses == [503] * 50


@virtual
async def test_spillgates_own_pages_are_never_refused():
    site = await refusing(Pages(guarded(max_wait=0), {"/status": Service()}))

    assert (await site.get("/status")).statuses + (await site.get("/")).statuses == [200, 503]


@pytest.mark.parametrize("undoing", [{"mode": "off"}, {"limit": 50}])
@virtual
async def test_a_place_taken_at_the_door_is_given_back_whatever_happens_before_its_task_begins(undoing):
    app = guarded(max_wait=None)
    app.shedder.update(max_queue=1)
    site = Site(app, Door)
    for _ in range(30):
        await site.get("/hold")
    wire, before = site.connect(), site.tasks.made
    await asyncio.sleep(1)

    wire.push(request("/hold", headers={"Spillgate-Criticality": "critical"}))
    assert len(app.offered) == site.tasks.made - before == 1
    app.shedder.update(**undoing)
    app.app.finish.set()
    await settle()

    assert (wire.statuses, load(app), app.offered) == ([200], (0, 0), {})


@virtual
async def test_a_flooded_loop_stays_busy_and_nearly_all_refusals_are_made_at_the_door():
    async def busy(scope, receive, send):
        burn(0.005)
        await reply(send)

    app = guarded(busy, limit=None)
    site, calls = Site(app, Door), []

    def arrive():  # as a poll does: all that have come in, in one turn
        while len(calls) < min(800 * now(), 4000):
            calls.append((len(calls) / 800, wire := site.connect()))
            wire.push(request())
        if len(calls) < 4000:
            asyncio.get_running_loop().call_later(1 / 800, arrive)

    arrive()
    await asyncio.sleep(3)
    made = site.tasks.made
    await asyncio.sleep(3)

    late = calls[2400:]
    served = sum(wire.statuses == [200] for _, wire in late)
    assert served >= 0.95 * 400 and site.tasks.made - made < 1.1 * served
    assert max(wire.answered_at - due for due, wire in late) < 0.1
    assert load(app) == (0, 0)


def compressed():
    return GZipMiddleware(guarded(max_wait=0))


@pytest.mark.parametrize(
    ("make", "options", "reason"),
    [
        (compressed, {}, "GZipMiddleware"),
        (lambda: guarded(max_wait=0, rules=lambda scope: None), {}, "rules"),
        (lambda: guarded(max_wait=0, tenant=lambda scope: "a"), {}, "tenant"),
        (lambda: guarded(max_wait=0, hold=0.01), {}, "hold"),
        (lambda: guarded(max_wait=0), {"limit_concurrency": 99}, "--limit-concurrency"),
    ],
)
@virtual
async def test_it_steps_aside_and_says_why_once(make, options, reason, caplog):
    site = await refusing(make(), **options)

    wire = await site.get()
    await asyncio.sleep(1)

    said = [each for each in caplog.messages if "steps aside" in each]
    assert (wire.statuses, site.tasks.made, len(said)) == ([503], 4, 1) and reason in said[0]


@pytest.mark.parametrize(
    ("name", "changed"), [("on_message_begin", lambda self: None), ("on_url", lambda self, url: 1 / 0)]
)
def test_on_a_uvicorn_whose_insides_differ_it_is_uvicorns_own_class(name, changed, monkeypatch, caplog):
    monkeypatch.setattr(HttpToolsProtocol, name, changed)
    try:
        chosen = importlib.reload(spillgate.server.uvicorn).Door
    finally:
        monkeypatch.undo()
        importlib.reload(spillgate.server.uvicorn)

    assert (
        chosen.__module__.startswith("uvicorn.")
        and f"does not work with uvicorn {uvicorn.__version__}" in caplog.text
    )


@virtual
async def test_a_refused_upload_that_is_still_arriving_is_not_idle():
    site = await refusing(timeout_keep_alive=5)
    wire = await site.connect().send(request(method="POST", body=b"x" * 10)[:-10])

    for _ in range(10):
        await asyncio.sleep(3)
        await wire.send(b"x")

    assert (wire.statuses, wire.closed) == ([503], False)
