"""The WSGI contract, and real gunicorn and nginx."""

import os
import signal
import socket
import sys
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from wsgiref.util import setup_testing_defaults
from wsgiref.validate import validator

import httpx
import pytest

from spillgate import Shedder
from spillgate.lab.process import free_port, serve
from spillgate.server.wsgi import ShedMiddleware
from spillgate.server.wsgi.threads import Threads
from spillgate.testing import refusing
from tests.support.programs import program
from tests.support.waiting import PATIENCE, eventually

OURS = "-k", "spillgate.server.gunicorn.Worker"


class Body:
    closed = 0

    def __iter__(self):
        return iter([b"a", b"b"])

    def close(self):
        self.closed += 1


def start(app, **given):
    environ, started = {"QUERY_STRING": "", **given}, []
    setup_testing_defaults(environ)
    return validator(app)(environ, lambda status, headers: started.append((status, dict(headers)))), started


def app_with(body, kind="text/plain"):
    def app(environ, start_response):
        start_response("200 OK", [("Content-Type", kind), ("Spillgate-Refused", "overload")])
        return body

    return ShedMiddleware(app, shedder=Shedder(limit=1))


@pytest.mark.parametrize("chunks", [0, 1, 3])
def test_a_body_is_closed_once_and_its_permit_returns_once(chunks):
    guarded = app_with(body := Body())
    answer, started = start(guarded)
    for _ in range(chunks):
        next(answer, None)
    assert guarded.shedder.snapshot().in_flight == 1

    answer.close()
    answer.close()

    assert (body.closed, guarded.shedder.snapshot().in_flight) == (1, 0)
    assert "Spillgate-Refused" not in started[0][1]


def test_an_event_stream_is_a_subscription():
    guarded = app_with(Body(), "text/event-stream")
    answer, _ = start(guarded)

    snapshot = guarded.shedder.snapshot()
    answer.close()

    assert (snapshot.in_flight, snapshot.subscriptions) == (0, 1)


@pytest.mark.parametrize(("wait", "whole"), [(1.2, "2"), (0.01, "1")])
def test_a_refusal_is_valid_wsgi(wait, whole):
    with refusing(reason="draining", retry_after=wait):
        answer, started = start(app_with(Body()))
    answer.close()

    assert (started[0][0], started[0][1]["retry-after"]) == ("503 Service Unavailable", whole)


def test_the_refusal_of_a_head_request_has_no_body():
    with refusing():
        answer, started = start(app_with(Body()), REQUEST_METHOD="HEAD")
    body = b"".join(answer)
    answer.close()

    assert (started[0][0], body) == ("503 Service Unavailable", b"")


def test_a_waiter_is_served_on_a_socket_that_ignores_the_flag_not_to_wait():
    """gevent's do, as does any socket with a timeout."""
    ours, theirs = socket.socketpair()
    ours.settimeout(3600)
    guarded = app_with([b"a"])
    guarded.shedder.update(max_wait=60)
    caller = ThreadPoolExecutor(1)
    with ours, theirs:
        with guarded.shedder.admit():
            waiting = caller.submit(start, guarded, **{"gunicorn.socket": ours})
            eventually(lambda: guarded.shedder.snapshot().queued)

        answer, started = waiting.result(PATIENCE)
    answer.close()

    assert started[0][0] == "200 OK"


def gunicorn(app, *options, module="sites", **variables):
    command = [sys.executable, "-m", "gunicorn", "-b", "127.0.0.1:{port}", *options]
    env = {f"SPILLGATE_{name.upper()}": value for name, value in variables.items()}
    return serve([*command, f"tests.servers.{module}:{app}"], env=env)


def get(url):
    return httpx.get(url, verify=False, timeout=30)


def ask(server, path):
    caller = socket.create_connection(("127.0.0.1", server.port))
    caller.sendall(f"GET {path} HTTP/1.1\r\nHost: x\r\n\r\n".encode())
    return caller


