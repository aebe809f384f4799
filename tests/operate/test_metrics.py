"""What the exporters say, in virtual time."""

import asyncio
import os
import subprocess
import sys
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import InMemoryMetricReader
from prometheus_client import CollectorRegistry
from prometheus_client.multiprocess import MultiProcessCollector
from prometheus_client.parser import text_string_to_metric_families

from spillgate import Backoff, Reason, Refused, Shedder, Tenant
from spillgate.observe import otel, prometheus
from spillgate.observe.catalog import Source
from tests.support.traffic import Traffic
from tests.support.virtual import now, virtual


def scraped(**options):
    """A shedder, and a function that sums a metric's samples with some labels."""
    shedder, registry = (
        Shedder(clock=lambda: now() if asyncio._get_running_loop() else 0.0, **options),
        CollectorRegistry(),
    )
    prometheus.export(shedder, registry=registry)
    return shedder, totals_of(registry)


def totals_of(registry):
    def total(name, **labels):
        samples = (sample for family in registry.collect() for sample in family.samples)
        return sum(
            s.value for s in samples if s.name == f"spillgate_{name}" and labels.items() <= s.labels.items()
        )

    return total


async def flood(shedder, rate, seconds, cost=0.1):
    traffic = Traffic(shedder, now() + seconds, slots=10)
    traffic.send(None, rate, cost)
    await traffic.finish()
    return traffic


@virtual
async def test_counters_equal_the_callers_own_tally_and_latency_is_of_served_requests_alone():
    shedder, total = scraped(limit=10)

    traffic = await flood(shedder, 400, 10)

    offered, served = traffic.offered.total(), traffic.served.total()
    assert total("requests_offered_total", lane="default", criticality="critical") == offered
    assert total("requests_admitted_total") == total("requests_finished_total", outcome="good") == served
    assert total("requests_refused_total", mode="enforce") == offered - served > 0
    assert total("served_duration_seconds_count") == served
    assert total("served_duration_seconds_bucket", le="0.025") == 0
    assert (total("limit"), total("in_flight"), total("queued")) == (10, 0, 0)


@pytest.mark.parametrize("limit", [None, 10, 15])
@virtual
async def test_demand_keeps_rising_while_work_is_refused_and_is_remembered_afterwards(limit):
    shedder, total = scraped(limit=limit)
    await flood(shedder, 50, 5)
    assert total("capacity_known") == (limit is not None)

    for load in (2, 4, 0.5):
        traffic = asyncio.create_task(flood(shedder, 100 * load, 16))
        await asyncio.sleep(15)
        assert total("demand") == pytest.approx(load, rel=0.2 if load > 1 else 0.4)
        await traffic


@virtual
async def test_late_work_and_waiters_that_leave_are_counted_apart():
    shedder, total = scraped(limit=1, max_wait=60)

    async def work():
        async with shedder.admit(time_left=3):
            await asyncio.sleep(5)

    running, waiting = asyncio.create_task(work()), asyncio.create_task(work())
    await asyncio.sleep(1)
    waiting.cancel()
    await running

    assert total("requests_finished_total", outcome="late") == total("requests_abandoned_total") == 1
    assert total("requests_finished_total", outcome="good") == 0


@pytest.mark.parametrize(("patience", "early"), [(0.5, 1), (1.01, 0)])
@virtual
async def test_a_retry_before_its_hint_is_early(patience, early):
    shedder, total = scraped(limit=1, max_wait=0)

    async def attempt(number):
        with pytest.raises(Refused) as caught:
            await shedder.admit(attempt=number).__aenter__()
        return caught.value.retry_after

    async with shedder.admit():
        await asyncio.sleep(patience * await asyncio.create_task(attempt(1)))
        await asyncio.create_task(attempt(2))

    assert (total("requests_retries_total"), total("requests_early_retries_total")) == (1, early)


