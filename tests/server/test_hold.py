import asyncio

from spillgate import Shedder, ShedMiddleware
from spillgate.server.asgi.answers import MOST_HELD
from spillgate.testing import refusing
from tests.support.asgi import Call
from tests.support.virtual import now, virtual


@virtual
async def test_a_bounded_number_of_refusals_is_held_and_the_hint_shrinks_by_the_hold():
    app = ShedMiddleware(None, shedder=Shedder(clock=now), hold=0.5)

    with refusing(retry_after=2):
        calls = await asyncio.gather(*(Call(app).task for _ in range(MOST_HELD - 1)), Call(app), Call(app))

    assert [(call.answered_at, call.headers["retry-after-ms"]) for call in calls[-2:]] == [
        (0.5, "1500"),
        (0, "2000"),
    ]


@virtual
async def test_a_hold_leaves_the_caller_half_of_its_time():
    app = ShedMiddleware(None, shedder=Shedder(clock=now), hold=5)

    with refusing():
        call = await Call(app, headers={"spillgate-timeout-ms": "400"})

    assert (call.status, call.answered_at) == (503, 0.2)
