"""The throttle, the breaker and the deadline, through every HTTP adapter."""

from contextlib import suppress

import pytest

import spillgate
from spillgate.client.httpx import Client
from tests.support.clients import TRANSPORT_ERRORS, in_turn
from tests.support.stub import Last, answer


def first_local(call):
    return next(
        response for response in (call() for _ in range(200)) if "spillgate-local" in response.headers
    )


def test_a_local_refusal_looks_like_the_servers_own(connect, serve):
    server, client = serve(lambda request: answer(429, "Retry-After: 4\r\n")), connect(attempts=1)

    response = first_local(lambda: client.get(server.url))

    assert (response.status_code, response.json()["reason"]) == (429, "overload")
    assert response.headers["spillgate-local"] == "throttle"
    assert response.headers["spillgate-refused"] == "overload"
    assert 4 <= int(response.headers["retry-after"]) <= 6
    with pytest.raises(Exception, match="429"):
        response.raise_for_status()


@pytest.mark.parametrize(
    ("flooded", "other"),
    [({"criticality": "sheddable"}, {"criticality": "critical"}), ({"tenant": "a"}, {"tenant": "b"})],
)
def test_one_tier_or_tenant_does_not_block_another(connect, serve, flooded, other):
    server, client = serve(lambda request: answer(503 if request.path == "/no" else 200)), connect(attempts=1)
    with spillgate.context(**flooded):
        refused = [client.get(server.url + "/no") for _ in range(100)]

    with spillgate.context(**other):
        served = [client.get(server.url).status_code for _ in range(10)]

    assert sum("spillgate-local" in response.headers for response in refused) > 20
    assert served == [200] * 10


def test_one_api_keys_rate_limit_does_not_block_another(connect, serve):
    server = serve(lambda request: answer(429 if request.headers["x-api-key"] == "a" else 200))
    client = connect(attempts=1)
    refused = [client.get(server.url, headers={"x-api-key": "a"}) for _ in range(100)]

    served = [client.get(server.url, headers={"x-api-key": "b"}).status_code for _ in range(10)]

    assert sum("spillgate-local" in response.headers for response in refused) > 20
    assert served == [200] * 10


def test_a_new_clients_third_call_is_sent_after_two_have_failed(connect, serve):
    server, client = serve(lambda request: answer() if request.path == "/third" else Last(b"")), connect()
    for _ in range(2):
        with suppress(*TRANSPORT_ERRORS):
            client.get(server.url)

    assert client.get(server.url + "/third").status_code == 200


def test_the_breaker_opens_on_failures_and_a_probe_closes_it(connect, serve, clock):
    server, client = serve(in_turn(*[answer(500)] * 10)), connect()

    causes = [client.get(server.url).headers.get("spillgate-local") for _ in range(12)]
    clock.now += 1

    assert causes == [None] * 10 + ["breaker"] * 2
    assert [client.get(server.url).status_code for _ in range(2)] == [200, 200]


def test_a_call_past_its_deadline_is_not_sent_and_opens_no_breaker(connect, serve, clock):
    server, client = serve(), connect()

    with spillgate.context(time_left=0, clock=clock):
        late = [client.get(server.url) for _ in range(30)]

    assert {(response.status_code, response.headers["spillgate-local"]) for response in late} == {
        (408, "deadline")
    }
    assert client.get(server.url).status_code == 200
    assert len(server.seen) == 1


def test_a_fallback_stands_in_for_a_refusal_but_not_for_an_error(connect, serve):
    server, seen = serve(in_turn(answer(503, "Retry-After: 99\r\n"), answer(404))), []

    def degrade(request, refused):
        seen.append((request.method, refused.retry_after, refused.local))
        return client.response(203)

    client = connect(fallback=degrade)

    assert [client.get(server.url).status_code for _ in range(2)] == [203, 404]
    assert seen == [("GET", 99, False)]


def test_a_forwarded_attempt_number_costs_nothing_at_a_healthy_server(connect, serve):
    server, client = serve(), connect()

    answers = [client.get(server.url, headers={"x-envoy-attempt-count": "2"}) for _ in range(20)]

    assert {response.status_code for response in answers} == {200}


def test_a_local_refusal_can_be_streamed():
    with (
        Client(verify=False) as client,
        spillgate.context(time_left=0),
        client.stream("GET", "http://next") as late,
    ):
        assert b"deadline" in b"".join(late.iter_raw())
