"""What the limit makes of a queue in sight, in virtual time."""

import asyncio
import logging
import sys
from contextlib import closing
from wsgiref.util import setup_testing_defaults

import pytest

from benchmarks.simulated import modelled
from benchmarks.simulated.modelled import (
    BARE,
    GUARDED,
    RemoteModel,
    Stage,
    answering,
    chatting,
    hold,
    holding,
    play,
)
from spillgate import Quota, Tenant, current
from spillgate.runtime import stacks
from spillgate.runtime.lookout import Lookout
from spillgate.server import wsgi
from spillgate.wire.streams import has_content
from tests.support.virtual import burn, now, virtual


def lanes_of(stage):
    return {tuple(sorted(lane.routes)): lane for lane in stage.shedders[0].snapshot().lanes}


async def midway(stage, seconds, *flows):
    """The lanes after so many seconds; it returns when the flows have ended."""
    flowing = asyncio.gather(*flows)
    await asyncio.sleep(seconds)
    lanes = lanes_of(stage)
    await flowing
    return lanes


@pytest.mark.parametrize("warm", [True, False])
@pytest.mark.parametrize("seed", [1, 2])
def test_a_flood_of_slow_work_is_refused_within_two_service_times(seed, warm):
    first, unanswered, served = play(modelled.onset(GUARDED, seed, warm))

    assert first <= 2 and unanswered <= 0.01
    assert served >= 0.97 * play(modelled.onset(lambda size: 2 * size, seed, warm))[2]


@pytest.mark.parametrize("situation", modelled.HEALTHY)
@pytest.mark.parametrize("seed", [4, 8])
def test_waiting_that_is_no_overload_loses_nothing(situation, seed):
    ours, bare = (play(modelled.served_in(situation, guard, seed)) for guard in (GUARDED, BARE))

    assert ours >= bare - 0.005


@virtual
async def test_routes_share_a_limit_only_if_they_wait_for_one_object():
    stage, one, another = Stage(GUARDED, 0), asyncio.Semaphore(10), asyncio.Semaphore(10)
    steps = (2, 30), (20, 30)

    def unpooled(random):
        return answering(
            lambda: asyncio.sleep(1 if now() < 30 else 4)
        )  # it turns slow for reasons of its own

    pools = {"/a": one, "/b": one, "/c": another}
    flows = [stage.flow(path, steps, holding(slots, 1), 10) for path, slots in pools.items()]
    lanes = await midway(stage, 55, *flows, stage.flow("/free", [(10, 60)], unpooled, 10))

    assert lanes["POST /a", "POST /b"].limit == pytest.approx(15, abs=2)
    assert lanes["POST /c",].limit == pytest.approx(15, abs=2)
    assert stage.share(path="/free") == 1


@virtual
async def test_polls_that_have_never_ended_are_neither_held_back_nor_put_under_anothers_limit():
    stage, news = Stage(GUARDED, 0), asyncio.Event()
    asyncio.get_running_loop().call_later(30, news.set)

    async def unseen(pool):
        await pool.take()
        await asyncio.sleep(0.5)
        pool.give_back()

    pool = RemoteModel(5)
    await asyncio.gather(
        stage.flow("/poll", [(0, 5), (30, 24)], lambda _: answering(news.wait), 26),
        stage.flow("/work", [(5, 10), (40, 30)], lambda _: answering(lambda: unseen(pool)), 5),
    )

    assert {round(each.at + each.heard) for each in stage.since(0, "/poll")} == {30}
    assert stage.share(503, 20, "/work") > 0.5


@virtual
async def test_the_limit_follows_a_pool_that_grows():
    stage, slots = Stage(GUARDED, 0), asyncio.Semaphore(10)
    asyncio.get_running_loop().call_later(20, lambda: [slots.release() for _ in range(20)])

    lanes = await midway(stage, 30, stage.flow("/work", [(60, 31)], holding(slots, 1), 10))

    assert lanes["POST /work",].limit == pytest.approx(45, abs=3)


