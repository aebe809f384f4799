"""Subscriptions and stalled callers hold no work slots."""

import asyncio
from contextlib import suppress

import pytest

from tests.support.asgi import Call, guarded, load, reply, start
from tests.support.virtual import settle, virtual

EVENT_STREAM = [(b"Content-Type", b"text/event-stream; charset=utf-8")]


async def feeds(scope, receive, send):
    if scope["path"] == "/work":
        await reply(send)
        return
    if scope["type"] == "websocket":
        await send({"type": "websocket.accept"})
    else:
        await reply(send, headers=EVENT_STREAM if scope["path"] == "/events" else [], more=True)
    await asyncio.sleep(100)


@pytest.mark.parametrize("kind", ["http", "websocket"])
@virtual
async def test_idle_subscriptions_take_no_slots_and_are_no_measure_of_latency(kind):
    app = guarded(feeds, limit=2, max_wait=0)
    calls = [await start(app, "/events", type=kind) for _ in range(50)]

    assert (await Call(app, "/work")).status == 200
    assert app.shedder.snapshot().subscriptions == 50
    await asyncio.gather(*calls)
    assert app.shedder.snapshot().subscriptions == 0
    assert (await start(app, "/events", headers={"Spillgate-Timeout-Ms": "1000"})).status == 200


@virtual
async def test_asking_for_an_event_stream_does_not_make_a_subscription():
    app = guarded(feeds)

    await start(app, "/download", headers={"Accept": "text/event-stream"})

    assert load(app) == (1, 0)


@virtual
async def test_subscriptions_past_their_own_limit_stay_work():
    app = guarded(feeds, lanes={"subscriptions": 1}, max_wait=0)

    statuses = [(await start(app, "/events")).status for _ in range(3)]

    assert statuses == [200, 200, 503]


@pytest.mark.parametrize("kind", ["http", "websocket"])
@virtual
async def test_work_admitted_inside_a_subscription_takes_a_slot(kind):
    async def subscription(scope, receive, send):
        if kind == "http":
            await reply(send, headers=EVENT_STREAM, more=True)
        async with app.shedder.admit():
            await asyncio.sleep(1)

    app = guarded(subscription)
    await start(app, type=kind)

    assert load(app) == (1, 0)


@virtual
async def test_stalled_uploads_give_up_their_slots_and_finish_later():
    app = guarded(limit=2)
    uploads = [await start(app, "/", "POST", body=b"half", more=True) for _ in range(2)]

    assert (await Call(app)).status == 200
    assert app.shedder.snapshot().stalled == 2
    for upload in uploads:
        upload.upload(b" and half")
        assert (await upload).body == b"half and half"
    assert (app.shedder.snapshot().stalled, load(app)) == (0, (0, 0))


@virtual
async def test_a_caller_that_stops_reading_gives_up_its_slot():
    app = guarded()
    slow = Call(app)
    slow.reading.clear()

    assert (await Call(app)).status == 200
    slow.reading.set()
    assert (await slow).status == 200


@virtual
async def test_stalled_callers_past_their_own_limit_keep_their_slots():
    app = guarded(lanes={"stalled": 1})
    for _ in range(2):
        Call(app, "/", "POST", more=True)

    await asyncio.sleep(0.5)

    assert (app.shedder.snapshot().stalled, load(app)) == (1, (1, 0))


@virtual
async def test_a_resumed_upload_waits_for_a_slot_ahead_of_new_work():
    app = guarded()
    upload = Call(app, "/", "POST", more=True)
    await asyncio.sleep(0.2)
    await start(app, "/hold")
    newcomer = Call(app, "/", "POST", more=True)

    upload.upload(b"rest")
    await settle()
    assert upload.status is None
    app.app.finish.set()
    await settle()

    assert (upload.body, newcomer.status) == (b"rest", None)


@virtual
async def test_a_read_that_times_out_while_it_waits_for_its_slot_loses_no_data():
    async def polling(scope, receive, send):
        while scope["method"] == "POST":
            with suppress(TimeoutError):
                async with asyncio.timeout(0.2):
                    message = await receive()
                if message["body"]:
                    await reply(send, message["body"])
                    return
        await asyncio.sleep(0.5)

    app = guarded(polling)
    upload = Call(app, "/", "POST", more=True)
    await asyncio.sleep(0.1)
    await start(app)
    upload.upload(b"data")
    await asyncio.sleep(2)

    assert (upload.body, load(app)) == (b"data", (0, 0))


@virtual
async def test_work_that_goes_on_after_a_stalled_caller_leaves_is_counted_again():
    app = guarded()
    upload = Call(app, "/hold", "POST", more=True)
    await asyncio.sleep(0.2)

    upload.hang_up()
    await settle()

    assert load(app) == (1, 0)
