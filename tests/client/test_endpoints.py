"""Routing around a refusal, through every HTTP adapter."""

from spillgate.lab.process import free_port
from tests.support.clients import in_turn, refusal
from tests.support.stub import answer

SECRET = {"authorization": "Bearer secret"}


def test_a_refused_call_goes_to_the_next_endpoint_at_once_and_outside_the_budget(connect, serve, clock):
    full, spare = serve(refusal), serve()
    client = connect(endpoints=[full.url + "/a", spare.url + "/b/"])

    answers = [client.request("POST", full.url + "/a/x?q=1", b"order", headers=SECRET) for _ in range(60)]

    assert {response.status_code for response in answers} == {200}
    assert clock.waits == []
    assert len(full.seen) < 55
    seen = spare.seen[0]
    assert (seen.path, seen.body, seen.headers["authorization"]) == ("/b/x?q=1", b"order", "Bearer secret")
    assert seen.headers["host"] == spare.url.removeprefix("http://")


def test_an_unreachable_endpoint_is_passed_over(connect, serve):
    dead, spare = f"http://127.0.0.1:{free_port()}", serve()

    assert connect(endpoints=[dead, spare.url]).request("POST", dead, b"order").status_code == 200


def test_a_post_that_may_have_begun_goes_nowhere_else(connect, serve):
    unsure, spare = serve(in_turn(answer(503))), serve()

    connect(endpoints=[unsure.url, spare.url]).request("POST", unsure.url, b"order")

    assert spare.seen == []


def test_a_call_to_an_unlisted_host_stays_there(connect, serve):
    stranger, one, two = serve(refusal), serve(), serve()

    connect(endpoints=[one.url, two.url]).get(stranger.url, headers=SECRET)

    assert one.seen == two.seen == []


def test_each_endpoints_hint_binds_it_alone(connect, serve, clock):
    slow = serve(in_turn(answer(503, "Retry-After: 20\r\n")))
    quick = serve(in_turn(answer(503, "Retry-After: 1\r\n")))

    assert connect(endpoints=[slow.url, quick.url]).get(slow.url).status_code == 200
    assert (len(slow.seen), len(quick.seen)) == (1, 2)
    assert 1 <= clock.now <= 3


def test_a_redirect_to_another_host_carries_no_credentials(connect, serve):
    stranger = serve()
    full, spare = serve(refusal), serve(in_turn(answer(302, f"Location: {stranger.url}/\r\n")))
    client = connect(endpoints=[full.url, spare.url])
    client.inner.follow_redirects = True

    client.get(full.url, headers=SECRET)

    assert [seen.headers["authorization"] for seen in stranger.seen] == [None]


def test_a_relative_redirect_stays_with_the_endpoint_that_answered(connect, serve):
    full, spare = serve(refusal), serve(in_turn(answer(303, "Location: /orders/1\r\n")))
    client = connect(endpoints=[full.url, spare.url])
    client.inner.follow_redirects = True

    client.request("POST", full.url + "/orders", b"order", headers=SECRET)

    assert len(full.seen) == 1
    assert (spare.seen[1].path, spare.seen[1].headers["authorization"]) == ("/orders/1", "Bearer secret")
