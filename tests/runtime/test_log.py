import asyncio

from spillgate import Shedder
from tests.support.virtual import now, virtual
from tests.support.work import begin, run


@virtual
async def test_each_spell_of_shedding_logs_its_cause_and_its_end_without_further_traffic(caplog):
    shedder = Shedder(limit=1, max_wait=0, clock=now)
    await begin(shedder, 600)

    for _ in range(2):
        caplog.clear()
        for _ in range(20):
            await run(shedder, route="search")
            await asyncio.sleep(1)
        await asyncio.sleep(10)

        started, stopped = caplog.messages
        assert "shedding started" in started and "'search'" in started and "limit of 1" in started
        assert "shedding stopped: refused 20 requests in 19.0 s" in stopped


@virtual
async def test_a_missed_deadline_is_not_logged_as_shedding(caplog):
    await run(Shedder(clock=now), time_left=0)

    assert caplog.messages == []


@virtual
async def test_shadow_mode_says_that_nothing_was_refused(caplog):
    await run(Shedder(mode="shadow", pressure=lambda: 1, clock=now))
    await asyncio.sleep(10)

    started, stopped = caplog.messages
    assert "shadow mode" in started and "pressure function" in started
    assert "would have refused 1" in stopped
