import re
import tomllib
from pathlib import Path

import pytest

from spillgate import Criticality
from spillgate.files.reading import InputError
from spillgate.lab.sim.engine import run
from spillgate.lab.sim.files import read_scenario, shipped
from spillgate.lab.sim.workload import draw

SCENARIO = """\
title = "Café"
duration = 10

[bottlenecks.db]
kind = "pool"
size = 2

[[routes]]
name = "query"
bottleneck = "db"
service_time = 0.1
timeout = 1
rate = 5
"""


@pytest.fixture
def read(tmp_path):
    def read(text, encoding="utf-8"):
        (tmp_path / "scenario.toml").write_bytes(text.encode(encoding))
        return read_scenario(tmp_path / "scenario.toml")

    return read


def test_another_encoding_is_named_as_the_cause(read):
    with pytest.raises(InputError, match="UTF-8"):
        read(SCENARIO, "utf-16")


def test_a_file_from_windows_reads_the_same(read):
    assert read(SCENARIO.replace("\n", "\r\n"), "utf-8-sig") == read(SCENARIO)
    assert read(SCENARIO).title == "Café"


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [
        ("timeout", "timout", "routes[1].timout: unknown key; did you mean 'timeout'?"),
        ("size", "Size", "bottlenecks.db.Size: unknown key; did you mean 'size'?"),
        ("[[routes]]", "[[route]]", "did you mean 'routes'?"),
        ("[[routes]]", "[routes]", "[[routes]], in double brackets"),
        ("[bottlenecks.db]", "[bottlenecks]", "as in [bottlenecks.NAME]"),
        ("rate = 5", "trace = {file = 'a', wrok = 'b'}", "did you mean 'work'?"),
        ("rate = 5", "rate = 5\nmeasure_from = 1", "belongs at the top"),
        ("timeout = 1", "", "routes[1].timeout: this key is required"),
        ("timeout = 1", "timeout = 1s", "line 12"),
        ("timeout = 1", "timeout = -1", "routes[1].timeout: must be greater than 0; got -1"),
        ("timeout = 1", "timeout = nan", "routes[1].timeout"),
        ("rate = 5", "rate = true", "routes[1].rate: cannot be true or false"),
        ("rate = 5", "rate = 5\ncallers = 2", "routes[1]: give exactly one of"),
        ("rate = 5", "rate = 5\ncriticality = 1", "one of critical_plus"),
        ('"db"', '"bd"', "there is no 'bd'"),
        ("duration = 10", "format = 2\nnovelty = 1", "format: must be 1"),
        pytest.param("size = 2", "#" * 1_000_000, "1,000,000 bytes", id="too large"),
    ],
)
def test_a_mistake_is_named(read, right, wrong, message):
    with pytest.raises(InputError, match=re.escape(message)):
        read(SCENARIO.replace(right, wrong))


def test_a_trace_is_found_beside_its_scenario(read, tmp_path):
    (tmp_path / "calls.csv").write_text("at\n5\n7\n99\n")

    load = draw(read(SCENARIO.replace("rate = 5", "trace.file = 'calls.csv'")), seed=0)

    assert (load.times, load.late) == ([0, 2], 1)


@pytest.mark.parametrize("name", shipped())
def test_a_shipped_scenario_is_valid_and_small(name):
    scenario = read_scenario(shipped()[name])

    assert scenario.title
    assert len(draw(scenario, seed=0).times) < 50_000


def test_the_manuals_example_is_valid(read):
    manual = (Path(__file__).parents[2] / "docs/simulator.md").read_text(encoding="utf-8")

    assert read(re.search(r"```toml\n(.*?)```", manual, re.DOTALL)[1]).routes


FORMAT_1 = """
format = 1
title = "Every key of the first release"
duration = 20
measure_from = 2

[bottlenecks]
db = { kind = "pool", size = 4 }
cores = { kind = "cpu", size = 2, thrash = 0.1 }
gpu = { kind = "batch", size = 8, slowdown = 3 }

[[routes]]
name = "query"
bottleneck = "db"
service_time = 0.1
spread = 0.2
criticality = "sheddable"
tenant = "acme"
timeout = 2
send_deadline = true
on_timeout = "cancel"
behaviour = "patient"
rate = 10
burst = 2
start = 1

[[routes]]
name = "loop"
bottleneck = "cores"
service_time = 0.1
timeout = 2
callers = 3
think = 0.5

[[routes]]
name = "crowd"
service_time = 0.1
timeout = 2
at_once = 5
start = 3

[[routes]]
name = "generate"
bottleneck = "gpu"
service_time = 0.1
timeout = 9

[routes.trace]
file = "calls.csv"
time = "ms"
time_scale = 0.001
work = "tokens"
work_scale = 0.01
decimal_comma = true
day_first = true

[[changes]]
at = 5
over = 2
route = "query"
rate = 20
service_time = 0.05

[[changes]]
at = 8
bottleneck = "db"
size = 6

[[changes]]
at = 12
pause = 0.5
"""


def test_a_scenario_of_format_1_is_read_whole_and_runs(read, tmp_path):
    (tmp_path / "calls.csv").write_text("ms;tokens\n0;1,5\n4000;20\n6000;30\n")
    stored = tomllib.loads(FORMAT_1)
    stored["routes"][0]["criticality"] = Criticality.SHEDDABLE
    stored["routes"][3]["trace"]["file"] = tmp_path / "calls.csv"

    scenario = read(FORMAT_1)
    result = run(draw(scenario, seed=0))

    assert scenario.model_dump(exclude_unset=True) == stored
    assert [result.summary(0, route=each.name).served for each in scenario.routes] == [1, 1, 1, 1]
