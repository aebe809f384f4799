"""The recipes for balancers and the HPA, as they are printed, against the real programs."""

import errno
import json
import math
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import cache
from pathlib import Path

import httpx
import pytest
from starlette.responses import Response
from websockets.sync.client import connect

from spillgate import Shedder, ShedMiddleware
from spillgate.lab.process import free_port, serve
from spillgate.observe.catalog import Source
from spillgate.testing import refusing
from tests.support.programs import program
from tests.support.servers import on_uvicorn
from tests.support.waiting import eventually

ROOT = Path(__file__).parents[2]


def node(port, workers=1):
    options = (
        "--workers",
        str(workers),
        "--port",
        "{port}",
        "--status",
        "/spillgate",
        "--metrics",
        "/metrics",
        "--drain-delay",
        "0.5",
    )
    return serve([sys.executable, "-m", "spillgate", "run", "tests.operate.service:app", *options], port=port)


@contextmanager
def nginx_before(ports, folder):
    (config,) = re.findall(r"```nginx\n(.*?)```", (ROOT / "docs/balancers.md").read_text(), re.DOTALL)
    port, kinds = free_port(), ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    paths = "".join(f"{kind}_temp_path {folder};" for kind in kinds)
    config = config.replace(":8000 ", f":{ports[0]} ").replace(":8001 ", f":{ports[1]} ")
    config = config.replace(" 8080;", f" 127.0.0.1:{port};").replace(
        "http {", f"http {{ access_log off; {paths}"
    )
    (folder / "nginx.conf").write_text(f"daemon off; master_process off; pid nginx.pid; {config}")
    with serve([program("nginx"), "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"], port=port) as front:
        yield front


@contextmanager
def other_balancer(language, command, ports, folder):
    (config,) = re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs/balancers.md").read_text(), re.DOTALL)
    moved = {"8000": ports[0], "8001": ports[1], "8080": (port := free_port())}
    config = re.sub(r"\b80[08][01]\b", lambda found: str(moved[found[0]]), config)
    config = config.replace("bind :", "bind 127.0.0.1:").replace("0.0.0.0", "127.0.0.1")
    (path := folder / f"config.{language}").write_text(config)
    with serve([*command, str(path)], port=port) as front:
        yield front


def haproxy_before(ports, folder):
    return other_balancer("haproxy", [program("haproxy"), "-f"], ports, folder)


def envoy_before(ports, folder):
    if shutil.which("envoy") is None:  # also in CI, as Debian has no package of it
        pytest.skip("envoy is not installed")
    return other_balancer(
        "yaml", ["envoy", "--concurrency", "1", "--disable-hot-restart", "-c"], ports, folder
    )


@contextmanager
def two_replicas(balancer_before, folder, **options):
    """Yields their shedders, a client of the balancer, and which replica has run each request."""
    shedders, runs = [Shedder(**options) for _ in range(2)], []

    def replica(number):
        async def app(scope, receive, send):
            if scope["type"] == "http":
                runs.append(number)
                await Response(str(number), 503 if scope["path"] == "/fails" else 200)(scope, receive, send)

        return on_uvicorn(ShedMiddleware(app, shedder=shedders[number]))

    with replica(0) as one, replica(1) as other:
        ports = [httpx.URL(each).port for each in (one, other)]
        with balancer_before(ports, folder) as front, httpx.Client(base_url=front.url, timeout=30) as client:
            yield shedders, client, runs


@pytest.mark.parametrize("balancer_before", [nginx_before, haproxy_before, envoy_before])
def test_a_balancer_moves_a_refusal_keeps_the_host_and_runs_no_post_twice(balancer_before, tmp_path):
    with two_replicas(balancer_before, tmp_path) as (shedders, client, runs):
        with refusing(shedders[0]):
            assert {client.get("/").text for _ in range(12)} == {"1"}
            posts = {client.post("/", content=b"x").status_code for _ in range(40)}
        assert posts == ({200} if balancer_before is envoy_before else {200, 503})
        assert {client.get("/").text for _ in range(40)} == {"0", "1"}

        runs.clear()
        assert (client.post("/fails", content=b"x").status_code, len(runs)) == (503, 1)
        assert client.get("/spillgate/").status_code == client.get("/metrics").status_code == 404


@pytest.mark.parametrize("balancer_before", [nginx_before, envoy_before])
def test_a_call_that_a_balancer_retries_is_offered_once(balancer_before, tmp_path):
    with two_replicas(balancer_before, tmp_path, pressure=lambda: 1) as (shedders, client, _):
        source = Source(shedders)

        answers = [client.get("/") for _ in range(10)]

    assert all(each.headers["spillgate-refused"] == "pressure" for each in answers)
    assert [sum(source.read()[name].values()) for name in ("route.offered", "requests.refused")] == [10, 20]


