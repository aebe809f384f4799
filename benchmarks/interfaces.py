"""Each interface against its bare form, small and large: python -m benchmarks.interfaces (wrk; Linux)"""

import asyncio
import inspect
import json
import re
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from random import Random
from statistics import median
from tempfile import NamedTemporaryFile
from types import SimpleNamespace

import grpc
import httpx
import requests
import uvloop
from a2a.client import ClientConfig, create_client
from a2a.helpers import new_text_message
from a2a.types import Role, SendMessageRequest
from fastapi import FastAPI

from benchmarks.support.rig import LOAD_CORE, SERVER_CORE, chosen, mark, server, show
from spillgate import Shedder, ShedMiddleware, Tenant
from spillgate.client import a2a as our_a2a
from spillgate.client import grpc as our_grpc
from spillgate.client import httpx as our_httpx
from spillgate.client import requests as our_requests
from spillgate.lab.process import free_port, pinned, serve

ROUNDS, CALLERS = 4, 16
# The characters of the payload, and further headers.
SIZES = {"small": (20, {}), "large": (200_000, {f"X-Extra-{n}": "v" * 40 for n in range(30)})}
METHOD = "/trivial.Trivial/Count"


def rpc(method, params):
    return json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})


def tool_call(text):
    return rpc("tools/call", {"name": "count", "arguments": {"text": text}})


