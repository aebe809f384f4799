"""Quotas across processes: shares in virtual time, and the store and the thread on a real Redis."""

import os
import threading
import time
from collections import Counter
from math import exp
from random import Random

import numpy
import pytest
import redis

import spillgate
from benchmarks.support.redis_server import RedisServer
from spillgate import Quota, Refused, Shedder, Tenant
from spillgate.admission.tenancy.bucket import DEMAND_MEMORY, EXCHANGE, FleetBalance
from spillgate.lab.process import free_port
from tests.support.clients import Clock
from tests.support.programs import program
from tests.support.waiting import eventually

HOURLY = {"*": Tenant(quotas={"tokens": Quota(rate=0.01, burst=100)})}


class Model:
    """The store's script for one bucket, on a virtual clock, which Redis does not have."""

    def __init__(self, clock):
        self.clock, self.up = clock, True
        self.balance, self.demand, self.at = None, 0.0, 0.0

    def exchange(self, reports, elapsed):
        if not self.up:
            raise ConnectionError
        if not reports:
            return [], 4
        ((_, _, (rate, burst), used, asked),) = reports
        elapsed, self.at = self.clock.now - self.at, self.clock.now
        earned = burst if self.balance is None else self.balance + rate * elapsed
        self.balance = min(burst, min(earned, burst + rate * min(elapsed, 1)) - used)
        self.demand = self.demand * exp(-elapsed / DEMAND_MEMORY) + asked
        return [FleetBalance(self.balance, self.demand)], 4


def spend(shedder, tokens=1, tenant="a"):
    try:
        with shedder.admit(tenant=tenant):
            spillgate.charge(tokens=tokens)
    except Refused:
        return False
    return True


def by_hand(url, tenants, **options):
    """A shedder whose exchanges the test makes."""
    shedder = Shedder(tenants=tenants, fleet=url, **options)
    shedder.driver.fleet_sync.periodic.running = True
    return shedder


def run_fleet(monkeypatch, load, weights_at, outage=range(0)):
    """Four processes and a quota of 100 a second. Returns what was served, and refused, in each second."""
    clock, random, served, refused = Clock(), Random(0), Counter(), Counter()
    store = Model(clock)
    monkeypatch.setattr("spillgate.runtime.shedder._store_at", lambda url: store)
    fleet = [by_hand("redis://", {"*": Tenant(quotas={"tokens": 100})}, clock=clock) for _ in range(4)]
    due = [n * EXCHANGE / 4 for n in range(4)]
    while clock.now < 60:
        clock.now += random.expovariate(100 * load)
        store.up = int(clock.now) not in outage
        for n, shedder in enumerate(fleet):
            if clock.now >= due[n]:
                due[n] += EXCHANGE
                shedder.driver.fleet_sync.exchange()
        (served if spend(random.choices(fleet, weights_at(clock.now))[0]) else refused)[int(clock.now)] += 1
    return served, refused


@pytest.mark.parametrize("load", [1.3, 5])
def test_the_fleet_keeps_to_one_quota_while_a_skewed_load_moves(monkeypatch, load):
    served, _ = run_fleet(monkeypatch, load, lambda now: [85, 5, 5, 5] if now < 30 else [5, 5, 5, 85])

    for start in (0, 30):
        assert sum(served[second] for second in range(start, start + 30)) == pytest.approx(3000, rel=0.1)


def test_a_tenant_within_its_quota_is_not_refused_wherever_its_load_goes(monkeypatch):
    _, refused = run_fleet(monkeypatch, 0.6, lambda now: [1 + 99 * (int(now / 7) % 4 == n) for n in range(4)])

    assert refused.total() == 0


def test_through_an_outage_each_process_keeps_its_share_and_says_so_once(monkeypatch, caplog):
    served, _ = run_fleet(monkeypatch, 5, lambda now: [85, 5, 5, 5], outage=range(20, 40))

    for start in (20, 40):
        assert sum(served[second] for second in range(start, start + 20)) == pytest.approx(2000, rel=0.15)
    assert (caplog.text.count("out of reach"), caplog.text.count("is back")) == (4, 4)


@pytest.fixture
def server():
    with RedisServer(program("redis-server")) as server:
        yield server


def test_in_an_outage_a_share_from_long_ago_gives_way_to_an_equal_part(monkeypatch):
    clock = Clock()
    store = Model(clock)
    monkeypatch.setattr("spillgate.runtime.shedder._store_at", lambda url: store)
    shedder = by_hand("redis://", {"*": Tenant(quotas={"tokens": 100})}, clock=clock)
    store.balance, store.demand, store.at = 0.0, 1e6, clock.now  # a flood elsewhere
    spend(shedder)
    shedder.driver.fleet_sync.exchange()
    store.up = False
    spend(shedder, tenant="b")
    shedder.driver.fleet_sync.exchange()

    clock.now += 3600

    assert sum(spend(shedder) for _ in range(100)) == pytest.approx(100 / 4, abs=1)


@pytest.mark.parametrize(
    "rest",
    [
        ":secret/x@127.0.0.1:1",
        "default:/secret@127.0.0.1:1",
        ":12#secret@127.0.0.1:1",
        ":secret@127.0.0.1:1?socket_timout=1",
        ":secret@127.0.0.1:1?ssl_cert_reqs=none",
    ],
)
def test_a_bad_url_is_an_error_at_once_that_does_not_show_its_password(rest):
    with pytest.raises(ValueError, match="percent-encode") as caught:
        Shedder(fleet=f"redis://{rest}")

    assert "secret" not in str(caught.value)