@virtual
async def test_a_refusal_beside_a_free_slot_is_known_to_be_false():
    shedder, total = scraped(limit=10)

    async def work():
        async with shedder.admit(criticality="sheddable"):
            await asyncio.sleep(2)

    tasks = []
    for _ in range(1000):
        tasks.append(asyncio.create_task(work()))
        await asyncio.sleep(0.03)
    await asyncio.gather(*tasks, return_exceptions=True)

    assert 0 < total("refusals_false_total", evidence="slot_free") <= total("requests_refused_total")


@virtual
async def test_refusals_under_a_limit_that_proves_too_low_are_known_to_be_false():
    shedder, total = scraped()

    free_at = [0.0] * 10

    async def flooded_and_then_only_slower():
        async with shedder.admit():
            free_at.sort()
            free_at[0] = max(now(), free_at[0]) + 0.1
            await asyncio.sleep(free_at[0] - now() if now() < 10 else 0.5)

    tasks = []
    while now() < 30:
        tasks.append(asyncio.create_task(flooded_and_then_only_slower()))
        await asyncio.sleep(0.02 if now() < 4 else 0.003)
    await asyncio.gather(*tasks, return_exceptions=True)

    assert 0 < total("refusals_false_total", evidence="experiment") < total("requests_refused_total")


@virtual
async def test_shadow_mode_is_a_label_of_its_own_and_counters_do_not_fall_when_it_ends(caplog):
    shedder, total = scraped(limit=10, mode="shadow")
    await flood(shedder, 200, 5)
    would = total("requests_refused_total", mode="shadow")

    shedder.update(mode="enforce")
    await flood(shedder, 200, 15)

    assert "would have refused" in next(line for line in caplog.messages if "stopped" in line)
    assert total("requests_refused_total", mode="shadow") == would == shedder.snapshot().would_refuse > 0
    assert total("requests_refused_total", mode="enforce") == shedder.snapshot().refused > 0


def test_refusals_name_their_route_up_to_a_bound():
    shedder, total = scraped(limit=1, max_wait=0)

    def refused(route):
        with pytest.raises(Refused), shedder.admit(route=route):
            pass

    with shedder.admit(), ThreadPoolExecutor(1) as elsewhere:
        list(elsewhere.map(refused, ["search", *(f"r{number}" for number in range(99)), "search"]))

    assert total("requests_refused_by_route_total", route="search", reason="overload") == 2
    assert total("requests_refused_by_route_total", route="(other)") == 1


def test_labels_stay_bounded_whatever_callers_send():
    shedder, backoff = Shedder(tenants={"*": Tenant()}), Backoff()
    source = Source([shedder])

    for number in range(2000):
        with shedder.admit(route=f"r{number}", lane=f"l{number}", tenant=f"t{number}"):
            backoff.guard(f"host{number}")(lambda: None)()

    assert max(map(len, source.read().values())) <= 64 * len(Reason)
    assert len(source.read()["client.budget"]) <= 51


def test_a_registry_knows_our_names_before_any_scrape():
    registry = CollectorRegistry()
    prometheus.export(Shedder(), registry=registry)

    (family,) = registry.restricted_registry(["spillgate_processes"]).collect()
    assert family.samples[0].value == 1
    with pytest.raises(ValueError, match="Duplicated"):
        prometheus.export(Shedder(), registry=registry)


WORKER = """
import atexit, os
from spillgate import Backoff, Shedder
from spillgate.observe import prometheus

write = atexit._run_exitfuncs
def serve(shedder, count):
    for _ in range(count):
        with shedder.admit():
            pass
"""


def shared_files_after(script, folder):
    """The library chooses its mode when it is imported, so this takes a process."""
    env = {**os.environ, "PROMETHEUS_MULTIPROC_DIR": str(folder)}
    subprocess.run([sys.executable, "-c", WORKER + script], env=env, check=True, timeout=60)
    return totals_of(MultiProcessCollector(None, folder))


