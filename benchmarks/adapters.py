"""gRPC, WSGI and MCP servers under overload, with no settings: python -m benchmarks.adapters

gRPC and MCP are called with their own clients. gunicorn stands behind nginx, and is called by the load
tester.
"""

import argparse
import asyncio
import sys
import time
import warnings
from contextlib import AsyncExitStack, contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import grpc
import mcp
import uvloop
from grpc_health.v1 import health_pb2, health_pb2_grpc

from benchmarks.apps.others import CAPACITY, THREADS
from benchmarks.support.rig import LOAD_CORE, SERVER_CORE, TIMEOUT, mark, offer, server, show, stream
from spillgate.lab.process import free_port, pinned, serve
from spillgate.lab.records import Fate, Record, Run

CALM, SETTLE, FLOOD, AFTER = 8, 4, 12, 4  # seconds
STEPS = (0.7 * CAPACITY, CALM), (4 * CAPACITY, FLOOD), (0.7 * CAPACITY, AFTER)
PROBES = (0, CALM), (10, FLOOD)
SESSIONS = 40  # the MCP client's pool of connections is slow when it is large

NGINX = """daemon off; master_process off; pid nginx.pid; worker_rlimit_nofile 20000;
events { worker_connections 10000; }
http {
  access_log off; client_body_temp_path .; proxy_temp_path .;
  upstream app { server 127.0.0.1:%d max_fails=0; keepalive 64; }
  server {
    listen 127.0.0.1:%d backlog=4096;
    location / { proxy_pass http://app; proxy_http_version 1.1; proxy_set_header Connection ""; }
  }
}"""


async def drive(work, probe, is_refusal):
    """Open-loop calls, recorded as the load tester would."""
    records, began = [], time.monotonic()

    async def one(name, call, at):
        fate = Fate.NO_ANSWER
        try:
            async with asyncio.timeout(TIMEOUT):
                await call()
            fate = Fate.SERVED
        except TimeoutError:
            pass
        except Exception as error:
            fate = Fate.REFUSED if is_refusal(error) else Fate.ERROR
        records.append(Record(name, None, at, time.monotonic() - began - at, fate))

    async def send(name, call, steps):
        async with asyncio.TaskGroup() as calls:
            for at, _ in stream("", *steps, name=name).arrivals(0):
                await asyncio.sleep(began + at - time.monotonic())
                calls.create_task(one(name, call, at))

    await asyncio.gather(send("load", work, STEPS), send("health", probe, PROBES))
    return Run(sorted(records, key=lambda record: record.at), CALM + FLOOD + AFTER)


def run_grpc(kind, env):
    async def calls(port):
        async with grpc.aio.insecure_channel(f"127.0.0.1:{port}") as channel:
            work, health = channel.unary_unary("/pool.Pool/Work"), health_pb2_grpc.HealthStub(channel)
            return await drive(
                lambda: work(b""),
                lambda: health.Check(health_pb2.HealthCheckRequest()),
                lambda error: error.code() is grpc.StatusCode.RESOURCE_EXHAUSTED,
            )

    port = free_port()
    with (
        serve(
            [sys.executable, "-m", "benchmarks.apps.others", kind, str(port), "{port}"],
            env=env,
            core=SERVER_CORE,
        ),
        pinned(LOAD_CORE),
    ):
        return uvloop.run(calls(port))


def run_mcp(_, env):
    async def calls(url):
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(mcp.Client(url)) for _ in range(SESSIONS)]
            pinger, turns = (
                await stack.enter_async_context(mcp.Client(url, mode="legacy")),
                iter(range(10**9)),
            )
            for client in clients:
                await client.list_tools()
            return await drive(
                lambda: clients[next(turns) % SESSIONS].call_tool("hold"),
                pinger.send_ping,
                lambda error: isinstance(error, mcp.MCPError) and error.error.code == 503,
            )

    warnings.simplefilter("ignore")
    with server("benchmarks.apps.others:mcp_app", "--factory", env=env) as service, pinned(LOAD_CORE):
        return uvloop.run(calls(service.url + "/mcp"))


@contextmanager
def behind_nginx(service):
    port = free_port()
    with TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(NGINX % (service.port, port))
        with serve(
            ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"], core=LOAD_CORE, port=port
        ) as front:
            yield front


def run_wsgi(framework, env):
    worker = "gthread" if env else "spillgate.server.gunicorn.Worker"
    command = [
        sys.executable,
        "-m",
        "gunicorn",
        "-b",
        "127.0.0.1:{port}",
        "-k",
        worker,
        "--threads",
        str(THREADS),
    ]
    with (
        serve([*command, f"benchmarks.apps.others:{framework}_app()"], core=SERVER_CORE) as service,
        behind_nginx(service) as front,
    ):
        return offer(
            front.url,
            stream("work", *STEPS, connections=100),
            stream("healthz", *PROBES, name="health", keep_alive=False),
        )


SERVERS = {"aio": run_grpc, "threaded": run_grpc, "flask": run_wsgi, "django": run_wsgi, "mcp": run_mcp}


def figures(run, marked):
    window, checked = (CALM + SETTLE, CALM + FLOOD), mark if marked else lambda text, met: text
    calm, flood = (
        run.summary(0, CALM, stream="load").refused,
        run.summary(*window, stream="load").goodput / CAPACITY,
    )
    health, after = (
        run.summary(CALM, stream="health").served,
        run.summary(CALM + FLOOD + 1, stream="load").served,
    )
    yield checked(f"{calm:.2%}", calm < 0.001)
    yield checked(f"{flood:.0%}", flood >= 0.9)
    yield from (checked(f"{share:.1%}", share >= 0.99) for share in (health, after))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--servers", nargs="+", choices=SERVERS, default=list(SERVERS))
    options = parser.parse_args()
    modes = [("guarded", None), ("bare", {"SPILLGATE_MODE": "off"})]
    rows = [
        (name, label, *figures(SERVERS[name](name, env), not env))
        for name in options.servers
        for label, env in modes
    ]
    show(
        "adapters",
        ["", "", "refused at 0.7x", "goodput at 4x", "health at 4x", "served 1 s afterwards"],
        rows,
    )


if __name__ == "__main__":
    main()
