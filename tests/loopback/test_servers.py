"""The wiring, on real servers and sockets."""

import json
import random
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from http.client import HTTPConnection
from pathlib import Path

import pytest

from spillgate.lab.process import HOST, ServerError, serve, serve_asgi

ENV = {"PYTHONPATH": str(Path(__file__).parents[2])}


def launch(server, factory):
    app = f"tests.loopback.services:{factory}"
    if server != "granian":
        return serve_asgi(app, "--factory", "--loop", server, env=ENV)
    options = ["--interface", "asgi", "--factory", "--host", HOST, "--port", "{port}"]
    return serve([sys.executable, "-m", "granian", *options, app], env=ENV)


class Site:
    def __init__(self, port):
        self.port = port

    def connect(self):
        return closing(HTTPConnection(HOST, self.port, timeout=20))

    def fetch(self, path, body=None):
        with self.connect() as connection:
            connection.request("GET" if body is None else "POST", path, body)
            response = connection.getresponse()
            return response.status, response.read()

    def wait_for(self, *load):
        """Wait until this many are in flight and queued. Returns how many have been admitted."""
        for _ in range(1000):
            *seen, admitted = json.loads(self.fetch("/state")[1])
            if tuple(seen) == load:
                return admitted
            time.sleep(0.01)
        pytest.fail(f"expected {load} in flight and queued, found {seen}")


@pytest.fixture(
    scope="module",
    params=[
        ("uvloop", "fastapi"),
        ("asyncio", "starlette"),
        ("uvloop", "django"),
        ("granian", "fastapi"),
        ("granian", "django"),
    ],
    ids="-".join,
)
def site(request):
    with launch(*request.param) as server:
        yield Site(server.port)
        assert "Traceback" not in server.output()


@pytest.fixture
def busy_site(site):
    with site.connect() as holder:
        site.wait_for(0, 0)
        holder.request("GET", "/hold")
        site.wait_for(1, 0)
        yield site
        assert holder.getresponse().status == 200
    site.wait_for(0, 0)


def test_idle_connections_hold_no_slots(site):
    with ExitStack() as stack:
        for _ in range(10):
            connection = stack.enter_context(site.connect())
            connection.request("GET", "/echo")
            assert connection.getresponse().status == 200

        site.wait_for(0, 0)


@pytest.mark.parametrize("size", [100, 1_000_000])
def test_a_queued_post_arrives_intact(busy_site, size):
    body = random.Random(size).randbytes(size)

    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(busy_site.fetch, "/echo", body)
        busy_site.wait_for(1, 1)
        busy_site.fetch("/release")

    assert answer.result() == (200, body)


def test_a_queued_caller_that_hangs_up_is_never_admitted(busy_site):
    with busy_site.connect() as leaver:
        leaver.request("GET", "/echo")
        admitted = busy_site.wait_for(1, 1)
    busy_site.wait_for(1, 0)

    busy_site.fetch("/release")

    assert busy_site.wait_for(0, 0) == admitted


def test_a_refused_connection_can_be_used_again_for_a_health_check(busy_site):
    with busy_site.connect() as waiter, busy_site.connect() as connection:
        waiter.request("GET", "/echo")
        busy_site.wait_for(1, 1)

        connection.request("GET", "/echo")
        refusal = connection.getresponse()
        problem = json.loads(refusal.read())
        connection.request("GET", "/healthz")
        health = connection.getresponse()
        busy_site.fetch("/release")

        assert (refusal.status, problem["reason"], refusal.will_close) == (503, "overload", False)
        assert (health.status, waiter.getresponse().status) == (200, 200)


@pytest.mark.parametrize("server", ["uvloop", "granian"])
def test_a_wrong_option_stops_the_server_and_is_named(server):
    with (
        pytest.raises(ServerError, match=r"(?s)exited.*status must be 503 or 429, got 500"),
        launch(server, "misconfigured"),
    ):
        pass
