from contextlib import ExitStack, closing

import pytest

from spillgate.client.http import HttpSender
from spillgate.client.httpx_family import AsyncHttpxSender
from tests.support.clients import ADAPTERS, AnyClient, Clock
from tests.support.stub import stub_server


@pytest.fixture
def clock(monkeypatch):
    monkeypatch.setattr(AsyncHttpxSender, "sleep", HttpSender.sleep)
    return Clock()


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def serve(stack):
    return lambda *reply: stack.enter_context(stub_server(*reply))


@pytest.fixture(params=ADAPTERS)
def connect(request, clock, stack):
    return lambda **options: stack.enter_context(closing(AnyClient(request.param, clock, **options)))
