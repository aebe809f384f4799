"""`spillgate check`, on a modelled pool in place of the network."""

import heapq
import json
from itertools import count

import pytest
from typer.testing import CliRunner

from spillgate import Shedder
from spillgate.lab.check.trial import HEALTH
from spillgate.lab.records import Fate, Record, Run
from tests.support.commands import app


def pool_behind(cap, hinted=True, slots=10, time=0.05):
    """Stands in for `run_load`. Its backlog outlives a run, as a real one does."""
    free_at, ends, clock = [0.0] * slots, [], [0.0]

    def answer(stream, at, timeout):
        now = clock[0] + at
        if stream.name == HEALTH:
            return 0.001, Fate.SERVED if stream.path == "/health" else Fate.ERROR
        while ends and ends[0] <= now:
            heapq.heappop(ends)
        if len(ends) >= cap:
            return 0.001, Fate.REFUSED
        end = max(now, heapq.heappop(free_at)) + time
        heapq.heappush(free_at, end)
        heapq.heappush(ends, end)
        return min(end - now, timeout), Fate.SERVED if end - now < timeout else Fate.NO_ANSWER

    def run_load(url, streams, *, timeout, **options):
        arrivals = sorted(
            ((at, stream) for stream in streams for at, _ in stream.arrivals(0)), key=lambda pair: pair[0]
        )
        records = [
            Record(each.name, None, at, *answer(each, at, timeout), hinted=hinted) for at, each in arrivals
        ]
        clock[0] += max((record.at + record.latency for record in records), default=0)
        return Run(records, max(stream.seconds for stream in streams))

    return run_load


@pytest.fixture
def check(monkeypatch, tmp_path):
    def invoke(service, *options):
        monkeypatch.setattr("spillgate.lab.check.trial.run_load", service)
        result = CliRunner().invoke(
            app, ["check", "localhost:1", "--json", "--report", str(tmp_path / "r.html"), *options]
        )
        found = json.loads(result.stdout)
        return result.exit_code, found, [each["name"] for each in found["checks"] if not each["passed"]]

    return invoke


@pytest.mark.parametrize(("slots", "time"), [(10, 0.05), (40, 1), (2, 0.004)])
def test_a_capped_service_passes_with_its_capacity_and_knee(check, slots, time):
    status, found, failed = check(pool_behind(2 * slots + 6, slots=slots, time=time))

    assert (status, failed) == (0, [])
    assert found["capacity"] == pytest.approx(slots / time, rel=0.1)
    assert found["knee"] == pytest.approx(slots, rel=0.1)


def test_a_bare_service_fails_all_but_health(check):
    status, found, failed = check(pool_behind(10**9))

    assert (status, len(failed), "health answers" in failed) == (1, 5, False)
    assert found["capacity"] == pytest.approx(200, rel=0.1)


def test_a_missing_retry_after_is_the_only_failure_of_a_plain_cap(check):
    assert check(pool_behind(20, hinted=False))[::2] == (1, ["refusals carry Retry-After"])


def test_a_request_that_timed_out_misses_any_objective(check):
    failed = check(pool_behind(40, slots=2), "--timeout", "0.97", "--objective", "5")[2]

    assert "served within the objective" in failed


@pytest.mark.parametrize("max_rate", ["100", "300"])
def test_it_says_when_it_could_not_overload_the_service(check, max_rate):
    status, found, _ = check(pool_behind(20), "--max-rate", max_rate)

    assert (status, found["result"]) == (3, "could not overload it")


def with_a_quota(requests):
    """Refuses everything after the first few requests."""
    service, sent = pool_behind(20), count()

    def run_load(url, streams, **options):
        run = service(url, streams, **options)
        if streams[0].path is not None:
            return run
        records = [
            each if next(sent) < requests else each._replace(fate=Fate.REFUSED) for each in run.records
        ]
        return Run(records, run.seconds)

    return run_load


