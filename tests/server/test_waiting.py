"""What the middleware tells the driver of a request, and that it goes by the driver's answer."""

import asyncio

import pytest

from spillgate import Reason
from spillgate.server.asgi.inbox import MOST_BUFFERED, SERVER_BUFFER
from spillgate.terms import Refusal
from tests.support.asgi import Call, full, guarded, load, read_body, reply, start
from tests.support.virtual import burn, settle, virtual


def record(app, method):
    """The arguments of each call to one of the driver's methods, which then does nothing else."""
    calls = []
    setattr(app.shedder.driver, method, lambda *arguments: calls.append(arguments))
    return calls


@virtual
async def test_a_request_that_is_kept_after_its_caller_left_gets_its_body_and_then_the_disconnect():
    heard = []

    async def handler(scope, receive, send):
        await asyncio.sleep(0.1)
        heard.append((await read_body(receive), (await receive())["type"]))

    app = guarded(handler, max_wait=10)
    left = record(app, "caller_left")
    calls = [await start(app, "/", "POST", body=body) for body in (b"running", b"waiting")]

    for call in calls:
        call.hang_up()
    await asyncio.gather(*calls)

    assert heard == [(b"running", "http.disconnect"), (b"waiting", "http.disconnect")]
    assert (len(left), load(app)) == (1, (0, 0))


@virtual
async def test_both_tickets_of_a_parked_request_are_weighed_and_hear_that_its_caller_left():
    async def handler(scope, receive, send):
        burn(0.005)
        await asyncio.sleep(1) if scope["path"] == "/slow" else await reply(send)

    app = guarded(handler, max_wait=60)
    left, weighed = record(app, "caller_left"), record(app, "weigh")
    others = [Call(app) for _ in range(60)] + [Call(app, "/slow")]
    call = Call(app, "/", "POST", body=b"data")

    call.hang_up()
    await asyncio.gather(call, *others)

    assert [ticket.cleared for (ticket,) in left] == [True, False]
    assert [ticket.cleared for ticket, _ in weighed] == [True, False]


@virtual
async def test_a_waiter_that_is_cancelled_is_no_caller_that_left():
    app = await full(max_wait=10)
    left = record(app, "caller_left")
    call = await start(app)

    call.task.cancel()
    await settle()

    assert (left, load(app)) == ([], (1, 0))


@pytest.mark.parametrize(
    ("headers", "version", "sizes", "reads_ahead"),
    [
        ({}, "1.1", [], True),
        ({"Content-Length": "0"}, "1.1", [], True),
        ({"Content-Length": "1000"}, "1.1", [1000], True),
        ({"Content-Length": "100000"}, "1.1", [100_000], False),
        ({"Content-Length": "9000000"}, "1.1", [SERVER_BUFFER], False),
        ({"Content-Length": "1", "Transfer-Encoding": "chunked"}, "1.1", [MOST_BUFFERED], True),
        ({"Content-Length": "-1"}, "1.1", [MOST_BUFFERED], True),
        ({"Content-Length": "9" * 5000}, "1.1", [MOST_BUFFERED], True),
        ({}, "2", [MOST_BUFFERED], True),
    ],
)
@virtual
async def test_a_queued_body_is_weighed_and_a_long_one_is_left_unread(headers, version, sizes, reads_ahead):
    app = await full(max_wait=10)
    weighed = record(app, "weigh")

    call = await start(app, "/", "POST", headers, http_version=version)

    assert ([size for _, size in weighed], bool(call.reads)) == (sizes, reads_ahead)


@virtual
async def test_a_request_may_be_refused_for_its_weight_but_only_if_it_waits():
    app = guarded(max_wait=10)
    driver = app.shedder.driver

    def refuse(ticket, size):
        driver.withdraw(ticket)
        ticket.answer = Refusal(Reason.OVERLOAD, 1.0)

    driver.weigh = refuse
    calls = [await start(app, "/hold", "POST", body=b"data") for _ in range(2)]

    assert ([call.status for call in calls], calls[1].reads, load(app)) == ([None, 503], 0, (1, 0))
