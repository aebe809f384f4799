"""Every HTTP adapter behind one blocking interface, on a clock that moves only when a call waits."""

import asyncio
from contextvars import copy_context

import httpx
import httpx2
import requests

from spillgate import Backoff
from spillgate.client import httpx as our_httpx
from spillgate.client import httpx2 as our_httpx2
from spillgate.client.requests import Session
from tests.support.stub import answer

ADAPTERS = ["httpx", "httpx-async", "httpx2", "httpx2-async", "requests"]
TRANSPORT_ERRORS = httpx.TransportError, httpx2.TransportError, requests.ConnectionError, requests.Timeout


class Clock:
    def __init__(self):
        self.now = 0.0
        self.waits = []

    def __call__(self):
        return self.now

    def sleep(self, seconds):
        self.waits.append(seconds)
        self.now += seconds


class AnyClient:
    """Its pool has one connection, so an answer that is left open blocks the next attempt."""

    def __init__(self, adapter, clock, fallback=None, **options):
        backoff = Backoff(clock=clock, sleep=clock.sleep, **options)
        self._runner = asyncio.Runner() if adapter.endswith("async") else None
        if adapter == "requests":
            self.library, self.inner = requests, Session(backoff=backoff, fallback=fallback)
            self.inner.mount("http://", requests.adapters.HTTPAdapter(pool_maxsize=1, pool_block=True))
        else:
            self.library, ours = (httpx2, our_httpx2) if "2" in adapter else (httpx, our_httpx)
            kind = ours.AsyncClient if self._runner else ours.Client
            limits = self.library.Limits(max_connections=1)
            self.inner = kind(backoff=backoff, fallback=fallback, limits=limits, verify=False)

    def request(self, method, url, body=None, **options):
        if self._runner and hasattr(body, "read"):
            body = _chunks(body)
        result = self.inner.request(
            method, url, **{"data" if self.library is requests else "content": body}, **options
        )
        return self._runner.run(result, context=copy_context()) if self._runner else result

    def get(self, url, **options):
        return self.request("GET", url, **options)

    def response(self, status):
        if self.library is not requests:
            return self.library.Response(status)
        response = requests.Response()
        response.status_code = status
        return response

    def close(self):
        if self._runner:
            self._runner.run(self.inner.aclose())
            self._runner.close()
        else:
            self.inner.close()


async def _chunks(file):
    yield file.read()


def in_turn(*replies):
    """For `stub_server`: these answers in order, and then 200. Each is bytes or a function of the request."""
    left = list(replies)

    def reply(request):
        next_one = left.pop(0) if left else answer()
        return next_one(request) if callable(next_one) else next_one

    return reply


def refusal(request):
    """As the middleware sends it."""
    echo = request.headers.get("spillgate-attempt-id", "none")
    return answer(503, f"Spillgate-Refused: overload\r\nSpillgate-Attempt-Id: {echo}\r\nRetry-After: 1\r\n")