def test_our_worker_refuses_and_answers_health_with_its_one_thread_busy():
    with gunicorn("plain", *OURS, limit="1", max_wait="0") as server, ask(server, "/sleep/60.0"):
        eventually(lambda: get(server.url + "/healthz").json())

        assert get(server.url + "/sleep/0.0").headers["spillgate-refused"] == "overload"
        assert "set-up" not in server.output()


def test_our_worker_runs_the_app_on_its_threads_alone_and_not_for_a_caller_that_left():
    with gunicorn("guarded()", *OURS, "--threads", "2", limit="1", max_wait="30") as server:
        with ask(server, "/sleep/1.0") as first:
            eventually(lambda: get(server.url + "/healthz").json())
            ask(server, "/sleep/0.0").close()
            first.recv(1)
        with ThreadPoolExecutor(8) as callers:
            texts = {answer.text for answer in callers.map(get, [server.url + "/sleep/0.01"] * 16)}
        threads = get(server.url + "/healthz").json()

    assert (texts, len(threads)) == ({"slept 0.01"}, 17)
    assert len(set(threads)) <= 2


def test_a_caller_that_left_while_it_waited_for_one_of_our_workers_threads_is_not_served():
    with gunicorn("guarded()", *OURS, limit="5") as server:
        with ask(server, "/sleep/1.0") as first:
            eventually(lambda: get(server.url + "/healthz").json())
            ask(server, "/sleep/0.0").close()
            first.recv(1)
        get(server.url + "/sleep/0.0")

        assert len(get(server.url + "/healthz").json()) == 2


def test_a_newcomer_does_not_take_the_thread_that_another_request_waits_for():
    threads, order = Threads(1), []
    held = threads.get()

    def take(name):
        thread = threads.get()
        order.append(name)
        threads.put(thread)

    waiter = threading.Thread(target=take, args=["waiter"])
    waiter.start()
    eventually(lambda: "_free.get" in traceback.extract_stack(sys._current_frames()[waiter.ident])[-1].line)
    threads.put(held)
    take("newcomer")

    assert order == ["waiter", "newcomer"]


def test_neither_an_event_stream_nor_a_download_keeps_our_workers_one_thread(tmp_path, monkeypatch):
    monkeypatch.setenv("SITE_FILE", str(large := tmp_path / "large"))
    large.touch()
    os.truncate(large, 2**30)
    with gunicorn("plain", *OURS) as server, ask(server, "/events") as listener, ask(server, "/file") as slow:
        assert listener.recv(12) == slow.recv(12) == b"HTTP/1.1 200"

        assert get(server.url + "/sleep/0.0").text == "slept 0.0"


def test_django_reads_and_ends_every_kind_of_answer_on_the_apps_thread():
    with gunicorn("application", *OURS, "--preload", module="django_site") as server:
        texts = [get(f"{server.url}/{kind}").text for kind in ("plain", "stream", "rows", "file", "plain")]
        threads = get(server.url + "/healthz").json()

    source = Path(__file__).with_name("django_site.py").read_text()
    assert texts == ["done", "done", "done", source, "done"]
    assert all(name.startswith("spillgate-app") for name in threads)


def test_refusals_do_not_count_towards_max_requests_and_served_requests_do():
    with gunicorn("plain", *OURS, "--max-requests", "6") as server, httpx.Client(verify=False) as client:
        first = client.get(server.url + "/pid").text
        for _ in range(12):
            assert client.get(server.url + "/pid", headers={"spillgate-timeout-ms": "0"}).status_code == 408

        assert client.get(server.url + "/pid").text == first
        eventually(lambda: client.get(server.url + "/pid") and "Autorestarting" in server.output())


