import json

import pytest

from spillgate.lab.agents import agent_stream, fault_in
from spillgate.lab.plan import LoadError, Step
from spillgate.lab.process import free_port
from tests.support.stub import answer, stub_server

CARD = json.dumps({"url": "http://agent.invalid/rpc"}).encode()


def card(request):
    return b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(CARD), CARD)


def stream(url, *headers):
    return agent_stream(url, "hello", headers=headers, steps=[Step(1, 1)])


@pytest.mark.parametrize(
    ("given", "asked"),
    [
        ("", "/.well-known/agent-card.json"),
        ("/café/?key=1", "/caf%C3%A9/.well-known/agent-card.json?key=1"),
        ("/card.json?key=1", "/card.json?key=1"),
    ],
)
def test_the_card_is_asked_for_as_any_other_url_is(given, asked):
    with stub_server(card) as stub:
        assert stream(stub.url + given, ("X-Team", "☃"), ("Accept", "")).path == "/rpc"

    assert [(request.path, request.headers["Accept"]) for request in stub.seen] == [(asked, None)]


@pytest.mark.parametrize(
    ("reply", "header", "message"),
    [
        (answer(404), "a", "answered 404"),
        (answer(200), "a", "not JSON"),
        (answer(200), "a\r", "X-Key holds a line break"),
        (b"not http\r\n", "a", "not HTTP"),
    ],
)
def test_a_card_that_cannot_be_read_is_explained_without_the_query(reply, header, message):
    with stub_server(lambda request: reply) as stub, pytest.raises(LoadError, match=message) as caught:
        stream(stub.url + "?key=hunter2", ("X-Key", header))

    assert "hunter2" not in str(caught.value)


def test_an_agent_that_is_not_running_is_explained():
    with pytest.raises(LoadError, match=r"/: connection refused$"):
        stream(f"127.0.0.1:{free_port()}")


def test_a_null_field_counts_as_absent():
    def fault(state):
        result = {"message": None, "task": {"status": {"state": state}}}
        return fault_in(json.dumps({"error": None, "result": result}).encode())

    assert fault("TASK_STATE_COMPLETED") is None
    assert fault("TASK_STATE_FAILED") == "the task was failed"
