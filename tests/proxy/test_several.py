"""Several upstreams: who gets a request, and when it goes on to another."""

import asyncio
from collections import Counter

import pytest

from spillgate import Reason, Shedder, ShedMiddleware
from spillgate.testing import refusing
from tests.support.network import Service, is_idle, networked
from tests.support.virtual import now, settle

PORTS = 9000, 9001, 9002


def serve_three(net, seconds=0.0):
    services, guards = [Service(name, seconds) for name in "abc"], [Shedder(clock=now) for _ in PORTS]
    for port, service, guard in zip(PORTS, services, guards, strict=True):
        net.serve(port, ShedMiddleware(service, shedder=guard))
    return services, guards


@networked
async def test_the_one_with_fewest_in_flight_gets_the_next_and_equals_take_turns(net):
    services, _ = serve_three(net, 1)
    await net.proxy(*PORTS)
    assert {(await net.call()).headers["x-served-by"] for _ in range(3)} == set("abc")

    services[0].seconds = 100
    calls = []
    for _ in range(30):
        calls.append(net.start())
        await asyncio.sleep(0.6)

    assert Counter(each.headers["x-served-by"] for each in await asyncio.gather(*calls))["a"] == 1


@pytest.mark.parametrize("size", [5, 500_000])
@networked
async def test_a_post_goes_on_from_one_that_refuses_and_one_that_is_dead(net, size):
    services, guards = serve_three(net)
    net.kill(9001)
    shedder = await net.proxy(*PORTS)
    bodies = [bytes([number]) * size for number in range(6)]

    with refusing(guards[0]):
        for body in bodies:
            assert (await net.call("POST", data=bytearray(body))).body == body
            await asyncio.sleep(2)

    assert [each.body for each in services[2].seen] == bodies and is_idle(shedder)


@networked
async def test_a_post_goes_on_from_one_that_never_accepts(net):
    serve_three(net)
    await net.proxy(9000, 9001)
    net.kill(9001)
    net.black_holes.add(9001)

    for _ in range(20):
        assert (await net.call("POST", data=b"x")).status == 200
        await asyncio.sleep(0.25)

    assert now() < 5 + 7


@pytest.mark.parametrize("dead", PORTS)
@networked
async def test_when_all_turn_it_away_the_caller_gets_a_refusal_with_its_promise(net, dead):
    _, guards = serve_three(net)
    net.kill(dead)
    await net.proxy(*PORTS)

    with refusing(guards[0]), refusing(guards[1]), refusing(guards[2]):
        response = await net.call("POST", data=b"x", headers={"spillgate-attempt-id": "a1"})

    assert (response.status, response.headers["spillgate-attempt-id"]) == (503, "a1")
    assert response.headers["spillgate-refused"] == "overload" and "retry-after" in response.headers


@networked
async def test_the_upstream_whose_refusal_reached_the_caller_gets_calls_again(net):
    services, guards = serve_three(net)
    await net.proxy(*PORTS)
    with refusing(guards[0]), refusing(guards[1]), refusing(guards[2]):
        assert (await net.call("POST", data=b"x")).status == 503

    await asyncio.sleep(2)
    for _ in range(6):
        await net.call("POST", data=b"x")

    assert [len(each.seen) for each in services] == [2, 2, 2]


@pytest.mark.parametrize("sent", [b"HTTP/1.1 503 X\r\nspillgate-refused: overload\r\n\r\n", b""])
@pytest.mark.parametrize(("method", "attempts"), [("POST", 1), ("GET", 2)])
@networked
async def test_without_a_promise_only_an_idempotent_request_is_sent_again(net, sent, method, attempts):
    heads = [net.serve_bytes(port, lambda head: sent) for port in PORTS[:2]]
    await net.proxy(*PORTS[:2])

    response = await net.call(method)

    assert len(heads[0] + heads[1]) == attempts and "spillgate-refused" not in response.headers


@networked
async def test_a_refusal_after_a_broken_attempt_promises_nothing(net):
    _, guards = serve_three(net)
    heads = net.serve_bytes(9001, lambda head: b"")
    await net.proxy(9000, 9001)

    with refusing(guards[0]):
        response = await net.call("PUT", headers={"spillgate-attempt-id": "a1"})

    assert (len(heads), response.status) == (1, 503) and "spillgate-refused" not in response.headers


@networked
async def test_a_quota_is_not_tried_elsewhere(net):
    services, guards = serve_three(net)
    await net.proxy(9000, 9001)

    with refusing(guards[1], reason=Reason.QUOTA):
        assert (await net.call("POST")).headers["spillgate-refused"] == "quota"
    assert not services[0].seen


@networked
async def test_a_body_too_long_to_keep_is_not_sent_again_in_part(net):
    async def late_refusal(scope, receive, send):
        while (await receive()).get("more_body"):
            pass
        await ShedMiddleware(None, shedder=guard)(scope, receive, send)

    guard = Shedder(clock=now)
    net.serve(9000, other := Service())
    net.serve(9001, late_refusal)
    await net.proxy(9000, 9001)

    with refusing(guard):
        assert (await net.call("POST", data=bytearray(3_000_000))).status == 503
    assert not other.seen and not other.hang_ups


@networked
async def test_killing_one_loses_only_what_ran_on_it_and_it_is_used_again_when_back(net):
    services, _ = serve_three(net, 0.1)
    shedder = await net.proxy(*PORTS)
    calls = []
    for number in range(600):
        if number == 100:
            net.kill(9000)
        if number == 200:
            net.serve(9000, back := Service("back", 0.1))
        calls.append(net.start("POST", data=b"%d" % number))
        await asyncio.sleep(0.03)

    statuses = Counter(each.status for each in await asyncio.gather(*calls))
    await settle()
    assert statuses[502] == len(services[0].hang_ups) > 0 and statuses[200] == 600 - statuses[502]
    runs = Counter(each.body for service in [*services, back] for each in service.seen)
    assert set(runs.values()) == {1} and len(back.seen) > 80 and is_idle(shedder)