@virtual
async def test_pools_that_add_up_to_more_than_their_database_bears_are_not_the_knee():
    stage, database = Stage(GUARDED, 0, workers=4), RemoteModel(12)
    pools = {shedder.driver: asyncio.Semaphore(15) for shedder in stage.shedders}

    async def query(seconds):
        async with pools[current().admission[0]]:
            await database.take()
            await asyncio.sleep(seconds)
            database.give_back()

    def handler_for(random):
        seconds = modelled.about(random, 1, 0.3)
        return answering(lambda: query(seconds))

    await stage.flow("/work", [(6, 60), (30, 400)], handler_for, 30)

    served = sorted(each.heard for each in stage.since(360) if each.status == 200)
    assert len(served) > 0.93 * 12 * 100 and served[len(served) // 2] < 3


@virtual
async def test_a_key_that_was_all_the_traffic_does_not_keep_its_limit_over_other_keys():
    stage, hot = Stage(GUARDED, 0), asyncio.Semaphore(1)

    def handler_for(random):
        return holding(hot if now() < 5 or random.random() < 0.4 else asyncio.Semaphore(1), 0.2)(random)

    await stage.flow("/work", [(40, 60)], handler_for, 5)

    assert stage.share(503, 30) == 0 and stage.share(200, 30) > 0.55


@virtual
async def test_a_library_that_has_changed_leaves_the_learned_limit_to_work_alone(monkeypatch):
    monkeypatch.setattr(
        asyncio.Semaphore.acquire, "__code__", asyncio.Semaphore.acquire.__code__.replace(co_qualname="take")
    )
    stage = Stage(GUARDED, 0)

    lanes = await midway(
        stage, 50, stage.flow("/work", [(5, 30), (40, 30)], holding(asyncio.Semaphore(10), 1), 10)
    )

    assert lanes["POST /work",].bottleneck is None and stage.share(200, 45) > 0.2


@virtual
async def test_a_look_that_fails_is_logged_once_and_fails_no_request(monkeypatch, caplog):
    monkeypatch.setattr(stacks, "blocked_on", lambda task: 1 / 0)
    stage = Stage(GUARDED, 0)

    await stage.flow("/work", [(5, 30), (40, 30)], holding(asyncio.Semaphore(10), 1), 10)

    assert caplog.text.count("ZeroDivisionError") == 1 and stage.share(200, 45) > 0.2


@virtual
async def test_a_calm_service_is_not_looked_at():
    stage = Stage(GUARDED, 0)
    flowing = asyncio.create_task(stage.flow("/work", [(4, 600)], holding(asyncio.Semaphore(10), 1), 10))
    await asyncio.sleep(30)
    lookout = stage.shedders[0].driver.lookout
    at_first = lookout.looks

    await flowing

    assert lookout.looks == at_first


@virtual
async def test_dear_looks_are_made_rarely(monkeypatch):
    monkeypatch.setattr("sys._current_frames", lambda real=sys._current_frames: burn(0.005) or real())
    stage = Stage(GUARDED, 0)

    await stage.flow("/work", [(400, 20)], holding(asyncio.Semaphore(10), 0.1), 2)

    assert 0.1 < stage.shedders[0].driver.lookout.seconds < 0.015 * 20 and stage.share(200, 5) > 0.23


@virtual
async def test_a_limit_outlasts_long_gaps_between_looks(monkeypatch):
    look = Lookout.look_soon
    monkeypatch.setattr(Lookout, "look_soon", lambda self: look(self) if now() % 2 < 0.3 else None)
    stage = Stage(GUARDED, 0)

    await stage.flow("/work", [(100, 4), (400, 12)], holding(asyncio.Semaphore(40), 0.2, 0.1), 2)

    changes = stage.shedders[0].snapshot().limit_changes
    assert [change for at, change in changes if change.after is None and at < 16] == []
    assert stage.share(200, 8) > 0.45


@pytest.mark.parametrize(("mode", "verb"), [("enforce", "is"), ("shadow", "would be")])
@virtual
async def test_the_log_names_the_bottleneck_once_with_the_limit(caplog, mode, verb):
    stage = Stage(GUARDED, 0, mode=mode)

    with caplog.at_level(logging.WARNING, "spillgate"):
        await stage.flow("/search", [(5, 30), (40, 15)], holding(asyncio.Semaphore(10), 1), 100)

    (line,) = [record.message for record in caplog.records if "wait for" in record.message]
    assert "requests of POST /search wait for a semaphore, at modelled.py:" in line
    assert line.endswith((f"the limit {verb} 15", f"the limit {verb} 16"))


@virtual
async def test_a_cheap_tenant_is_not_charged_for_waiting_behind_a_costly_one():
    stage, slots, used = Stage(GUARDED, 0, tenants={"*": Tenant()}), asyncio.Semaphore(12), {0.1: 0, 2: 0}

    def costing(time):
        async def work():
            await hold(slots, time)
            used[time] += time * (60 < now() < 160)

        return lambda random: answering(work)

    await asyncio.gather(
        *(
            stage.flow("/work", [(14 / time, 160)], costing(time), 20, [(b"x-tenant", b"%r" % time)])
            for time in used
        )
    )

    assert used[0.1] == pytest.approx(used[2], rel=0.1)


@virtual
async def test_nor_is_its_quota_of_slot_seconds():
    plans = {"*": Tenant(), "small": Tenant(quotas={"slot_seconds": Quota(rate=2, burst=4)})}
    stage, handler_for = Stage(GUARDED, 0, tenants=plans), holding(asyncio.Semaphore(10), 1, 0.1)

    await asyncio.gather(
        *(
            stage.flow(f"/work/{n}", [(30, 100)], handler_for, 20, [(b"x-tenant", name)])
            for n, name in enumerate((b"big", b"small"))
        )
    )

    assert sum(each.status == 200 for each in stage.since(20, "/work/1")) == pytest.approx(2 * 80, rel=0.1)


@pytest.mark.parametrize("patience", [5, 60])
@pytest.mark.parametrize("seed", [1, 3])
def test_a_flooded_chat_begins_its_answers_promptly(seed, patience):
    wait, goodput, _ = play(modelled.chat(GUARDED, seed, patience, seconds=200))

    assert wait <= 3 and goodput >= 0.93


ROOMY = {
    "a stall": (4, lambda running, chance: max(0.4, (150 <= now() < 170) * (170 - now()))),
    "all prompts turn long": (4, lambda running, chance: 0.4 if now() < 150 else 6),
    "a crowd that thinks first": (16, lambda running, chance: 8 if now() > 150 and chance < 0.8 else 0.4),
    "a crowd that wants whole answers": (
        16,
        lambda running, chance: None if now() > 150 and chance < 0.9 else 0.4,
    ),
    "a batch that slows under load": (16, lambda running, chance: 0.2 * (1 + running / 20)),
}


@pytest.mark.parametrize("name", ROOMY)
@virtual
async def test_late_first_pieces_from_a_model_with_room_lose_nothing(name):
    stage, (rate, first_piece_after), running = Stage(GUARDED, 1), ROOMY[name], set()

    def handler_for(random):
        async def handler(receive, send):
            await send({"type": "http.response.start", "status": 200, "headers": []})
            if delay := first_piece_after(len(running), random.random()):
                await asyncio.sleep(modelled.about(random, delay, 0.1))
                await send({"type": "http.response.body", "body": b"first", "more_body": True})
            running.add(handler)
            await asyncio.sleep(modelled.about(random, 10, 0.5))
            running.remove(handler)
            await send({"type": "http.response.body", "body": b"last"})

        return handler

    await stage.flow("/chat", [(4, 150), (rate, 100)], handler_for, 100)

    assert stage.share() == 1


@virtual
async def test_the_limit_of_streams_rises_soon_after_slots_are_added():
    stage, model = Stage(GUARDED, 0), RemoteModel(32)
    asyncio.get_running_loop().call_later(150, lambda: [model.give_back() for _ in range(100)])

    await stage.flow("/chat", [(2, 100), (6, 150)], chatting(model, lambda: 0.4, 0.4), 30)

    assert stage.share(503, 120) > 0.05 and stage.share(200, 200) == 1


@virtual
async def test_a_flooded_chat_keeps_its_goodput_when_prompts_grow():
    stage = Stage(GUARDED, 0)
    chat = chatting(RemoteModel(32), lambda: 0.2 if now() < 200 else 1, 0.5)

    await stage.flow("/chat", [(2, 100), (6.4, 300)], chat, 60)

    assert sum(each.status == 200 for each in stage.since(200)) > 0.9 * 200 * 32 / 11


@pytest.mark.parametrize("greeting", [0, 0.1])
@virtual
async def test_a_stream_that_waits_for_a_pool_after_its_first_piece_goes_by_the_look(greeting):
    stage, slots = Stage(GUARDED, 0), asyncio.Semaphore(10)

    async def handler(receive, send):
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await asyncio.sleep(greeting)
        await send({"type": "http.response.body", "body": b"Thinking", "more_body": True})
        await hold(slots, 2)
        await send({"type": "http.response.body", "body": b"Done"})

    lanes = await midway(stage, 75, stage.flow("/chat", [(3, 60), (20, 20)], lambda _: handler, 30))

    assert lanes["POST /chat",].limit == pytest.approx(16, abs=2)


@pytest.mark.parametrize(("headers", "noted"), [([], 1), ([("Content-Length", "12")], 0)])
def test_wsgi_reports_the_first_piece_of_a_stream_alone(monkeypatch, headers, noted):
    def app(environ, start):
        start("200 OK", headers)
        yield from (b": ping\n\n", b"a", b"b", b"c")

    guarded, heard, environ = wsgi.ShedMiddleware(app), [], {}
    monkeypatch.setattr(guarded.shedder.driver, "first_piece", heard.append)
    setup_testing_defaults(environ)

    with closing(guarded(environ, lambda *_: None)) as body:
        assert next(body) and not heard
        assert len(list(body)) == 3 and len(heard) == noted


@pytest.mark.parametrize(
    ("piece", "counts"),
    [
        (b"", False),
        (b"\n", False),
        (b": ping - 12:00\r\n\r\n", False),
        (b"retry: 3000\n\n", False),
        (b'event: ping\ndata: {"type": "ping"}\n\n', False),
        (b": ping\n\ndata: Hello\n\n", True),
        (b"event: message\ndata: Hello\n\n", True),
        (b"Hello", True),
    ],
)
def test_only_content_is_a_first_piece(piece, counts):
    assert has_content(piece) == counts