def test_on_sigterm_our_worker_finishes_what_it_has_admitted_and_then_ends_subscriptions():
    with gunicorn("plain", *OURS, "--keep-alive", "0") as server, ask(server, "/sleep/0.5") as caller:
        eventually(lambda: get(server.url + "/healthz").json())

        events = ask(server, "/events").makefile("rb")
        assert events.readline().startswith(b"HTTP/1.1 200")

        os.kill(server.pid, signal.SIGTERM)

        assert b"slept" in caller.makefile("rb").read()
        assert events.read().endswith(b"\r\n0\r\n\r\n")


def test_a_worker_whose_threads_all_hang_is_replaced():
    with gunicorn("plain", *OURS, "--timeout", "1") as server, ask(server, "/sleep/600.0"):
        eventually(lambda: get(server.url + "/healthz").json())

        with ask(server, "/pid"):
            eventually(lambda: "WORKER TIMEOUT" in server.output())


@pytest.mark.parametrize(("app", "hidden"), [("wrapped()", False), ("shouting()", True)])
def test_a_wrapper_outside_the_middleware_sees_the_body(app, hidden):
    with gunicorn(app, *OURS) as server:
        assert [get(server.url + "/sleep/0.0").text for _ in range(2)] == ["SLEPT 0.0"] * 2
        assert ("not outermost" in server.output()) == hidden


@pytest.mark.parametrize(
    ("options", "limit", "cause"),
    [
        ((), "", "one request at a time"),
        (("--threads", "8", "--preload"), "8", "never passed with 8 threads"),
    ],
)
def test_a_set_up_that_cannot_work_says_so_at_start_up(options, limit, cause):
    with gunicorn("guarded()", *options, limit=limit) as server:
        assert "cannot shed overload" in server.output() and cause in server.output()


def test_a_sync_worker_sheds_by_the_stamp_from_nginx(tmp_path):
    nginx, port = program("nginx"), free_port()
    with gunicorn("guarded(trust=True)", max_wait="0.5") as server:
        paths = "".join(
            f"{kind}_temp_path {tmp_path};" for kind in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
        )
        proxy = f'proxy_pass {server.url}; proxy_set_header X-Request-Start "t=${{msec}}";'
        site = f"access_log off; {paths} server {{ listen 127.0.0.1:{port}; location / {{ {proxy} }} }}"
        (tmp_path / "nginx.conf").write_text(
            f"daemon off; master_process off; pid nginx.pid; events {{}} http {{ {site} }}"
        )
        with (
            serve([nginx, "-p", str(tmp_path), "-c", "nginx.conf", "-e", "stderr"], port=port) as front,
            ThreadPoolExecutor(2) as callers,
        ):
            answers = list(callers.map(get, [front.url + "/sleep/2.0"] * 2))

    assert sorted(answer.headers.get("spillgate-refused", "") for answer in answers) == ["", "stale"]


def test_our_worker_closes_an_answer_once_and_exits_only_after_the_apps_own_threads(tmp_path, monkeypatch):
    monkeypatch.setenv("SITE_NOTES", str(notes := tmp_path / "notes"))
    with gunicorn("plain", *OURS) as server:
        assert get(server.url + "/later").text == "soon"
        os.kill(server.pid, signal.SIGTERM)
        eventually(lambda: "Shutting down: Master" in server.output())

        assert sorted(notes.read_text().split()) == ["closed", "timer"] and "SIGKILL" not in server.output()


@pytest.mark.parametrize(("given", "is_kept"), [((), False), (("--graceful-timeout", "30"), True)])
def test_only_a_time_that_the_user_gave_lets_gunicorn_cut_work(given, is_kept, monkeypatch):
    from gunicorn.config import Config

    from spillgate.server.gunicorn import Worker

    monkeypatch.setattr(sys, "argv", ["gunicorn", *given, "app:app"])
    Worker(0, 0, [], None, 30, config := Config(), None).tmp.close()

    assert (config.graceful_timeout == 30) == is_kept
    assert is_kept or config.graceful_timeout > 86_400
