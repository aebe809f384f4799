"""The promise that no work began is said, or assumed, only when it holds for the whole call."""

import asyncio
from collections import Counter
from contextlib import nullcontext, suppress

import httpx
import pytest
import requests
from hypothesis import given, settings
from hypothesis import strategies as st
from requests.adapters import HTTPAdapter
from requests.auth import HTTPDigestAuth
from starlette.requests import Request
from starlette.responses import RedirectResponse, Response

import spillgate
from spillgate import Backoff, Refused, Shedder, ShedMiddleware
from spillgate.client.httpx import AsyncClient, Client
from spillgate.client.requests import Session
from spillgate.testing import refusing
from tests.support.clients import in_turn, refusal
from tests.support.stub import answer
from tests.support.virtual import now, virtual

# What a hop's handler does once its work is done, and how its door treats each arrival.
ENDINGS = st.sampled_from(["ok", "see other", "call", "relay", "guarded call", "late call", "admit", "500"])
DOORS = st.lists(st.sampled_from(["open", "open", "refuse", "down", "challenge", "moved"]), max_size=5)
CHAINS = st.lists(st.tuples(ENDINGS, DOORS, st.booleans()), min_size=1, max_size=4)


class Challenged(httpx.Auth):
    def auth_flow(self, request):
        if (yield request).status_code == 401 and request.method == "POST":
            yield request


class Chain(httpx.AsyncBaseTransport):
    """Services in this process. Each does its work for a POST, and then may go on to the next."""

    def __init__(self, hops):
        self.hops = [
            (ending, list(doors), Shedder(clock=now) if guarded else None) for ending, doors, guarded in hops
        ]
        self.runs = Counter()
        self.backoff = Backoff(clock=now)
        self.client = AsyncClient(
            transport=self, backoff=self.backoff, auth=Challenged(), follow_redirects=True
        )

    async def handle_async_request(self, request):
        index = int(request.url.host[3:])
        if index == len(self.hops):
            raise httpx.ConnectError("nothing listens there")
        _, doors, shedder = self.hops[index]
        door = doors.pop(0) if doors else "open"
        if door == "down":
            raise httpx.ConnectError("restarting")
        if door == "moved" or (door == "challenge" and request.method == "POST"):
            return httpx.Response(307 if door == "moved" else 401, headers={"location": "/elsewhere"})
        app = ShedMiddleware(self.app, shedder=shedder, trust=True) if shedder else self.app
        with refusing(shedder, retry_after=0.1) if shedder and door == "refuse" else nullcontext():
            return await httpx.ASGITransport(app).handle_async_request(request)

    async def app(self, scope, receive, send):
        request = Request(scope)
        index = int(request.url.hostname[3:])
        self.runs[index] += request.method == "POST"
        response = (
            await self.go_on(self.hops[index][0], f"http://hop{index + 1}/")
            if request.method == "POST"
            else None
        )
        await (response or Response())(scope, receive, send)

    async def go_on(self, ending, url):
        if ending == "see other":
            return RedirectResponse(url, 303)
        if ending == "admit":
            with refusing(inner := Shedder(clock=now)):
                await inner.admit()(asyncio.sleep)(0)
        if ending in ("ok", "500"):
            return Response(status_code=200 if ending == "ok" else 500)
        post = self.backoff.guard("next")(self.post) if ending == "guarded call" else self.post
        with spillgate.context(time_left=0 if ending == "late call" else None, clock=now):
            if ending != "relay":
                await post(url)
                return None
            reply = await self.client.post(url)
        return Response(reply.content, 502 if reply.status_code == 401 else reply.status_code, reply.headers)

    async def post(self, url):
        """As a careful caller would: it says that it did nothing only on a promise."""
        reply = await self.client.post(url)
        if "spillgate-refused" in reply.headers and not self.is_relayed(reply):
            raise Refused(spillgate.Reason.OVERLOAD, 0.1)
        reply.raise_for_status()

    def is_relayed(self, reply):
        """A service with no middleware may relay any header, so only the echo of the attempt counts."""
        return reply.headers.get("spillgate-attempt-id") != reply.request.headers.get("spillgate-attempt-id")


@settings(max_examples=300, deadline=None)
@given(CHAINS)
def test_no_post_handler_runs_twice(hops):
    @virtual
    async def call():
        chain = Chain(hops)
        with suppress(httpx.HTTPError, Refused):
            await chain.backoff.guard("first")(chain.post)("http://hop0/")
        assert max(chain.runs.values(), default=0) <= 1

    call()


def test_an_error_that_comes_out_of_a_wsgi_app_is_no_failure_to_connect():
    runs = []

    def app(*_):
        runs.append(1)
        raise httpx.ConnectError("its own call failed")

    with pytest.raises(httpx.ConnectError):
        Client(transport=httpx.WSGITransport(app)).post("http://shop/")

    assert runs == [1]


@pytest.mark.parametrize(("method", "promised"), [("POST", False), ("GET", True)])
def test_a_refusal_after_a_redirect_promises_nothing_of_a_post(connect, serve, method, promised):
    server, client = serve(in_turn(answer(303, "Location: /receipt\r\n"), refusal)), connect(attempts=1)
    follow = {} if client.library is requests else {"follow_redirects": True}

    response = client.request(method, server.url, **follow)

    assert (response.status_code, "spillgate-refused" in response.headers) == (503, promised)
    assert promised or response.headers["x-should-retry"] == "false"


def test_an_adapter_with_retries_of_its_own_goes_on_to_another_endpoint(serve, clock):
    dead, server = "http://127.0.0.1:9", serve()
    session = Session(backoff=Backoff(endpoints=[dead, server.url], clock=clock, sleep=clock.sleep))
    session.mount("http://", HTTPAdapter(max_retries=1))

    assert (session.post(dead).status_code, len(server.seen), clock.waits) == (200, 1, [])
    assert isinstance(session.get_adapter(dead), HTTPAdapter)


def test_the_second_step_of_digest_auth_is_guarded_too(serve, clock):
    server = serve(in_turn(answer(401, 'WWW-Authenticate: Digest realm="r", nonce="n"\r\n')))

    with spillgate.context(time_left=8, clock=clock):
        Session(backoff=Backoff(clock=clock)).get(server.url, auth=HTTPDigestAuth("user", "word"))

    assert [seen.headers["spillgate-timeout-ms"] for seen in server.seen] == ["8000"] * 2


def test_a_redirect_to_a_bad_port_raises_the_librarys_own_error(serve):
    server = serve(in_turn(answer(302, "Location: http://127.0.0.1:99999/\r\n")))

    with pytest.raises(requests.exceptions.InvalidURL):
        Session().get(server.url)


def test_a_local_refusal_of_an_sdks_retry_promises_nothing_of_its_first_attempt(connect, serve, clock):
    with spillgate.context(time_left=0, clock=clock):
        response = connect().request("POST", serve().url, headers={"x-stainless-retry-count": "1"})

    assert (response.status_code, "spillgate-refused" in response.headers) == (504, False)
