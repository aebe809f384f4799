"""`spillgate run` on loopback, with the real Prometheus and Chromium."""

import json
import os
import re
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import httpx
import pytest
from playwright.sync_api import expect, sync_playwright
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from spillgate.cli.serving import PLAN
from spillgate.lab.load import run_load
from spillgate.lab.plan import Step, Stream
from spillgate.lab.process import free_port, serve
from spillgate.lab.records import Fate
from tests.support.commands import app
from tests.support.programs import program
from tests.support.waiting import eventually

DEPLOY = Path(__file__).parents[2] / "deploy"
RUN = [sys.executable, "-m", "spillgate", "run", "tests.operate.service:app", "--port", "{port}"]
HOSTILE = "<img src=x onerror=alert(1)>"
GUARDED = """
import inspect

from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.routing import Route

from spillgate import Shedder, ShedMiddleware


async def layers(request):
    running = [each.frame.f_code for each in inspect.stack(0)]
    return JSONResponse(running.count(ShedMiddleware.__call__.__code__))


app = Starlette(routes=[Route("/layers", layers)])
{line}
"""


def running(*options, **variables):
    env = {f"SPILLGATE_{name.upper()}": value for name, value in variables.items()}
    return serve(
        [*RUN, "--metrics", "/metrics", "--status", "/status", "--drain-delay", "0", *options], env=env
    )


def total(server, name):
    families = text_string_to_metric_families(httpx.get(server.url + "/metrics", verify=False).text)
    return sum(
        sample.value for family in families for sample in family.samples if sample.name == f"spillgate_{name}"
    )


def hold_a_slot(server, seconds=100):
    caller = socket.create_connection(("127.0.0.1", server.port))
    caller.sendall(b"GET /sleep/%d HTTP/1.1\r\nHost: x\r\n\r\n" % seconds)
    return caller


def test_the_workers_counters_equal_the_testers_and_a_dead_ones_gauges_go():
    with running("--workers", "2", limit="2", max_wait="0") as server:
        eventually(lambda: total(server, "processes") == 2)
        run = run_load(server.url, [Stream(steps=[Step(200, 0.5)], path="/sleep/0.05")], timeout=30)
        served = sum(record.fate is Fate.SERVED for record in run.records)
        eventually(lambda: total(server, "requests_offered_total") == len(run.records))
        eventually(lambda: total(server, "requests_finished_total") == served)
        assert total(server, "requests_refused_total") == len(run.records) - served > 0

        with httpx.Client(verify=False, timeout=0.3) as client:
            pid = client.get(server.url + "/healthz").json()
            with suppress(httpx.ReadTimeout):
                client.get(server.url + "/sleep/100")
        eventually(lambda: total(server, "in_flight") == 1)
        os.kill(pid, signal.SIGKILL)

        with suppress(httpx.TransportError):
            total(server, "in_flight")
        eventually(lambda: total(server, "in_flight") == 0)
        assert total(server, "requests_offered_total") == len(run.records) + 1


@pytest.mark.parametrize(
    "line",
    [
        "app.add_middleware(ShedMiddleware)",
        "app.add_middleware(ShedMiddleware, shedder=Shedder())",
        "app = ShedMiddleware(app)",
    ],
)
def test_an_app_that_has_the_middleware_is_guarded_once_with_the_settings_and_uvicorns_variables(
    tmp_path, line
):
    (tmp_path / "guarded.py").write_text(GUARDED.format(line=line))
    (settings := tmp_path / "live.toml").write_text("limit = 7")
    env = {
        "UVICORN_APP": "guarded:app",
        "UVICORN_APP_DIR": str(tmp_path),
        "UVICORN_PORT": str(port := free_port()),
    }
    options = "--metrics", "/metrics", "--drain-delay", "0", "--settings", str(settings)
    with serve([*RUN[:4], *options], env=env, port=port) as server:
        assert httpx.get(server.url + "/layers", verify=False).json() == 1
        assert (total(server, "requests_offered_total"), total(server, "limit")) == (1, 7)


def test_sigterm_fails_readiness_while_work_is_still_served_and_lets_admitted_work_finish():
    with running("--drain-delay", "3") as server, hold_a_slot(server, 4) as caller:
        eventually(lambda: total(server, "in_flight") == 1)

        os.kill(server.pid, signal.SIGTERM)

        eventually(lambda: httpx.get(server.url + "/readyz", verify=False).status_code == 503)
        assert httpx.get(server.url + "/sleep/0", verify=False).status_code == 200
        assert caller.recv(100).startswith(b"HTTP/1.1 200")
        eventually(lambda: "Finished server process" in server.output())


ENDLESS = """
import asyncio
from spillgate.cli import main
from spillgate.runtime import draining

async def app(scope, receive, send):
    if scope["type"] == "http":
        headers = [(b"content-type", b"text/event-stream")]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "more_body": scope["path"] == "/events"})
        await asyncio.sleep(3600 * (scope["path"] == "/events"))

draining.LINGER /= 30
main()
"""