@pytest.mark.parametrize(
    ("quota", "options", "message"),
    [
        (10**9, ("--health", "health"), "must start with '/'"),
        (10**9, ("--health", "/helth"), "/helth fails with no load"),
        (15, (), "stopped serving at 8/s"),
    ],
)
def test_what_would_spoil_the_check_stops_it_early(monkeypatch, tmp_path, quota, options, message):
    monkeypatch.setattr("spillgate.lab.check.trial.run_load", with_a_quota(quota))
    monkeypatch.chdir(tmp_path)

    result = CliRunner().invoke(app, ["check", "localhost:1", *options])

    assert result.exit_code == 2
    assert message in result.stderr


def test_a_low_max_rate_binds_every_step(check):
    rates, service = [], pool_behind(10**9, slots=1, time=0.5)

    def noting_rates(url, streams, **options):
        rates.extend(step.rate for step in streams[0].steps)
        return service(url, streams, **options)

    check(noting_rates, "--max-rate", "4")

    assert max(rates) == 4


def test_it_adds_each_checked_route_to_a_file_that_a_shedder_reads(check, tmp_path):
    file = str(tmp_path / "memory.json")
    message = '{"jsonrpc": "2.0", "id": 1, "method": "SendMessage"}'
    tool = '{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "search"}}'
    for options in ((), ("-d", message), ("-d", tool)):
        check(pool_behind(26), "--memory-file", file, *options)
    shedder = Shedder(memory_file=file)

    for route in ("GET /", "message", "tools/call search"):
        with shedder.admit(route=route):
            found = {each.what: each.value for each in shedder.snapshot().memory if each.route == route}
        assert found == pytest.approx({"baseline": 0.05, "capacity": 200}, rel=0.1)


def test_it_writes_over_no_file_that_is_something_else(tmp_path):
    (file := tmp_path / "package.json").write_text("{}")

    result = CliRunner().invoke(app, ["check", "localhost:1", "--memory-file", str(file)])

    assert (result.exit_code, file.read_text()) == (2, "{}") and "is damaged" in result.output


MIX = """
[[requests]]
path = "/search?key=secret"
weight = 3
tier = "Sheddable"

[[requests]]
name = "order"
path = "/orders"
headers = { X-Tenant = "acme" }
body = { items = [1], gift = true }
"""


def test_a_mix_is_sent_as_it_is_written_and_reported_by_route(check, tmp_path):
    (mix := tmp_path / "mix.toml").write_text(MIX)
    service, sent = pool_behind(26), {}

    def run_load(url, streams, **options):
        sent.update((each.name, each) for each in streams)
        return service(url, streams, **options)

    memory = tmp_path / "memory.json"
    status, found, _ = check(run_load, "--mix", str(mix), "-H", "Cookie: a", "--memory-file", str(memory))

    search, order = found["routes"]["GET /search, sheddable"], found["routes"]["order"]
    assert status == 0 and search["offered"] == pytest.approx(3 * order["offered"], rel=0.15)
    assert order["goodput"] == pytest.approx(50, rel=0.15)
    assert (sent["order"].method, json.loads(sent["order"].body)) == ("POST", {"items": [1], "gift": True})
    assert dict(sent["order"].headers) == {
        "content-type": "application/json",
        "cookie": "a",
        "x-tenant": "acme",
    }
    assert set(json.loads(memory.read_text())["baselines"]) == {"GET /search", "POST /orders"}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (MIX.replace("weight", "wieght"), "did you mean 'weight'"),
        (MIX.replace('"/orders', '"orders'), "requests[2]"),
    ],
)
def test_a_mistake_in_a_mix_is_named(tmp_path, text, message):
    (mix := tmp_path / "mix.toml").write_text(text)

    result = CliRunner().invoke(app, ["check", "localhost:1", "--mix", str(mix)])

    assert result.exit_code == 2 and message in " ".join(result.output.split())