def test_with_several_workers_a_second_export_adds_to_the_first(tmp_path):
    script = """
one, two = Shedder(), Shedder()
prometheus.export(one)
prometheus.export(one, two)
serve(one, 3), serve(two, 4)
prometheus._writers[0].write()
serve(two, 1)
"""
    total = shared_files_after(script, tmp_path)

    assert (total("requests_offered_total"), total("processes")) == (8, 1)


@pytest.mark.parametrize(("served", "processes"), [(0, 1), (2, 2)])
def test_a_parent_that_only_preloads_the_app_is_no_worker(tmp_path, served, processes):
    script = f"""
prometheus.export(shedder := Shedder(limit=5))
serve(shedder, {served})
prometheus._writers[0].write()
if not os.fork():
    serve(shedder, 3)
    write()
    os._exit(0)
os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOWAIT)  # unreaped, it counts as alive
"""
    total = shared_files_after(script, tmp_path)

    assert total("requests_offered_total") == served + 3
    assert (total("processes"), total("limit")) == (processes, 5 * processes)


def test_the_gauges_of_a_dead_worker_that_only_made_calls_go(tmp_path):
    script = """
prometheus.export()
if not os.fork():
    (backoff := Backoff()).guard("upstream")(lambda: None)()
    write()
    os._exit(0)
os.wait()
"""
    total = shared_files_after(script, tmp_path)

    assert (total("client_attempts_total"), total("client_budget")) == (1, 0)


def test_opentelemetry_has_the_same_counts_and_a_sample_of_the_latencies(monkeypatch):
    periodics = []
    monkeypatch.setattr(
        "spillgate.system.threads.PeriodicTask.start", lambda periodic: periodics.append(periodic)
    )
    reader, shedder = InMemoryMetricReader(), Shedder()
    otel.export(shedder, meter_provider=MeterProvider([reader]))
    for _ in range(1000):
        with shedder.admit():
            pass

    periodics[0]._work()

    (scope,) = reader.get_metrics_data().resource_metrics[0].scope_metrics
    points = {metric.name: metric.data.data_points for metric in scope.metrics}
    (offered,) = points["spillgate.requests.offered"]
    assert (offered.value, offered.attributes["criticality"]) == (1000, "critical")
    assert 90 <= points["spillgate.served.duration"][0].count <= 110


@virtual
async def test_a_hook_that_raises_fails_no_request_and_is_logged_once(caplog):
    seen = Counter()

    def hook(event):
        seen[type(event).__name__] += 1
        raise RuntimeError

    traffic = await flood(Shedder(on_event=hook, clock=now), 200, 40)

    assert traffic.served.total() > 3500
    assert {"SheddingStarted", "SheddingContinues", "LimitChanged"} <= seen.keys()
    assert caplog.text.count("on_event function failed") == 1


@virtual
async def test_the_summary_names_the_routes_and_tenants_most_refused(caplog):
    traffic = Traffic(Shedder(limit=1, clock=now), 35)
    traffic.send("line\nbreak", 50, 0.1)

    await traffic.finish()

    (summary,) = [record.message for record in caplog.records if "continues" in record.message]
    assert "most refused tenants: 'line\\nbreak'" in summary


def test_opentelemetry_gives_prometheus_the_names_and_labels_that_the_alerts_use():
    script = """
import prometheus_client, spillgate
from opentelemetry.exporter.prometheus import PrometheusMetricReader
from opentelemetry.sdk.metrics import MeterProvider
from spillgate.observe import otel

otel.export(shedder := spillgate.Shedder(), meter_provider=MeterProvider([PrometheusMetricReader()]))
shedder.admit()(print)()
print(prometheus_client.generate_latest().decode())
"""
    text = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    labels = {
        each.name: each.labels for family in text_string_to_metric_families(text) for each in family.samples
    }

    assert {"mode", "criticality", "reason"} <= labels["spillgate_requests_refused_total"].keys()
    assert {
        "spillgate_demand",
        "spillgate_capacity_known",
        "spillgate_processes",
        "spillgate_in_flight",
    } <= labels.keys()