def test_an_open_event_stream_does_not_keep_the_server_from_stopping():
    command = [sys.executable, "-c", ENDLESS, "run", "__main__:app", "--port", "{port}", "--drain-delay", "0"]
    with serve(command) as server, httpx.stream("GET", server.url + "/events", verify=False) as events:
        os.kill(server.pid, signal.SIGTERM)

        assert events.read() == b""  # which raises for an answer that breaks off
        eventually(lambda: "Finished server process" in server.output())


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("status = 500", "status must be 503 or 429, got 500"),
        (
            'tenant = "user"',
            'tenant = "user" needs the middleware inside the app\'s authentication; use a header here',
        ),
    ],
)
def test_a_wrong_setting_stops_the_command(tmp_path, monkeypatch, setting, message):
    (settings := tmp_path / "s.toml").write_text(f"[http]\n{setting}")
    monkeypatch.setattr("uvicorn.run", lambda *_, **__: pytest.fail("it started"))
    monkeypatch.setattr("sys.path", sys.path.copy())
    monkeypatch.setenv(PLAN, "")

    done = CliRunner().invoke(app, ["run", "tests.operate.service:app", "--settings", str(settings)])

    assert (done.exit_code, done.stderr.strip()) == (2, f"error: {message}")


def test_the_alerts_fire_when_they_should():
    subprocess.run([program("promtool"), "test", "rules", "alerts.test.yml"], cwd=DEPLOY, check=True)


def queries():
    panels = json.loads((DEPLOY / "dashboard.json").read_text())["panels"]
    found = [target["expr"] for panel in panels for target in panel["targets"]]
    alerts = re.findall(r"expr: \|\n(.*?)\n +for:", (DEPLOY / "alerts.yml").read_text(), re.DOTALL)
    found += [
        re.sub(r"(?<!\)\)\)) > 0$|> (?=[0-9])", ">= 0 * ", alert) for alert in alerts
    ]  # so that any value shows
    found += re.findall(r"query: (.*)", (DEPLOY / "keda.yaml").read_text())
    (adapter,) = re.findall(r"metricsQuery: (.*)", (DEPLOY / "hpa.yaml").read_text())
    found.append(
        adapter.replace("<<.GroupBy>>", "instance").replace("<<.LabelMatchers>>", 'job="my-service"')
    )
    return [query.replace("$job", "my-service").replace("$__rate_interval", "1m") for query in found]


def test_every_query_has_an_answer_from_a_real_prometheus(tmp_path):
    prometheus, rules = program("prometheus"), '{"/sleep/*": {"lane": "fixed"}}'
    with running(lanes__fixed="2", http__rules=rules, max_wait="0") as server:
        job = {"job_name": "my-service", "static_configs": [{"targets": [f"127.0.0.1:{server.port}"]}]}
        config = {"global": {"scrape_interval": "200ms", "scrape_timeout": "200ms"}, "scrape_configs": [job]}
        (tmp_path / "config.yml").write_text(json.dumps(config))
        options = f"--config.file={tmp_path}/config.yml", f"--storage.tsdb.path={tmp_path}/data"
        with serve(
            [prometheus, *options, "--web.listen-address=127.0.0.1:{port}"], ready_path="/-/ready"
        ) as store:
            claims = [("Spillgate-Timeout-Ms", "2000"), ("Spillgate-Attempt", "2")]
            load = [
                Stream(steps=[Step(60, 1)], path="/sleep/0.05", headers=claims),
                Stream(steps=[Step(10, 1)], path="/sleep/0.05", name="firsts"),
                Stream(steps=[Step(60, 1)], path="/call", name="calls"),
            ]
            unanswered = queries()

            def all_answered():
                run_load(server.url, load)
                with httpx.Client(base_url=store.url, verify=False) as client:
                    answers = {
                        each: client.get("/api/v1/query", params={"query": each}) for each in unanswered
                    }
                assert [answer.text for answer in answers.values() if answer.status_code == 400] == []
                unanswered[:] = [
                    each
                    for each, answer in answers.items()
                    if '"value"' not in answer.text or "NaN" in answer.text
                ]
                return not unanswered

            try:
                eventually(all_answered)
            finally:
                assert unanswered == []
        metrics = httpx.get(server.url + "/metrics", verify=False).text
    subprocess.run([program("promtool"), "check", "metrics"], input=metrics, text=True, check=True)


@pytest.mark.parametrize("mode", ["enforce", "shadow"])
def test_the_status_page_answers_while_full_and_keeps_names_as_text(mode):
    chromium, asked = program("chromium"), []
    with (
        running(limit="1", max_wait="0", mode=mode, http__tenant="header:X-Tenant") as server,
        hold_a_slot(server),
        sync_playwright() as playwright,
    ):
        eventually(lambda: total(server, "in_flight") == 1)
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        page.on("request", lambda request: asked.append(request.url))
        page.on("pageerror", asked.append)
        answer = httpx.get(server.url + "/sleep/0", headers={"x-tenant": HOSTILE}, verify=False)

        page.goto(server.url + "/status")

        expect(page.locator("#tenants")).to_contain_text(HOSTILE, timeout=30_000)
        if mode == "enforce":
            page.fill("#id", answer.headers["spillgate-refusal-id"])
            page.press("#id", "Enter")
            expect(page.locator("#refusal")).to_contain_text(HOSTILE)
        assert "GET /sleep/{seconds}" in page.inner_text("#routes") and page.locator("img").count() == 0
        assert ("Shadow mode" in page.inner_text("#notice")) == (mode == "shadow")
        assert all(str(url).startswith(server.url) for url in asked)