def message(text):
    return rpc("SendMessage", {"message": {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": text}]}})


def post_with_wrk(path, wrap, headers, service, size):
    length, extra = SIZES[size]
    headers = {"Content-Type": "application/json", **headers, **extra}
    with NamedTemporaryFile("w") as script, pinned(LOAD_CORE):
        script.write(f'wrk.method = "POST"\nwrk.body = [==[{wrap("x" * length)}]==]\n')
        script.writelines(f'wrk.headers["{name}"] = "{value}"\n' for name, value in headers.items())
        script.flush()
        command = ["wrk", "-t1", f"-c{CALLERS}", "-d1s", "-s", script.name, service.url + path]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in output, output
    return int(re.search(r"(\d+) requests in", output)[1])


def call_grpc(service, size):
    length, extra = SIZES[size]
    payload, metadata = b"x" * length, tuple((name.lower(), value) for name, value in extra.items())

    async def keep_calling(call, until):
        made = 0
        while time.monotonic() < until:
            await call(payload, metadata=metadata)
            made += 1
        return made

    async def main():
        async with grpc.aio.insecure_channel(service.target) as channel:
            call, until = channel.unary_unary(METHOD), time.monotonic() + 1
            return sum(await asyncio.gather(*(keep_calling(call, until) for _ in range(CALLERS))))

    with pinned(LOAD_CORE):
        return uvloop.run(main())


def on_uvicorn(factory, guarded):
    return server(f"benchmarks.apps.trivial:{factory}", "--factory", env={"GUARDED": "1" * guarded})


def on_gunicorn(guarded):
    worker = "spillgate.server.gunicorn.Worker" if guarded else "gthread"
    command = [sys.executable, "-m", "gunicorn", "-b", "127.0.0.1:{port}", "-k", worker, "--threads", "16"]
    return serve([*command, "benchmarks.apps.trivial:flask_app()"], core=SERVER_CORE)


@contextmanager
def on_grpc(kind, guarded):
    command = [sys.executable, "-m", "benchmarks.apps.trivial", kind, str(port := free_port()), "{port}"]
    with serve(command, env={"GUARDED": "1" * guarded}, core=SERVER_CORE) as service:
        yield SimpleNamespace(pid=service.pid, target=f"127.0.0.1:{port}")


CLAIMS = {"Spillgate-Criticality": "critical", "Spillgate-Timeout-Ms": "5000", "Spillgate-Attempt": "1"}
SERVERS = {
    "ASGI": (partial(on_uvicorn, "fastapi_app"), partial(post_with_wrk, "/", str, {})),
    "with tier and deadline": (partial(on_uvicorn, "trusting_app"), partial(post_with_wrk, "/", str, CLAIMS)),
    "with tenants": (
        partial(on_uvicorn, "tenanted_app"),
        partial(post_with_wrk, "/", str, {"X-Tenant": "a"}),
    ),
    "WSGI": (on_gunicorn, partial(post_with_wrk, "/", str, {})),
    "gRPC aio": (partial(on_grpc, "aio"), call_grpc),
    "gRPC threaded": (partial(on_grpc, "threaded"), call_grpc),
    "MCP": (
        partial(on_uvicorn, "mcp_app"),
        partial(post_with_wrk, "/mcp", tool_call, {"Accept": "application/json, text/event-stream"}),
    ),
    "A2A": (partial(on_uvicorn, "a2a_app"), partial(post_with_wrk, "/", message, {"A2A-Version": "1.0"})),
}


def cpu_seconds(pid):
    """Of all of its threads, and of its children."""
    threads = list(Path(f"/proc/{pid}/task").iterdir())
    own = sum(int((each / "schedstat").read_text().split()[0]) for each in threads) / 1e9
    return own + sum(
        cpu_seconds(child) for each in threads for child in (each / "children").read_text().split()
    )


def figure(times):
    """From pairs of a bare time and ours."""
    bare, added = median(each for each, _ in times), median(ours - each for each, ours in times)
    return (
        f"{added * 1e6:+.0f} µs on {bare * 1e6:,.0f}: {median(ours / each for each, ours in times) - 1:+.1%}"
    )


def servers(names=SERVERS):
    """The server's CPU time for a call."""

    def cost(drive, service, size):
        before = cpu_seconds(service.pid)
        calls = drive(service, size)
        return (cpu_seconds(service.pid) - before) / calls

    for name in names:
        start, drive = SERVERS[name]
        with start(False) as bare, start(True) as ours:
            runs = {
                size: [(cost(drive, bare, size), cost(drive, ours, size)) for _ in range(ROUNDS + 1)]
                for size in SIZES
            }
        yield name, *(figure(runs[size][1:]) for size in SIZES)


async def alternate(bare, ours, calls=15, rounds=60):
    """Pairs of times for one call. Each goes first in half of the rounds."""
    times = {bare: [], ours: []}
    for turn in range(rounds):
        for call in (bare, ours) if turn % 2 else (ours, bare):
            began = time.perf_counter()
            for _ in range(calls):
                if inspect.isawaitable(result := call()):
                    await result
            times[call].append((time.perf_counter() - began) / calls)
    return list(zip(times[bare], times[ours], strict=True))


async def _clients(web, agent, target):
    async def ask(client, text):
        async for _ in client.send_message(
            SendMessageRequest(message=new_text_message(text, role=Role.ROLE_USER))
        ):
            pass

    channel = grpc.insecure_channel(target)
    pairs = {
        "httpx, async": (httpx.AsyncClient(verify=False), our_httpx.AsyncClient(verify=False)),
        "httpx": (httpx.Client(verify=False), our_httpx.Client(verify=False)),
        "requests": (requests.Session(), our_requests.Session()),
        "gRPC aio": (
            grpc.aio.insecure_channel(target),
            grpc.aio.insecure_channel(target, interceptors=our_grpc.aio_interceptors("trivial")),
        ),
        "gRPC": (channel, our_grpc.guard_channel(channel, "trivial")),
        "A2A": (await create_client(agent, ClientConfig()), await our_a2a.connect(agent)),
    }

    def call_with(name, client, length, headers):
        if name == "A2A":
            return partial(ask, client, "x" * length)
        if name.startswith("gRPC"):
            metadata = tuple((key.lower(), value) for key, value in headers.items())
            return partial(client.unary_unary(METHOD), b"x" * length, metadata=metadata)
        body = {"data" if name == "requests" else "content": b"x" * length}
        return partial(client.post, web, headers=headers, **body)

    rows = []
    for name, pair in pairs.items():
        sizes = [[call_with(name, each, *size) for each in pair] for size in SIZES.values()]
        rows.append((name, *[figure(await alternate(*calls, rounds=40)) for calls in sizes]))
    return rows


def clients():
    """The time of a POST or its like, one after another."""
    with ExitStack() as stack:
        web, agent = (stack.enter_context(on_uvicorn(each, False)).url for each in ("fastapi_app", "a2a_app"))
        target = stack.enter_context(on_grpc("aio", False)).target
        with pinned(LOAD_CORE):
            return uvloop.run(_clients(web, agent, target))


def blocks():
    """`admit()` around nothing, against a semaphore."""
    shedder, slots, thread_slots = Shedder(), asyncio.Semaphore(10), threading.Semaphore(10)
    many = {"route": "reindex", "criticality": "sheddable", "tenant": "acme", "job": "j1", "time_left": 30}

    async def enter(make):
        async with make():
            pass

    def enter_blocking(make):
        with make():
            pass

    def on_a_thread(*calls):
        alternating = alternate(*calls, calls=500)
        try:
            alternating.send(None)
        except StopIteration as done:
            return done.value

    guards = [shedder.admit, partial(Shedder().admit, **many)]
    timed = [
        uvloop.run(alternate(partial(enter, lambda: slots), partial(enter, each), 500)) for each in guards
    ]
    yield "async with", *map(figure, timed)
    timed = [
        on_a_thread(partial(enter_blocking, lambda: thread_slots), partial(enter_blocking, each))
        for each in guards
    ]
    yield "with", *map(figure, timed)


def tokens():
    """Reading a model's answer in the process, with a quota of tokens against none: 20 words, and 5,000."""
    usage = {"prompt_tokens": 30, "completion_tokens": 12, "total_tokens": 42}

    def answer(streamed, words):
        if not streamed:
            return "application/json", [json.dumps({"text": "a word " * words, "usage": usage}).encode()]
        events = [{"choices": [{"delta": {"content": "word "}}], "usage": None}] * words + [{"usage": usage}]
        return "text/event-stream", [b"data: %s\n\n" % json.dumps(each).encode() for each in events]

    def reader(resource, kind, pieces):
        async def body():
            for piece in pieces:
                yield piece

        model = httpx.MockTransport(
            lambda _: httpx.Response(200, headers={"content-type": kind}, content=body())
        )
        http = our_httpx.AsyncClient(transport=model)
        shedder = Shedder(tenants={"*": Tenant(quotas={resource: 1e12})})

        async def read():
            async with shedder.admit(), http.stream("POST", "http://model") as response:
                async for _ in response.aiter_lines():
                    pass

        return read

    for name, streamed in (("whole", False), ("streamed", True)):
        pairs = (
            [reader(each, *answer(streamed, words)) for each in ("other", "tokens")] for words in (20, 5000)
        )
        yield name, *(figure(uvloop.run(alternate(*pair, 20))) for pair in pairs)


def routes():
    """A FastAPI app called in the process: with one plain route, and with 300 that have ids."""

    async def view():
        return None

    async def nothing(message=None):
        return None

    def caller(templates, guarded):
        app, random = FastAPI(), Random(0)
        for template in templates:
            app.get(template)(view)
        if guarded:
            app.add_middleware(ShedMiddleware)

        def call():
            path = random.choice(templates).replace("{id}", str(random.randrange(10**9)))
            scope = {"type": "http", "method": "GET", "path": path, "query_string": b"", "headers": []}
            return app(scope, nothing, nothing)

        return call

    async def added(templates):
        bare, ours = caller(templates, False), caller(templates, True)

        async def in_turns(call):
            for _ in range(20):
                await call()
            await asyncio.sleep(0)

        for _ in range(10 * len(templates)):  # until each route has a baseline
            await in_turns(ours)
            await in_turns(bare)
        return [
            (each / 20, more / 20)
            for each, more in await alternate(partial(in_turns, bare), partial(in_turns, ours), 25, 30)
        ]

    plain = uvloop.run(added(["/plain"]))
    many = uvloop.run(
        added([f"/api/things{n // 3}/{{id}}{['', '/parts', '/owner'][n % 3]}" for n in range(300)])
    )
    ratio = median(ours - bare for bare, ours in many) / median(ours - bare for bare, ours in plain)
    yield "added time", figure(plain), figure(many)
    yield "against the plain route's", "", mark(f"{ratio:.2f}x", ratio <= 1.5)


def main():
    for part in chosen(__doc__, servers, clients, blocks, tokens, routes):
        show(part.__doc__, ["", *SIZES], list(part()))


if __name__ == "__main__":
    main()
