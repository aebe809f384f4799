from spillgate import Reason, Shedder
from tests.support.virtual import now, virtual
from tests.support.work import Job, finish, flood, run


@virtual
async def test_shadow_mode_starts_everything_at_once_and_counts_what_it_would_refuse():
    shedder = Shedder(limit=2, max_wait=0, mode="shadow", clock=now)
    jobs = [Job(shedder) for _ in range(5)]

    await finish(*jobs)

    snapshot = shedder.snapshot()
    assert [job.started for job in jobs] == [0] * 5
    assert (snapshot.refused, snapshot.would_refuse, snapshot.in_flight) == (0, 3, 0)


@virtual
async def test_shadow_mode_only_counts_deadlines_and_pressure():
    shedder = Shedder(mode="shadow", pressure=lambda: 1, clock=now)

    jobs = [await run(shedder, time_left=0), await run(shedder)]

    assert not any(job.refused for job in jobs)
    assert shedder.snapshot().by_reason == {Reason.EXPIRED: 1, Reason.PRESSURE: 1}


@virtual
async def test_shadow_mode_does_not_count_a_burst_that_would_have_queued():
    shedder = Shedder(limit=2, mode="shadow", clock=now)

    await finish(*[Job(shedder, 0.05) for _ in range(20)])

    assert shedder.snapshot().would_refuse == 0


@virtual
async def test_shadow_mode_counts_about_as_many_as_enforcing_refuses():
    shadow, enforcing = (Shedder(limit=5, mode=mode, clock=now) for mode in ("shadow", "enforce"))

    for shedder in (shadow, enforcing):
        await finish(*await flood(shedder, rate=200, duration=10, seconds=0.1))

    assert 0.85 < shadow.snapshot().would_refuse / enforcing.snapshot().refused < 1.15
