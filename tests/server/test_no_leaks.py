"""Whatever callers and handlers do, the middleware is left holding nothing."""

import asyncio
from collections import Counter
from dataclasses import dataclass

from hypothesis import example, given, settings
from hypothesis import strategies as st

from spillgate import Reason, Refused
from tests.support.asgi import Call, guarded, read_body, reply
from tests.support.virtual import burn, settle, virtual

EVENT_STREAM = [(b"content-type", b"text/event-stream")]
MOST_CALLS = 120


@dataclass(frozen=True)
class Arrive:
    """`count` alike requests at once."""

    count: int = 1
    cpu: float = 0.0  # seconds that the handler holds the loop, so that later arrivals are parked
    wait: float = 0.0  # seconds that it then awaits
    waits_from: int = 0  # the first call that does; those before it end at once, and free their slots
    ending: str = "reply"
    caller: str = "prompt"
    hang_up_gap: float | None = None  # their callers hang up one by one, this many seconds apart


@dataclass(frozen=True)
class Act:
    """Something happens to every `stride`th call so far, from the `first`."""

    action: str
    first: int = 0
    stride: int = 1


@dataclass(frozen=True)
class Pause:
    seconds: float = 0.0
    turns: int = 0  # of the loop, to land between two steps of one moment
    cpu: float = 0.0  # seconds that other work takes in each of those turns, which keeps requests parked


ACTIONS = {
    "hang up": Call.hang_up,
    "cancel": lambda call: call.task.cancel(),
    "upload some": lambda call: call.upload(b"some", more=True),
    "upload the rest": lambda call: call.upload(b"rest"),
    "stop reading": lambda call: call.reading.clear(),
    "read on": lambda call: call.reading.set(),
}
CALLERS = {
    "prompt": {},
    "slow to upload": {"method": "POST", "body": b"half", "more": True},
    "not reading": {},
    "in a hurry": {"headers": {"Spillgate-Timeout-Ms": "150"}},
    "sheddable": {"headers": {"Spillgate-Criticality": "sheddable"}},
}

arrivals = st.builds(
    Arrive,
    count=st.sampled_from([30, 12, 3, 1]),
    cpu=st.sampled_from([0.005, 0.03, 0]),
    wait=st.sampled_from([0.3, 0.01, 0]),
    waits_from=st.sampled_from([20, 8, 0]),
    ending=st.sampled_from(["reply", "stream", "subscribe", "raise", "be refused"]),
    caller=st.sampled_from(list(CALLERS)),
    hang_up_gap=st.sampled_from([0.01, 0.02, None]),
)
acts = st.builds(Act, st.sampled_from(["hang up", *ACTIONS]), st.integers(0, 12), st.integers(1, 5))
pauses = st.builds(
    Pause, st.sampled_from([0, 0, 0.002, 0.03, 0.4]), st.integers(0, 8), st.sampled_from([0, 0.03])
)
scripts = st.lists(st.tuples(arrivals | acts, pauses), min_size=3, max_size=12)
setups = st.fixed_dictionaries(
    {
        "limit": st.sampled_from([1, 3, None]),
        "max_wait": st.sampled_from([None, 30, 0.2, 0]),
        "cancel": st.booleans(),
        "seems_quick": st.sampled_from([True, False]),
        "keeps_tickets": st.booleans(),
    }
)


class HandlerError(Exception):
    pass


class Handler:
    def __init__(self):
        self.runs = Counter()

    async def __call__(self, scope, receive, send):
        plan = scope["plan"]
        self.runs[scope["number"]] += 1
        burn(plan.cpu)
        await read_body(receive)
        if plan.wait and scope["number"] >= plan.waits_from:
            await asyncio.sleep(plan.wait)
        if plan.ending == "raise":
            raise HandlerError
        if plan.ending == "be refused":
            raise Refused(Reason.OVERLOAD)
        streams = plan.ending != "reply"
        await reply(send, headers=EVENT_STREAM if plan.ending == "subscribe" else [], more=streams)
        if streams:
            await asyncio.sleep(0.05)
            await send({"type": "http.response.body"})


def set_up(handler, seems_quick=False, keeps_tickets=False, **options):
    """The gate may expect any wait to be brief, and may keep a request whose caller has left."""
    app = guarded(handler, trust=True, **options)
    driver = app.shedder.driver
    if seems_quick:
        driver.gate.waiting.moves_quickly = lambda ticket: ticket.route is not None
    if keeps_tickets:
        driver.caller_left = lambda ticket: None
    return app


async def play(app, script):
    calls = []
    for step, pause in script:
        if isinstance(step, Arrive):
            for index in range(min(step.count, MOST_CALLS - len(calls))):
                calls.append(call := Call(app, plan=step, number=len(calls), **CALLERS[step.caller]))
                if step.caller == "not reading":
                    call.reading.clear()
                if step.hang_up_gap:
                    asyncio.get_running_loop().call_later(index * step.hang_up_gap, call.hang_up)
        else:
            for call in calls[step.first :: step.stride]:
                ACTIONS[step.action](call)
        await asyncio.sleep(pause.seconds)
        for _ in range(pause.turns):
            burn(pause.cpu)
            await asyncio.sleep(0)
    return calls


@settings(max_examples=max(300, settings().max_examples))
@given(setups, scripts)
@example(  # parked, cleared and queued again, and then its caller hangs up
    {"limit": 1, "max_wait": 30, "seems_quick": True},
    [
        (Arrive(30, cpu=0.005), Pause()),
        (Arrive(30, cpu=0.005, wait=0.3), Pause(turns=6, cpu=0.03)),
        (Arrive(1), Pause(0.002)),
        (Act("hang up"), Pause()),
    ],
)
@virtual
async def test_nothing_is_left_once_every_call_has_ended(setup, script):
    handler = Handler()
    app = set_up(handler, **setup)

    calls = await play(app, script)
    for call in calls:
        call.upload(b"rest")
        call.reading.set()
    endings = await asyncio.gather(*(call.task for call in calls), return_exceptions=True)
    await settle()

    left = app.shedder.snapshot()
    assert (left.in_flight, left.queued, left.stalled, left.subscriptions) == (0, 0, 0, 0)
    assert asyncio.all_tasks() == {asyncio.current_task()}
    assert max(handler.runs.values(), default=1) == 1
    assert all(isinstance(ending, HandlerError | asyncio.CancelledError | None) for ending in endings)
