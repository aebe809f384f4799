"""Retries happen at one layer only: not again in an SDK above our client, nor in the caller of a handler."""

import asyncio

import anthropic
import httpx
import openai
import pytest
from fastapi import FastAPI, Response

from spillgate import Backoff, Shedder, ShedMiddleware
from spillgate.client import httpx2
from spillgate.client.httpx import AsyncClient
from tests.support.asgi import Call
from tests.support.clients import refusal
from tests.support.stub import Last, answer
from tests.support.virtual import now, virtual


def ask_openai(url, client):
    openai.OpenAI(api_key="k", base_url=url, http_client=client).chat.completions.create(
        model="m", messages=[]
    )


def ask_anthropic(url, client):
    sdk = anthropic.Anthropic(api_key="k", base_url=url, http_client=client)
    sdk.messages.create(model="m", max_tokens=1, messages=[])


@pytest.mark.parametrize("ask", [ask_openai, ask_anthropic])
@pytest.mark.parametrize(
    ("reply", "safe", "attempts"),
    [
        (refusal, False, 4),
        (lambda request: answer(429, "retry-after-ms: 1\r\n"), True, 4),
        (lambda request: answer(429, "retry-after-ms: 1\r\n"), False, 3),
        (lambda request: Last(b""), True, 3),
    ],
    ids=["ours alone", "ours when declared safe", "the SDK's alone", "errors are the SDK's"],
)
def test_an_sdks_retries_do_not_multiply_ours(serve, clock, monkeypatch, ask, reply, safe, attempts):
    monkeypatch.setattr("time.sleep", clock.sleep)
    server = serve(reply)
    backoff = Backoff(safe_on_429=[server.url] * safe, clock=clock, sleep=clock.sleep)

    with httpx2.Client(backoff=backoff) as client, pytest.raises((openai.APIError, anthropic.APIError)):
        ask(server.url, client)

    assert [int(seen.headers["spillgate-attempt"]) for seen in server.seen] == list(range(1, attempts + 1))


def service(wrapped):
    transport = httpx.MockTransport(lambda request: httpx.Response(429, headers={"retry-after": "2"}))
    client, app = AsyncClient(transport=transport, backoff=Backoff(clock=now)), FastAPI()

    async def call():
        (await client.get("http://next/")).raise_for_status()

    @app.get("/direct")
    async def direct():
        await call()

    @app.get("/group")
    async def group():
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(call())

    @app.get("/relay")
    async def relay():
        return Response(status_code=(await client.get("http://next/")).status_code)

    @app.get("/bug")
    async def bug():
        try:
            await call()
        except httpx.HTTPError:
            return 1 / 0

    if wrapped:
        return app, ShedMiddleware(app, shedder=Shedder(clock=now))
    app.add_middleware(ShedMiddleware, shedder=Shedder(clock=now))
    return app, app


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize(("path", "status"), [("/direct", 503), ("/group", 503), ("/relay", 429)])
@virtual
async def test_a_refusal_that_escapes_is_overload_and_not_to_be_retried(wrapped, path, status):
    call = await Call(service(wrapped)[1], path)

    assert (call.status, call.headers["x-should-retry"]) == (status, "false")
    assert "spillgate-refused" not in call.headers


@pytest.mark.parametrize("wrapped", [False, True])
@virtual
async def test_another_error_after_a_refusal_is_still_the_apps(wrapped):
    call = Call(service(wrapped)[1], "/bug")

    with pytest.raises(ZeroDivisionError):
        await call

    assert call.status == 500


@virtual
async def test_the_apps_own_handler_for_the_error_is_respected():
    app, guarded = service(wrapped=True)

    @app.exception_handler(httpx.HTTPStatusError)
    async def mine(request, error):
        return Response("mine", 500)

    call = await Call(guarded, "/direct")

    assert (call.status, call.body) == (500, b"mine")
