"""The examples and `spillgate load --a2a`, on real servers."""

import json

import pytest
from typer.testing import CliRunner

from examples.planner import CARD, mesh
from spillgate.cli.app import app
from spillgate.lab.agents import fault_in
from spillgate.lab.process import serve_asgi


def load(url, text, tmp_path):
    options = [
        "-d",
        text,
        "--rate",
        "20:0.5",
        "--timeout",
        "30",
        "--json",
        "--report",
        str(tmp_path / "r.html"),
    ]
    result = CliRunner().invoke(app, ["load", "--a2a", url, *options])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_planner_completes_jobs_through_its_workers(tmp_path):
    with mesh() as url:
        assert load(url, "0.01", tmp_path)["total"]["served"] == 1


def test_a_task_that_does_not_complete_is_no_goodput(tmp_path):
    with serve_asgi("examples.agent:app", ready_path=CARD) as server:
        found = load(server.url, "soon", tmp_path)

    assert found["errors"] == {"the task was rejected": found["total"]["requests"]}


@pytest.mark.parametrize(
    ("body", "good"),
    [
        ({"result": {"kind": "task", "status": {"state": "completed"}}}, True),
        ({"task": {"status": {"state": "TASK_STATE_COMPLETED"}}}, True),
        ({"result": {"message": {}}}, True),
        ({"task": {"status": {"state": "TASK_STATE_WORKING"}}}, False),
        ({"error": {"code": -32603}}, False),
        ([1], False),
    ],
)
def test_what_counts_as_a_good_answer(body, good):
    assert (fault_in(json.dumps(body).encode()) is None) == good
