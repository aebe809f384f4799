"""A call on a calm channel takes a short cut. Nothing that its caller or its destination sees may change."""

from contextlib import closing
from random import Random

import httpx
import pytest

import spillgate
from spillgate import Backoff
from spillgate.backoff.call import calm_channel
from spillgate.client import caller
from spillgate.client.httpx import Client
from spillgate.system import chance
from tests.support.clients import Clock

TROUBLES = [503, 429, 500, 404, httpx.ConnectError, httpx.ReadTimeout, KeyboardInterrupt]


def play(seed):
    """Spells of health and of trouble. Returns all that was sent and answered, and when."""
    random, clock, log = Random(seed), Clock(), []
    chance._generator.seed(seed)

    def answer(request):
        log.append((clock.now, request.method, sorted(request.headers.items())))
        clock.now += 0.01
        if not isinstance(reply := random.choice(TROUBLES) if random.random() < trouble else 200, int):
            raise reply("trouble")
        return httpx.Response(reply, headers={"Retry-After": "1"})

    backoff = Backoff(clock=clock, sleep=clock.sleep)
    with closing(Client(transport=httpx.MockTransport(answer), backoff=backoff)) as client:
        for trouble in [0, 0.9, 0, 0.05, 0, 0.5, 0]:  # noqa: B007 (`answer` reads it)
            for _ in range(120):
                clock.now += random.choice([0.01, 2])
                method, key = random.choice(["GET", "POST"]), random.choice(["a", "b"])
                try:
                    with spillgate.context(time_left=random.choice([None, 0, 5]), clock=clock):
                        log.append(
                            client.request(method, "http://a/x", headers={"X-Api-Key": key}).status_code
                        )
                except (httpx.TransportError, KeyboardInterrupt) as error:
                    log.append(type(error))
    assert not any(channel.in_flight for channel in backoff.caller.channels)
    return log


@pytest.mark.parametrize("seed", range(3))
def test_random_calls_go_the_same_with_and_without_it(seed, monkeypatch):
    taken = []
    monkeypatch.setattr(caller, "chance", lambda: 0.4)  # the long way draws more often
    monkeypatch.setattr(caller, "calm_channel", lambda *args: taken.append(calm_channel(*args)) or taken[-1])
    short = play(seed)
    monkeypatch.setattr(caller, "calm_channel", lambda *args: None)

    assert short == play(seed) and sum(each is not None for each in taken) > 50
