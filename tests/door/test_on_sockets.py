"""The door, and uvicorn's options under `spillgate run`, on real servers."""

import asyncio
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager

import httpx
import pytest
import uvicorn
import uvloop
from typer.testing import CliRunner

from spillgate import Shedder, ShedMiddleware
from spillgate.lab.process import serve
from spillgate.runtime import listeners
from spillgate.server.uvicorn import Door
from tests.support.asgi import Service
from tests.support.commands import app as command
from tests.support.programs import program
from tests.support.waiting import PATIENCE, eventually
from tests.support.wires import request

RUN = [sys.executable, "-m", "spillgate", "run", "--drain-delay", "0"]
SERVICE = "tests.operate.service:app"
ONE_SLOT = {"SPILLGATE_LIMIT": "1", "SPILLGATE_MAX_WAIT": "0"}


def test_run_refuses_at_the_door_and_logs_only_what_reaches_the_app():
    with (
        serve([*RUN, SERVICE, "--port", "{port}", "--access-log"], env=ONE_SLOT) as server,
        httpx.Client(base_url=server.url, verify=False, timeout=PATIENCE) as client,
        socket.create_connection(("127.0.0.1", server.port)) as holder,
    ):
        assert client.get("/sleep/0?served").status_code == 200
        holder.sendall(request("/sleep/100"))
        eventually(lambda: client.get("/sleep/0").status_code == 503)

        refused = client.request("GET", "/sleep/0?refused", content=b"x" * 500_000)

        assert (refused.status_code, refused.headers["spillgate-refused"]) == (503, "overload")
        assert client.get("/healthz?last").status_code == 200
        eventually(lambda: "/healthz?last" in server.output())
        assert "?served" in server.output() and "?refused" not in server.output()


@contextmanager
def started(*arguments):
    with subprocess.Popen([*RUN, *arguments], stderr=subprocess.DEVNULL) as process:
        try:
            yield
        finally:
            process.kill()


def test_run_passes_on_a_unix_socket_tls_and_a_root_path(tmp_path):
    path, key, certificate = (str(tmp_path / name) for name in ("s", "key.pem", "cert.pem"))
    new = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost"
    subprocess.run([program("openssl"), *new.split(), "-keyout", key, "-out", certificate], check=True)
    tls = "--ssl-keyfile", key, "--ssl-certfile", certificate
    transport = httpx.HTTPTransport(
        uds=path, verify=ssl.create_default_context(cafile=certificate), retries=8
    )

    with (
        started("--uds", path, SERVICE, *tls, "--root-path=/shop", "--status", "/status"),
        httpx.Client(base_url="https://localhost", transport=transport, timeout=PATIENCE) as client,
    ):
        assert client.get("/openapi.json").json()["servers"] == [{"url": "/shop"}]
        assert "Spillgate" in client.get("/status").text


@pytest.mark.parametrize(
    ("options", "named"),
    [(["--udss", "s"], "--udss"), (["--log-level", "loud"], "loud"), (["--interface", "wsgi"], "ASGI 3")],
)
def test_run_names_an_option_that_it_cannot_pass_on(options, named):
    result = CliRunner().invoke(command, ["run", SERVICE, *options])

    assert result.exit_code != 0 and named in result.output


@pytest.mark.parametrize("http", [Door, "httptools", "h11"])
def test_copies_of_the_socket_come_with_a_crowd_go_after_it_and_keep_no_port_open(monkeypatch, http):
    monkeypatch.setattr(listeners, "REVIEW", 0.01)
    time = [0.0]

    async def until(check):
        async with asyncio.timeout(PATIENCE):
            while not check():
                await asyncio.sleep(0.001)

    async def slow(scope, receive, send):
        time[0] += 0.05
        await Service()(scope, receive, send)

    async def crowd(server, port):
        callers = [socket.create_connection(("127.0.0.1", port)) for _ in range(30)]
        for caller in callers:
            caller.sendall(request())
            caller.setblocking(False)
        await until(lambda: len(server.servers) > 1)
        for caller in callers:
            with caller:
                assert b"200 OK" in await asyncio.get_running_loop().sock_recv(caller, 100)

    async def main():
        app = ShedMiddleware(slow, shedder=Shedder(clock=lambda: time[0]))
        server = uvicorn.Server(uvicorn.Config(app, port=0, http=http, lifespan="off", log_config=None))
        serving = asyncio.create_task(server.serve())
        await until(lambda: server.started)
        port = server.servers[0].sockets[0].getsockname()[1]
        await crowd(server, port)
        await until(lambda: len(server.servers) == 1)
        monkeypatch.setattr(listeners, "KEPT", 10_000)
        await crowd(server, port)
        server.should_exit = True
        await serving
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(("127.0.0.1", port))

    uvloop.run(main())