def test_envoy_sends_less_to_a_replica_that_reports_itself_full(tmp_path):
    with two_replicas(envoy_before, tmp_path, limit=100, report_load=True) as (shedders, client, _):
        shedders[0].update(lanes={"busy": 1})
        with shedders[0].admit(lane="busy"):
            eventually(lambda: [client.get("/").text for _ in range(40)].count("0") < 14)

        assert "endpoint-load-metrics" not in client.get("/").headers


def test_nginx_passes_websockets_and_the_port_on_and_hides_the_internal_pages(tmp_path):
    ports = free_port(), free_port()
    with node(ports[0]), nginx_before(ports, tmp_path) as front, httpx.Client(base_url=front.url) as client:
        with connect(f"ws://127.0.0.1:{front.port}/echo", proxy=None) as link:
            link.send("hello")
            assert link.recv() == "hello"

        assert client.get("/host").json() == f"127.0.0.1:{front.port}"
        assert {client.get(path).status_code for path in ("/spillgate", "/spillgate/", "/metrics")} == {404}


def test_a_node_with_several_workers_closes_its_port_while_its_work_finishes():
    with node(free_port(), 2) as server, ThreadPoolExecutor() as callers:
        eventually(lambda: server.output().count("startup complete") == 2)
        slow = callers.submit(httpx.get, server.url + "/sleep/4", timeout=30)
        eventually(lambda: 'lane="default",mode="enforce"} 1.0' in httpx.get(server.url + "/metrics").text)

        os.killpg(server.pid, signal.SIGTERM)  # as systemd does, so that each worker gets two

        def is_closed():
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", server.port)) == errno.ECONNREFUSED

        eventually(is_closed)
        assert not slow.done() and slow.result().status_code == 200


def test_no_request_fails_in_a_rolling_restart_behind_nginx(tmp_path):
    ports, calls, over = (free_port(), free_port()), [], False
    with ExitStack() as stack:
        nodes = [stack.enter_context(node(port)) for port in ports]
        front = stack.enter_context(nginx_before(ports, tmp_path))
        client = stack.enter_context(httpx.Client(base_url=front.url, timeout=30))
        callers = stack.enter_context(ThreadPoolExecutor(20))

        def keep_calling():
            while not over:
                calls.append(callers.submit(client.get, "/pid"))
                time.sleep(1 / 30)

        def served_by(pid):
            return any(call.done() and call.result().text == str(pid) for call in list(calls))

        calling = callers.submit(keep_calling)
        try:
            for old in nodes:
                eventually(lambda old=old: served_by(old.pid))
                os.kill(old.pid, signal.SIGTERM)
                eventually(lambda old=old: "Finished server process" in old.output())
                new = stack.enter_context(node(old.port))
                eventually(lambda new=new: served_by(new.pid))
        finally:
            over = True
            calling.result()

        assert {call.result().status_code for call in calls} == {200}


@cache
def pods_demanded(pods, knowing, load, folder):
    """What Prometheus makes of the recipe's query. Only pods that were overloaded know their capacity."""
    (query,) = re.findall(r"metricsQuery: (.*)", (ROOT / "deploy/hpa.yaml").read_text())
    series = [
        {"series": f'spillgate_{name}{{job="my-service",pod="{pod}"}}', "values": str(value)}
        for pod in range(pods)
        for name, value in (
            ("demand", load / pods * (pod < knowing)),
            ("capacity_known", int(pod < knowing)),
            ("processes", 1),
        )
    ]
    check = {"expr": query.replace("<<.LabelMatchers>>", 'job="my-service"'), "exp_samples": []}
    test = {"interval": "1m", "input_series": series, "promql_expr_test": [check]}
    (folder / "test.yml").write_text(json.dumps({"tests": [test]}))
    done = subprocess.run([program("promtool"), "test", "rules", "test.yml"], cwd=folder, capture_output=True)
    return float(re.search(rb"got: \{\} (\S+)", done.stdout + done.stderr)[1])


@pytest.mark.parametrize("load", [4, 9])
def test_the_hpa_settles_and_stays_under_a_steady_overload(tmp_path, load):
    """By Kubernetes' algorithm: a look every 15 s, a tolerance of 0.1, and the newest pods go first."""
    recipe = (ROOT / "deploy/hpa.yaml").read_text()
    least, most, window, target = (
        int(re.search(rf"{key}: (\d+)", recipe)[1])
        for key in ("minReplicas", "maxReplicas", "stabilizationWindowSeconds", "averageValue")
    )
    pods, knowing, wanted, history = least, 0, [], []
    for _ in range(4 * 3600 // 15):
        knowing = pods if load > pods else min(knowing, pods)
        ratio = pods_demanded(pods, knowing, load, tmp_path) / (target / 1000 * pods)
        wanted.append(pods if abs(ratio - 1) <= 0.1 else math.ceil(ratio * pods))
        down = min(pods, max(wanted[-window // 15 :]))
        pods = max(least, min(most, max(down, min(wanted[-1], max(2 * pods, pods + 4)))))
        history.append(pods)

    assert len(set(history[4:])) == 1 and 0.6 < load / pods < 0.8
