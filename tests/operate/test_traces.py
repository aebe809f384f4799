"""What a trace shows, and who is told where a refusal began."""

import asyncio
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import httpx
import pytest
from flask import Flask
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter

from spillgate import Backoff
from spillgate.client.httpx import AsyncClient, Client
from spillgate.lab.process import free_port, serve
from spillgate.server.wsgi import ShedMiddleware as WsgiMiddleware
from spillgate.system import spans
from spillgate.wire.a2a import EXTENSION_URI
from tests.support import sdk
from tests.support.asgi import Call, full, guarded, start
from tests.support.virtual import now, virtual
from tests.support.waiting import eventually

TRACE = "0af7651916cd43dd8448eb211c80319c"
PARENT = {"traceparent": f"00-{TRACE}-b7ad6b7169203331-01"}


@pytest.fixture
def traced(monkeypatch):
    """A tracer, and a function that lists the spans that have ended. The global provider is left alone."""
    provider, exporter = TracerProvider(), InMemorySpanExporter()
    provider.add_span_processor(SimpleSpanProcessor(exporter))
    library = *spans._library()[:2], provider.get_tracer("test")
    monkeypatch.setattr(spans, "_library", lambda: library)
    return library[2], exporter.get_finished_spans


@virtual
async def test_a_requests_own_span_has_its_decision_and_its_time_in_the_queue(traced):
    (tracer, ended), app = traced, await full(max_wait=10)

    with tracer.start_as_current_span("GET /"):
        call = await start(app)
        await asyncio.sleep(2)
        app.app.finish.set()
        await call

    (notes,) = (span.attributes for span in ended())
    assert (notes["spillgate.decision"], notes["spillgate.queue.duration"]) == ("admitted", pytest.approx(2))


@virtual
async def test_a_refusal_in_front_of_the_instrumentation_gets_a_span_in_the_callers_trace(traced):
    app = await full()

    _, call = await Call(app), await Call(app, headers=PARENT)

    (span,) = traced[1]()
    assert f"{span.context.trace_id:032x}" == TRACE
    assert span.attributes["spillgate.refusal.id"] == call.headers["spillgate-refusal-id"]


@virtual
async def test_a_calls_span_has_its_attempts_and_says_when_it_was_not_sent(traced):
    tracer, ended = traced
    transport = httpx.MockTransport(lambda request: httpx.Response(503))
    client = AsyncClient(transport=transport, backoff=Backoff(clock=now))

    with tracer.start_as_current_span("work"):
        for _ in range(200):
            await client.get("http://search:81/")

    first, *later = (span for span in ended() if span.name == "spillgate call")
    assert [each.attributes["http.response.status_code"] for each in first.events] == [503] * 4
    assert first.attributes["http.request.resend_count"] == 3
    assert (first.attributes["server.address"], first.attributes["server.port"]) == ("search", 81)
    assert first.status.status_code is trace.StatusCode.ERROR
    assert any("spillgate.refusal.local" in span.attributes and not span.events for span in later)


@pytest.mark.parametrize(
    ("trust", "headers", "is_told"),
    [(True, {}, True), (False, {}, False), (True, {"spillgate-outsider": "1"}, False)],
)
@virtual
async def test_only_a_trusted_caller_is_told_where_a_refusal_began(trust, headers, is_told):
    def calling(url, inner, **options):
        client = AsyncClient(transport=httpx.ASGITransport(inner), backoff=Backoff(attempts=1, clock=now))

        async def app(scope, receive, send):
            (await client.get(url)).raise_for_status()

        return guarded(app, **options)

    last = await full()
    first = calling("http://middle/", calling("http://last/", last, trust=True), trust=trust)

    call = await Call(first, headers=headers)

    assert (call.status, "spillgate-origin" in call.headers) == (503, is_told)
    if is_told:
        hop, refusal = call.headers["spillgate-origin"].split()
        assert (hop, last.shedder.explain(refusal).in_flight) == ("http://last", 1)


def test_one_trace_of_three_agents_shows_where_the_refusal_began_and_the_wait_at_each(tmp_path):
    ports, file = [free_port() for _ in range(3)], tmp_path / "spans"
    urls = [f"http://127.0.0.1:{port}" for port in ports]

    def agent(number):
        env = {"SPANS": str(file), "URL": urls[number] + "/", "NEXT": urls[(number + 1) % 3]}
        env |= {"SPILLGATE_LIMIT": "1", "SPILLGATE_MAX_WAIT": "0.2"}
        command = [sys.executable, "-m", "uvicorn", "tests.operate.traced_agent:app", "--port", "{port}"]
        return stack.enter_context(
            serve(command, env=env, port=ports[number], ready_path="/.well-known/agent-card.json")
        )

    def send(url, script, headers, at_once=False):
        call = {
            "jsonrpc": "2.0",
            "id": 1,
            "method": "SendMessage",
            "params": sdk.params_of(script, at_once=at_once),
        }
        return httpx.post(
            url, json=call, headers={"a2a-version": "1.0", **headers}, timeout=60, verify=False
        ).json()

    def notes(key):
        found = (json.loads(line) for line in file.read_text().splitlines(keepends=True) if line[-1] == "\n")
        return [
            each["attributes"]
            for each in found
            if TRACE in each["context"]["trace_id"] and key in each["attributes"]
        ]

    with ExitStack() as stack, ThreadPoolExecutor() as threads:
        list(threads.map(agent, range(3)))
        send(urls[2], "60", {}, at_once=True)

        status = send(urls[0], "next", PARENT)["result"]["task"]["status"]

        hop, refusal = status["message"]["metadata"][EXTENSION_URI]["origin"].split()
        eventually(lambda: len(notes("spillgate.decision")) == 4)
    decisions = sorted(
        (each["spillgate.decision"], each["spillgate.queue.duration"] > 0.1)
        for each in notes("spillgate.decision")
    )
    assert decisions == [("admitted", False)] * 2 + [("refused", True)] * 2
    assert hop == urls[2] + "/" and refusal in [
        each["spillgate.refusal.id"] for each in notes("spillgate.refusal.id")
    ]
    assert {each["spillgate.refusal.origin"] for each in notes("spillgate.refusal.origin")} == {
        f"{hop} {refusal}"
    }


@virtual
async def test_an_app_that_relays_an_answer_does_not_pass_its_origin_on():
    async def app(scope, receive, send):
        await send(
            {"type": "http.response.start", "status": 503, "headers": [(b"Spillgate-Origin", b"db 1")]}
        )
        await send({"type": "http.response.body"})

    assert "spillgate-origin" not in {name.lower() for name in (await Call(guarded(app))).headers}


@pytest.mark.parametrize("trust", [True, False])
def test_flask_tells_a_trusted_caller_where_a_refusal_began(trust):
    app, below = Flask(__name__), httpx.MockTransport(lambda request: httpx.Response(503))
    client = Client(transport=below, backoff=Backoff(attempts=1))
    app.get("/")(lambda: client.get("http://search/").raise_for_status())
    app.wsgi_app = WsgiMiddleware(app.wsgi_app, trust=trust)

    assert app.test_client().get("/").headers.get("spillgate-origin") == ("http://search" if trust else None)
