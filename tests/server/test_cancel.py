"""The `cancel` option."""

import asyncio

import pytest

from tests.support.asgi import Call, full, guarded, load, reply, start
from tests.support.virtual import now, settle, virtual

ONE_SECOND = {"Spillgate-Timeout-Ms": "1000"}


async def slow(scope, receive, send):
    await asyncio.sleep(5)
    await reply(send)


@virtual
async def test_by_default_admitted_work_runs_to_its_end():
    call = await start(guarded(slow, trust=True), headers=ONE_SECOND)

    call.hang_up()

    assert (await call).status == 200


@virtual
async def test_a_hang_up_cancels_the_handler_and_nothing_is_sent():
    app = await full(cancel=True)

    app.holder.hang_up()
    await settle()

    assert (app.holder.task.result(), app.holder.sent, load(app)) == (None, [], (0, 0))


@virtual
async def test_a_trusted_deadline_cancels_the_handler_without_promising_that_no_work_began():
    call = await Call(guarded(slow, cancel=True, trust=True), headers=ONE_SECOND)

    assert (call.status, call.answered_at) == (504, 1)
    assert "spillgate-refused" not in call.headers


@virtual
async def test_an_untrusted_deadline_cancels_nothing():
    assert (await Call(guarded(slow, cancel=True), headers=ONE_SECOND)).status == 200


@virtual
async def test_an_answer_that_has_begun_is_cut_off_and_not_started_again():
    async def stream(scope, receive, send):
        await reply(send, more=True)
        await asyncio.sleep(5)

    call = await Call(guarded(stream, cancel=True, trust=True), headers=ONE_SECOND)

    assert (now(), len(call.sent), call.answered_at) == (1, 2, None)


@virtual
async def test_background_tasks_are_not_cancelled():
    async def with_background(scope, receive, send):
        await reply(send)
        await asyncio.sleep(5)

    await Call(guarded(with_background, cancel=True, trust=True), headers=ONE_SECOND)

    assert now() == 5


@virtual
async def test_a_timeout_of_the_handlers_own_passes_through():
    async def times_out(scope, receive, send):
        raise TimeoutError

    with pytest.raises(TimeoutError):
        await Call(guarded(times_out, cancel=True))


@virtual
async def test_a_queued_request_that_expects_continue_is_still_not_read_ahead():
    app = guarded(slow, cancel=True, max_wait=60)
    await start(app)

    call = await Call(app, "/", "POST", {"Expect": "100-continue"}, b"data")

    assert (call.status, call.reads) == (200, 0)


@pytest.mark.parametrize("last", [{"type": "pathsend", "path": "/a"}, {"type": "zerocopysend", "file": None}])
@virtual
async def test_a_file_that_the_server_sends_ends_the_answer_so_background_work_runs_on(last):
    finished = []

    async def app(scope, receive, send):
        await send({"type": "http.response.start", "status": 200})
        await send({**last, "type": f"http.response.{last['type']}"})
        await asyncio.sleep(5)
        finished.append(now())

    await Call(guarded(app, cancel=True, trust=True), headers=ONE_SECOND)

    assert finished == [5]
