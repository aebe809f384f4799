import asyncio
from random import Random

import pytest

from spillgate import Criticality, Shedder, ShedMiddleware, Tenant, current
from spillgate.admission.events import LimitChanged
from spillgate.admission.gate import Gate
from spillgate.admission.lane import Permit, Ticket
from spillgate.admission.policy import MOST_IDLE, Policy
from spillgate.admission.request import Request
from spillgate.terms import Refusal
from tests.support.asgi import Call, reply
from tests.support.traffic import Traffic
from tests.support.virtual import now, virtual


@pytest.mark.parametrize(
    ("options", "least_served", "least_used"),
    [({}, 0.995, 0.95), ({"limit": 10}, 0.995, 0.95), ({"limit": 10, "max_wait": 0}, 0.8, 0.75)],
)
@virtual
async def test_a_runaway_tenant_hurts_only_itself(options, least_served, least_used):
    traffic = Traffic(Shedder(clock=now, **options), seconds=25, settle=3, slots=10)
    traffic.send("runaway", rate=1000, cost=0.1, start=3)
    polite = [f"polite {n}" for n in range(9)]
    for name in polite:
        traffic.send(name, rate=5, cost=0.1)

    await traffic.finish()

    assert sum(map(traffic.served.get, polite)) >= least_served * sum(map(traffic.offered.get, polite))
    assert traffic.used.total() >= least_used * 10 * traffic.measured


@pytest.mark.parametrize(("limit", "slots"), [(None, 10), (10, 10), (1, 1)])
@pytest.mark.parametrize(("cheap", "dear"), [(1, 1), (3, 1), (1, 3)])
@virtual
async def test_greedy_tenants_share_resources_by_weight_however_costly_their_requests(
    limit, slots, cheap, dear
):
    tenants = {"cheap": Tenant(weight=cheap), "dear": Tenant(weight=dear)}
    traffic = Traffic(
        Shedder(limit=limit, tenants=tenants, clock=now), 15 + 400 / slots, settle=15, slots=slots
    )
    traffic.send("cheap", rate=2 * slots / 0.05, cost=0.05)
    traffic.send("dear", rate=2 * slots / 1, cost=1)

    await traffic.finish()

    tolerance = 0.1 if slots > 1 else 0.15
    assert traffic.used["cheap"] / traffic.used["dear"] == pytest.approx(cheap / dear, rel=tolerance)


@virtual
async def test_idle_capacity_is_lent_and_idling_earns_only_a_little():
    traffic = Traffic(Shedder(limit=10, clock=now), seconds=66, settle=63)
    traffic.send("early", rate=200, cost=0.1)
    traffic.send("late", rate=200, cost=0.1, start=60)

    await traffic.finish()

    assert traffic.used["early"] == pytest.approx(15, rel=0.15)


def test_a_newcomer_enters_a_queue_that_another_tenant_has_filled_and_starts_within_two_releases():
    gate = Gate(Policy(limit=2, max_queue=20), lambda: 0.5)
    running = [gate.offer(Request(tenant="a"), 0.0) for _ in range(30)][:2]

    ticket = gate.offer(Request(tenant="b"), 0.1)
    for permit in running:
        gate.release(permit, 0.2)

    assert isinstance(ticket, Ticket) and isinstance(ticket.answer, Permit)


def test_the_tier_counts_for_more_than_the_share():
    gate = Gate(Policy(limit=1, max_wait=60), lambda: 0.5)
    permit = gate.offer(Request(tenant="heavy"), 0.0)
    low = gate.offer(Request(tenant="light", criticality=Criticality.SHEDDABLE), 1.0)
    high = gate.offer(Request(tenant="heavy"), 2.0)

    gate.release(permit, 3.0)

    assert isinstance(high.answer, Permit) and low.answer is None


def test_state_is_bounded_and_work_in_flight_keeps_its_count():
    shedder = Shedder(tenants={"*": Tenant(quotas={"slot_seconds": 1})})
    gate = shedder.driver.gate
    held = [gate.offer(Request(tenant="held"), 0.0) for _ in range(2)]

    for number in range(MOST_IDLE + 500):
        gate.release(gate.offer(Request(tenant=str(number)), 0.1), 0.1)

    books = gate.open_accounting()
    assert len(list(gate._scheduler.accounts)) <= MOST_IDLE + 4
    assert len(list(books.quotas._bucket_sets)) == MOST_IDLE + 1
    assert held[0].bucket_set.running == 2
    assert isinstance(gate.offer(Request(tenant="held"), 5.0), Refusal)


@pytest.mark.parametrize("seed", [12, 26])
@virtual
async def test_short_work_that_passes_long_work_in_a_pool_does_not_end_the_limit(seed):
    random, pool, events, costs = Random(seed), asyncio.Semaphore(10), [], {"cheap": 0.02, "dear": 0.4}

    async def app(scope, receive, send):
        async with pool:
            await asyncio.sleep(costs[current().tenant] * random.uniform(0.8, 1.2))
        await reply(send)

    async def flood(tenant):
        calls = []
        while now() < 8:
            await asyncio.sleep(random.expovariate(20 / costs[tenant]))
            calls.append(Call(guarded, headers={"x-tenant": tenant}))
        for call in calls:
            await call

    shedder = Shedder(tenants={"dear": Tenant(weight=3)}, clock=now, on_event=events.append)
    guarded = ShedMiddleware(app, shedder=shedder, tenant="header:X-Tenant")
    await asyncio.gather(*map(flood, costs))

    reasons = [each.evidence for each in events if isinstance(each, LimitChanged)]
    assert reasons and not any("pass the slow ones" in each for each in reasons)
