"""A calm, busy route waves most requests through. Nothing that its callers or operators see may change."""

import asyncio
from contextlib import nullcontext
from random import Random

import pytest

import spillgate
from spillgate import Reason, Refused
from spillgate.runtime.serving import ServingOnPass
from spillgate.testing import refusing
from tests.support.asgi import Call, guarded, load, reply
from tests.support.virtual import now, settle, virtual

RATE, TIME = 2000, 0.002


class Busy:
    """Its requests take their time, and then do whatever their scope's "then" says."""

    def __init__(self, time=TIME, slots=1000):
        self.waved, self.time = 0, time
        self.pool = asyncio.Semaphore(slots)

    async def __call__(self, scope, receive, send):
        scope["waved"] = type(spillgate.current()) is ServingOnPass
        self.waved += scope["waved"]
        async with self.pool:
            await asyncio.sleep(self.time)
        await scope.get("then", reply)(send)


async def stream(app, seconds, rate=RATE, **options):
    calls, random = [], Random(rate)
    for _ in range(round(seconds * rate)):
        await asyncio.sleep(random.uniform(0, 2 / rate))
        calls.append(Call(app, **options))
    await settle()
    return calls


async def calm(**options):
    app = guarded(Busy(), limit=None, **options)
    app.calls = await stream(app, 0.3)
    return app


async def on_a_pass(app, then, **options):
    """A request that was waved through, and has come to `then`."""
    await stream(app, 0.03)
    for _ in range(3):
        call = Call(app, then=then, **options)
        await settle()
        if call.scope["waved"]:
            await asyncio.sleep(1.5 * TIME)
            return call
        call.scope["then"] = reply
    raise AssertionError("no request was waved through")


@virtual
async def test_most_requests_are_waved_through_and_all_are_counted():
    app = await calm()

    calls = await stream(app, 1)
    running = sum(not call.task.done() for call in calls)
    snapshot = app.shedder.snapshot()
    assert (snapshot.admitted, snapshot.in_flight) == (len(app.calls + calls), running) and running > 0
    await asyncio.sleep(1)

    assert sum(call.scope["waved"] for call in calls) > 0.8 * len(calls)
    assert {call.status for call in calls} == {200} and load(app) == (0, 0)


@virtual
async def test_a_slow_or_quiet_route_waves_nothing_through():
    app = guarded(Busy(), limit=None)

    await stream(app, 3, rate=150)

    assert app.app.waved == 0


@virtual
async def test_metrics_are_the_same_as_if_each_request_had_been_offered():
    async def figures(limit):
        app = guarded(Busy(), limit=limit, trust=True)
        recorder = app.shedder.driver.gate.observe(now())
        await asyncio.gather(
            stream(app, 0.5),
            stream(app, 0.5, 300, headers={"Spillgate-Criticality": "sheddable", "Spillgate-Attempt": "2"}),
            stream(app, 0.5, 300, headers={"Spillgate-Timeout-Ms": "1.5"}),
            stream(app, 0.5, 100, then=lambda send: reply(send, status=500)),
        )
        await asyncio.sleep(1)
        app.shedder.snapshot()
        (lane,) = (each for key, each in recorder.records.items() if key[1] == "default")
        counts = lane.offered, lane.admitted, lane.finished, lane.retries
        return app.app.waved, [*counts, lane.latency.counts, lane.timeout.counts, lane.wait.counts]

    (waved, ours), (none, theirs) = await figures(None), await figures(1000)

    assert ours == theirs and waved > 500 and none == 0


@pytest.mark.parametrize("cause", ["drain", "forced", "limit", "deadline"])
@virtual
async def test_the_very_next_request_is_refused_once_there_is_a_reason(cause):
    app = await calm()
    await on_a_pass(app, lambda send: asyncio.sleep(1))
    headers = {"Spillgate-Timeout-Ms": "0"} if cause == "deadline" else {}

    if cause == "drain":
        app.shedder.drain()
    if cause == "limit":
        app.shedder.update(limit=1, max_wait=0)
    with refusing() if cause == "forced" else nullcontext():
        call = await Call(app, headers=headers)

    assert call.status in (503, 408)


@virtual
async def test_draining_waits_for_a_request_on_a_pass():
    app = await calm()
    await on_a_pass(app, lambda send: asyncio.sleep(5))
    began = now()

    assert await app.shedder.drained() and now() - began > 4.9


@virtual
async def test_a_block_inside_it_shares_its_slot():
    app, seen = await calm(), []

    async def then(send):
        async with app.shedder.admit():
            seen.append(app.shedder.snapshot().in_flight)
        await reply(send)

    async def later(send):
        await asyncio.sleep(0.1)
        await then(send)

    await (await on_a_pass(app, later))

    assert seen == [1] and load(app) == (0, 0)


@virtual
async def test_its_answer_is_treated_as_any_other():
    async def relayed(send):
        await reply(send, headers=[(b"Spillgate-Refused", b"overload")])

    async def met_refusal(send):
        raise Refused(Reason.OVERLOAD, 2.0)

    async def events(send):
        await reply(send, headers=[(b"content-type", b"text/event-stream")], more=True)
        await asyncio.sleep(5)

    app = await calm()

    assert (await on_a_pass(app, relayed)).headers == {}
    assert (await on_a_pass(app, met_refusal)).status == 503
    await on_a_pass(app, events)
    assert app.shedder.snapshot().subscriptions == 1 and load(app) == (0, 0)


@virtual
async def test_a_flood_ends_the_waving_and_its_limit_is_found_at_once():
    app = guarded(Busy(time=0.02, slots=15), limit=None)  # 750 a second
    await stream(app, 2, rate=500)
    assert app.app.waved > 200

    flood = await stream(app, 0.25, rate=2000)
    (lane,) = app.shedder.snapshot().lanes
    await asyncio.sleep(5)

    assert 15 <= lane.limit <= 25 and lane.in_flight <= lane.limit and lane.queued > 200
    assert {call.status for call in flood} == {200} and load(app) == (0, 0)


@virtual
async def test_quiet_routes_of_a_busy_process_share_one_sample_until_one_turns_late():
    app, paths = guarded(Busy(), limit=None), [f"/{letter}" for letter in "abcdefghijklmnopqrst"]

    async def waved_share(seconds):
        random, calls = Random(seconds), []
        for _ in range(round(1500 * seconds)):
            await asyncio.sleep(random.expovariate(1500))
            calls.append(Call(app, random.choice(paths)))
        await settle()
        return sum(call.scope.get("waved", False) for call in calls[len(calls) // 2 :]) / (len(calls) / 2)

    assert await waved_share(3) > 0.7
    app.app.time *= 15
    await waved_share(0.3)
    assert await waved_share(0.1) < 0.3


@virtual
async def test_an_answer_that_begins_in_time_has_met_its_deadline():
    app, seen = await calm(), []

    async def streams(send):
        await reply(send, more=True)
        seen.append(spillgate.current().admission[1].answered)

    await on_a_pass(app, streams, headers={"Spillgate-Timeout-Ms": "100"})

    assert seen[-1] == pytest.approx(now(), abs=TIME)


@virtual
async def test_work_that_draining_lets_pass_earns_no_passes():
    app = await calm()
    await on_a_pass(app, reply)
    (route,) = app.shedder.snapshot().lanes[0].routes

    app.shedder.drain()
    async with app.shedder.admit(route=route, wait=True):
        pass

    assert (await Call(app)).status == 503
