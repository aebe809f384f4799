"""The default, learned limit, through the middleware."""

import asyncio
from random import Random

from spillgate import Reason, Refused
from tests.support.asgi import Call, guarded, load, reply
from tests.support.virtual import virtual


def service(slots, seconds):
    pool = asyncio.Semaphore(slots)

    async def app(scope, receive, send):
        async with pool:
            await asyncio.sleep(seconds)
        await reply(send)

    return guarded(app, limit=None)


async def offer(app, rate, duration, *, hang_up=False):
    random, calls = Random(rate), []
    for _ in range(round(rate * duration)):
        await asyncio.sleep(random.expovariate(rate))
        calls.append(Call(app))
        if hang_up:
            calls[-1].hang_up()
    return calls


@virtual
async def test_work_waiting_for_a_full_thread_pool_stays_bounded():
    app = service(slots=40, seconds=0.2)
    await offer(app, 140, 4)

    calls = await offer(app, 800, 4)
    before = sum(call.status == 200 for call in calls)
    calls += await offer(app, 800, 2)
    in_flight, queued = load(app)
    served = sum(call.status == 200 for call in calls) - before
    await asyncio.sleep(5)

    assert 40 <= in_flight <= 100 and queued <= 20
    assert served >= 0.9 * 200 * 2


@virtual
async def test_callers_that_hang_up_at_once_get_nobody_else_refused():
    app = service(slots=10_000, seconds=1)

    _, honest = await asyncio.gather(offer(app, 100, 15, hang_up=True), offer(app, 20, 15))
    await asyncio.sleep(5)

    assert {call.status for call in honest} == {200}
    assert [lane.limit for lane in app.shedder.snapshot().lanes] == [None]


@virtual
async def test_a_refusal_that_escapes_a_handler_is_overload_but_promises_nothing():
    async def app(scope, receive, send):
        raise Refused(Reason.OVERLOAD, 2.5)

    call = await Call(guarded(app))

    assert (call.status, call.headers["retry-after"]) == (503, "3")
    assert "spillgate-refused" not in call.headers
