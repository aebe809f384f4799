"""Whatever a parser is given, it returns a sound value or a message that is fit to show.

A longer run, with new seeds: pytest -m hypothesis --hypothesis-profile=long
"""

import json
import re
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from spillgate import Reason
from spillgate.config import file as settings
from spillgate.files.reading import InputError
from spillgate.lab.agents import fault_in
from spillgate.lab.sim import files, trace
from spillgate.lab.sim.scenario import Trace
from spillgate.terms import Refusal
from spillgate.wire import a2a, grpc, mcp
from tests.support.damage import ODD_VALUES, damaged

MANUAL = Path(__file__).parent.parent / "docs/operating.md"
SETTINGS = re.findall(rb"```toml\n(.*?)```", MANUAL.read_bytes(), re.DOTALL)
SCENARIOS = [path.read_bytes() for path in files.shipped().values()]
TRACES = [
    b"time,tokens\n0.5,10\n1.25,300\n2,7\n",
    b"Calls\n\ntime;tokens\n2024-01-13 10:00:00;10\n13/01/2024 10:00:01 +01:00;20\n",
]
MESSAGES = [
    b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "add"}}',
    b'{"id": "a", "result": {"task": {"status": {"state": "TASK_STATE_COMPLETED"}}}}',
    b'{"id": 1, "error": {"code": -32000}}',
]


@pytest.fixture(scope="module")
def file(tmp_path_factory):
    return tmp_path_factory.mktemp("parsers") / "input"


def read_trace(file):
    return trace.read_trace(Trace(file=file, time="time", work="tokens"))


@pytest.mark.parametrize(
    ("read", "samples"), [(settings.read_file, SETTINGS), (files.read_scenario, SCENARIOS)]
)
@given(data=st.data())
def test_a_damaged_toml_file_is_read_or_named_in_one_line(file, read, samples, data):
    file.write_bytes(data.draw(damaged(samples)))

    try:
        read(file)
    except InputError as error:
        assert str(error).startswith(str(file)) and "\n" not in str(error)


@given(damaged(TRACES))
@example(b"\0,tokens\n0.5,10\n1.25,300\n2,7\n")
def test_a_damaged_trace_is_refused_or_gives_times_in_order(file, text):
    file.write_bytes(text)

    with suppress(InputError):
        times, work = read_trace(file)
        assert times[0] == 0 and (np.diff(times) >= 0).all() and (work >= 0).all()
        assert np.isfinite([times, work]).all()


@given(
    st.dictionaries(
        st.sampled_from(
            [*settings.Settings.model_fields, "http__status", "lanes__a", "tenants__a__weight", "_"]
        ),
        st.sampled_from(ODD_VALUES).map(lambda value: value.decode("latin-1")) | st.text(max_size=8),
        max_size=3,
    )
)
def test_odd_variables_are_read_or_named(variables):
    try:
        assert set(settings.read_variables(variables)) <= set(settings.Settings.model_fields)
    except InputError as error:
        assert "SPILLGATE_*" in str(error)


@given(damaged(MESSAGES))
@example(b'{"error": {"code": 1e999}}')
def test_a_peek_at_a_damaged_body_never_fails_and_its_refusal_is_json(body):
    envelope = mcp.read_envelope(body)

    assert json.loads(mcp.rpc_error(Refusal(Reason.OVERLOAD, 1), 503, envelope.id))["id"] == envelope.id
    assert a2a.kind_of("POST", "/", body) is a2a.CallKind.MESSAGE
    assert fault_in(body) is not None or b"COMPLETED" in body


@given(st.text(max_size=20), st.text(max_size=20))
def test_odd_grpc_trailers_never_give_a_wrong_wait_or_a_promise(pushback, reason):
    reply = grpc.read_status(
        "RESOURCE_EXHAUSTED", [(grpc.PUSHBACK, pushback), ("spillgate-refused", reason)], "id"
    )

    assert not reply.untouched and (reply.retry_after is None or reply.retry_after == int(pushback) / 1000)


@pytest.mark.parametrize(
    ("read", "limit"),
    [
        (settings.read_file, settings.MAX_BYTES),
        (files.read_scenario, files.MAX_BYTES),
        (read_trace, trace.MAX_BYTES),
    ],
)
def test_a_file_past_its_limit_is_refused_with_the_limit(file, read, limit):
    with file.open("wb") as sparse:
        sparse.truncate(limit + 1)

    with pytest.raises(InputError, match=f"more than {limit:,} bytes"):
        read(file)
