"""Several workers, shown as one service."""

import os
import signal
import socket
import sys
from contextlib import ExitStack

import httpx
import pytest

from spillgate import Shedder
from spillgate.admission.stats.demand import Load, ratios
from spillgate.lab.process import serve
from spillgate.observe.overview import combine, report_of
from tests.support.traffic import Traffic
from tests.support.virtual import now, virtual
from tests.support.waiting import eventually


@virtual
async def test_the_page_adds_up_the_workers_and_their_bottleneck():
    shedders = Shedder(clock=now), Shedder(clock=now)
    flows = [Traffic(shedder, 30, slots=10) for shedder in shedders]
    for shedder, traffic, rate in zip(shedders, flows, (50, 350), strict=True):
        report_of(shedder)
        traffic.send("acme", rate, 0.1)
    await flows[0].finish()

    page = combine([(0.0, report_of(shedder)) for shedder in shedders])

    recent = page["history"][-20:-2]
    assert len(page["workers"]) == 2 and [row["tenant"] for row in page["tenants"]] == ["acme"]
    assert sum(each["offered"] for each in recent) / 18 == pytest.approx(400, rel=0.05)
    assert sum(each["critical"] for each in recent) / 18 == pytest.approx(250, rel=0.08)
    assert "for a semaphore, at traffic.py:" in page["queues"][0]["text"]
    await flows[1].finish()


def test_demand_is_all_that_is_offered_over_all_that_can_be_served():
    starved, favoured, calm = Load("a", 100, 10, 0), Load("a", 280, 70, 0), Load("a", 20, 20, None)

    assert ratios([[starved], [favoured], [calm, Load("b", 500, 500, None)]]) == {"a": 4}
    assert ratios([[calm]]) == {}


SERVERS = {
    "spillgate run": "spillgate run tests.operate.service:app --status /status --drain-delay 0 --port {port}",
    "uvicorn": "uvicorn tests.operate.service:with_status --factory --port {port}",
}


@pytest.mark.parametrize("name", SERVERS)
def test_any_worker_shows_the_requests_of_all(name):
    command = [sys.executable, "-m", *SERVERS[name].split(), "--workers", "2"]
    with serve(command) as server, ExitStack() as callers:

        def page():
            return httpx.get(server.url + "/status/?data", verify=False).json()

        eventually(lambda: len(page()["workers"]) == 2)
        for _ in range(6):
            caller = callers.enter_context(socket.create_connection(("127.0.0.1", server.port)))
            caller.sendall(b"GET /sleep/100 HTTP/1.1\r\nHost: x\r\n\r\n")

        eventually(lambda: all(page()["in_flight"] == 6 for _ in range(10)))
        os.killpg(server.pid, signal.SIGKILL)  # or it would wait for them
