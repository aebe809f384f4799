"""Four ways to make a call that retries. Each peer is set up as its own docs suggest."""

import asyncio
import time

import httpx
import stamina
import tenacity
from httpx_retries import Retry, RetryTransport

import spillgate
from spillgate.client.httpx import AsyncClient

NAMES = ("spillgate", "tenacity", "stamina", "httpx-retries")

stamina.instrumentation.set_on_retry_hooks([])  # no log line for each retry


class Wire(httpx.AsyncHTTPTransport):
    """Notes the time of every attempt that is really sent, and the call that it belongs to."""

    def __init__(self, attempts):
        super().__init__(
            verify=False, limits=httpx.Limits(max_connections=None, max_keepalive_connections=20)
        )
        self._attempts = attempts

    async def handle_async_request(self, request):
        self._attempts.append((time.monotonic(), request.url.query))
        return await super().handle_async_request(request)


def is_passing(error):
    if isinstance(error, httpx.HTTPStatusError):
        return error.response.status_code == 429 or error.response.status_code >= 500
    return isinstance(error, httpx.TransportError)


def told_to_wait(error):
    """stamina's backoff hook: seconds, or whether to retry."""
    if is_passing(error) and isinstance(error, httpx.HTTPStatusError):
        return float(error.response.headers.get("retry-after", 0)) or True
    return is_passing(error)


def getter(name, attempts, timeout=None, backoff=None):
    """An async function that gets a URL, and raises unless that succeeds. `timeout` is for each attempt."""
    wire = Wire(attempts)
    if name == "spillgate":
        client = AsyncClient(transport=wire, timeout=timeout, backoff=backoff)
    elif name == "httpx-retries":
        retrying = RetryTransport(wire, retry=Retry(total=5, backoff_factor=0.5))
        client = httpx.AsyncClient(transport=retrying, timeout=timeout)
    else:
        client = httpx.AsyncClient(transport=wire, timeout=timeout)

    async def get(url):
        (await client.get(url)).raise_for_status()

    if name == "tenacity":
        return tenacity.retry(
            retry=tenacity.retry_if_exception(is_passing),
            wait=tenacity.wait_random_exponential(multiplier=1, max=60),
            stop=tenacity.stop_after_attempt(7),
            reraise=True,
        )(get)
    return stamina.retry(on=told_to_wait)(get) if name == "stamina" else get


async def within(seconds, get, url):
    """When the call succeeded, or None. Only our client can make use of knowing the deadline."""
    try:
        with spillgate.context(time_left=seconds):
            async with asyncio.timeout(seconds):
                await get(url)
    except (httpx.HTTPError, TimeoutError):
        return None
    return time.monotonic()