@pytest.mark.parametrize(
    "url",
    [
        "redis://user:p@ss%2F@127.0.0.1:1/2?socket_timeout=3#orders@eu",
        "rediss://127.0.0.1:1?ssl_cert_reqs=none",
        "unix:///run/redis@6.sock?db=1#orders",
    ],
)
def test_every_form_of_url_is_taken(url):
    Shedder(fleet=url)


def test_a_server_that_quotes_the_password_does_not_get_it_logged(monkeypatch, caplog):
    def without_hello(*_, **__):
        raise redis.ResponseError("unknown command 'HELLO', with args beginning with: '3' 'AUTH' 'secret'")

    monkeypatch.setattr(redis.Redis, "execute_command", without_hello)
    shedder = by_hand("redis://:secret@127.0.0.1:1", HOURLY)
    spend(shedder)

    shedder.driver.fleet_sync.exchange()

    assert "HELLO" in caplog.text and "secret" not in caplog.text


def test_neither_numpys_numbers_nor_a_lost_script_or_connection_cost_a_report(server, caplog):
    shedder, client = by_hand(server.url, HOURLY), redis.Redis(port=server.port)

    for tenant in "ab":
        spend(shedder, numpy.float64(3), tenant)
        shedder.driver.fleet_sync.exchange()
        client.script_flush()
        client.client_kill_filter(_type="normal")

    assert len(client.keys("*:tokens:*")) == 2 and "out of reach" not in caplog.text


def test_use_in_one_process_counts_in_another_of_the_same_fleet(server):
    one, two, apart = (by_hand(server.url + name, HOURLY) for name in ("", "", "#other"))
    assert spend(one, 500) and spend(two) and spend(apart)

    for shedder in (one, two, apart):
        shedder.driver.fleet_sync.exchange()

    assert (spend(two), spend(two, tenant="b"), spend(apart)) == (False, True, True)
    client = redis.Redis(port=server.port)
    assert set(client.keys("*default*")) == {b"spillgate:1:default", b"spillgate:1:default:tokens:a"}
    assert all(client.ttl(key) > 0 for key in client.scan_iter())


def test_a_stored_balance_of_format_1_is_read(server):
    redis.Redis(port=server.port).set("spillgate:1:default:tokens:a", f"-500 3.5 {time.time():.6f}")
    shedder = by_hand(server.url, HOURLY)
    spend(shedder)

    shedder.driver.fleet_sync.exchange()

    assert not spend(shedder)


def test_requests_go_on_while_redis_hangs_or_is_down_and_it_is_rejoined(server, caplog):
    shedder = by_hand(server.url, HOURLY)
    spend(shedder)
    server.freeze()
    hanging = threading.Thread(target=shedder.driver.fleet_sync.exchange)
    hanging.start()

    assert spend(shedder, 20) and hanging.is_alive()
    hanging.join()
    server.kill()
    shedder.driver.fleet_sync.exchange()
    assert spend(shedder, 500) and not spend(shedder)
    server.start()
    shedder.driver.fleet_sync.exchange()

    assert redis.Redis(port=server.port).exists("spillgate:1:default:tokens:a")
    assert (caplog.text.count("out of reach"), caplog.text.count("is back")) == (1, 1)


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_a_forked_worker_reports_on_a_thread_of_its_own(server):
    shedder, client = Shedder(tenants=HOURLY, fleet=server.url), redis.Redis(port=server.port)
    spend(shedder, tenant="parent")

    if (child := os.fork()) == 0:
        try:
            spend(shedder, tenant="child")
            time.sleep(60)
        finally:
            os._exit(0)
    try:
        give_up = time.monotonic() + 30
        while len(client.keys("*:tokens:*")) < 2 and time.monotonic() < give_up:
            time.sleep(0.05)
    finally:
        os.kill(child, 9)
        os.waitpid(child, 0)

    assert len(client.keys("*:tokens:*")) == 2


def test_use_during_an_outage_is_charged_afterwards(server):
    one, two = by_hand(server.url, HOURLY), by_hand(server.url, HOURLY)
    server.kill()
    spend(one, 30)
    one.driver.fleet_sync.exchange()
    spend(one, 90)
    one.driver.fleet_sync.exchange()
    server.start()

    spend(two)
    for shedder in (one, two):
        shedder.driver.fleet_sync.exchange()

    balance = redis.Redis(port=server.port).get("spillgate:1:default:tokens:a").split()[0]
    assert float(balance) == pytest.approx(100 - 121, abs=1) and not spend(two)


def test_after_a_failover_it_connects_anew(server):
    shedder, client = by_hand(server.url, HOURLY), redis.Redis(port=server.port)
    spend(shedder)
    shedder.driver.fleet_sync.exchange()

    client.replicaof("127.0.0.1", 9)
    spend(shedder, 50)
    shedder.driver.fleet_sync.exchange()

    assert eventually(lambda: len(client.client_list(_type="normal")) == 1)


def test_a_cluster_stops_start_up(tmp_path):
    options = "--cluster-enabled", "yes", "--cluster-port", str(free_port()), "--dir", str(tmp_path)
    with (
        RedisServer(program("redis-server"), *options) as cluster,
        pytest.raises(ValueError, match="Cluster"),
    ):
        Shedder(fleet=cluster.url)
