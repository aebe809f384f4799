"""The helper that forces refusals in users' tests."""

import pytest

from spillgate import Reason, Shedder
from spillgate.testing import refusing
from tests.support.asgi import Call, guarded
from tests.support.virtual import now, virtual
from tests.support.work import run


@virtual
async def test_all_but_exempt_requests_are_refused_inside_the_block():
    app = guarded()

    with refusing():
        statuses = [(await Call(app, path)).status for path in ("/", "/healthz")]

    assert statuses == [503, 200]
    assert (await Call(app)).status == 200


@virtual
async def test_one_shedder_can_be_singled_out_with_a_reason_and_a_hint():
    chosen, other = Shedder(clock=now), Shedder(clock=now)

    with refusing(chosen, reason="stale", retry_after=7):
        refused, served = await run(chosen), await run(other)

    assert (refused.reason, refused.refused.retry_after, served.refused) == (Reason.STALE, 7, None)


@virtual
async def test_an_error_in_the_block_ends_the_refusing():
    with pytest.raises(KeyError), refusing():
        raise KeyError

    assert (await run(Shedder(clock=now))).refused is None
