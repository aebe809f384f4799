"""The figures in `endpoint-load-metrics`."""

import asyncio
import re
from unittest.mock import patch

import pytest

from spillgate import Shedder, ShedMiddleware
from tests.support.network import Service, networked
from tests.support.virtual import now


async def figures_at(net, rate):
    """Of the last answer that was served, and of the last refusal if there is one."""
    calls = []
    for _ in range(10 * rate):
        calls.append(net.start())
        await asyncio.sleep(1 / rate)
    last = {
        each.status: each.headers.getall("endpoint-load-metrics") for each in await asyncio.gather(*calls)
    }
    return [tuple(map(float, re.findall(r"=([\d.]+)", value))) for (value,) in last.values()]


@pytest.mark.parametrize(
    ("options", "rate", "expected"),
    [
        ({"limit": 10}, 25, [(0.5, 25, 0)]),
        ({"limit": 10, "max_wait": 0}, 100, [(1, 100, 50)] * 2),
        ({}, 25, [(0.1, 25, 0)]),
    ],
    ids=["half full", "at the door too", "no limit, so by its CPU"],
)
@networked
async def test_the_proxy_reports_its_own_load_in_place_of_the_upstreams(net, options, rate, expected):
    net.serve(
        9000, ShedMiddleware(Service(seconds=0.195), shedder=Shedder(limit=999, report_load=True, clock=now))
    )
    await net.proxy(9000, report_load=True, **options)

    with patch("time.process_time", lambda: now() / 10):
        figures = await figures_at(net, rate)

    assert figures == [pytest.approx(each, rel=0.25) for each in expected]
