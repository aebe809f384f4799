"""Health checks and preflights are never refused, and nothing else passes for one."""

import pytest
from fastapi import FastAPI
from starlette.middleware.gzip import GZipMiddleware

from spillgate import Shedder, ShedMiddleware
from spillgate.testing import refusing
from tests.support.apps import django_app, fastapi_app, starlette_app
from tests.support.asgi import Call, Service, full, guarded, stand_in_for, start
from tests.support.virtual import now, virtual

PREFLIGHT = {"Origin": "http://localhost", "Access-Control-Request-Method": "POST"}


async def is_exempt(app, *arguments, **options):
    with refusing():
        call = await start(app, *arguments, **options)
    return call.status != 503


@pytest.mark.parametrize(
    "path", ["/health", "/healthz/", "/readyz", "/metrics", "/.well-known/agent-card.json"]
)
@pytest.mark.parametrize("method", ["GET", "HEAD"])
@virtual
async def test_probes_are_answered_while_slots_and_queue_are_full(method, path):
    app = ShedMiddleware(Service(), shedder=Shedder(limit=1, max_queue=1, clock=now))
    calls = [await start(app, "/hold") for _ in range(3)]

    assert (calls[-1].status, (await start(app, path, method)).status) == (503, 200)


@pytest.mark.parametrize(
    "request_",
    [
        {"path": "/healthz-report"},
        {"path": "/health/records"},
        {"path": "/healthz/../work"},
        {"path": "/work/healthz"},
        {"path": "/apihealthz", "root_path": "/api"},
        {"path": "/healthz", "method": "POST"},
        {"path": "/healthz", "body": b"data"},
        {"path": "/healthz", "headers": {"Content-Length": "4"}},
        {"method": "OPTIONS"},
        {"method": "OPTIONS", "headers": PREFLIGHT, "body": b"data"},
        {"method": "GET", "headers": PREFLIGHT},
    ],
)
@virtual
async def test_a_lookalike_is_not_exempt(request_):
    assert (await Call(await full(), **request_)).status == 503


@virtual
async def test_a_preflight_is_never_refused():
    assert (await Call(await full(), "/orders", "OPTIONS", PREFLIGHT)).status == 200


@pytest.mark.parametrize("make", [starlette_app, fastapi_app, django_app])
@pytest.mark.parametrize("root", ["", "/behind/proxy"])
@virtual
async def test_health_is_exempt_under_any_fixed_prefix_and_real_work_is_not(make, root):
    app = guarded(stand_in_for(make()))
    paths = ["/healthz", "/api/v1/healthz", "/videos/live", "/users/7/health", "/api/v1/orders/health"]

    exempt = [path for path in paths if await is_exempt(app, root + path, root_path=root)]

    assert exempt == ["/healthz", "/api/v1/healthz"]


@pytest.mark.parametrize(
    ("make", "path"),
    [
        (fastapi_app, "/sub/healthz"),
        (fastapi_app, "/raw/metrics"),
        (starlette_app, "/raw/metrics"),
        (django_app, "/old/healthz"),
    ],
)
@virtual
async def test_health_is_exempt_in_mounted_apps_and_regex_routes(make, path):
    assert await is_exempt(guarded(stand_in_for(make())), path)


@virtual
async def test_add_middleware_finds_routes_that_were_added_after_it():
    app = fastapi_app()
    app.add_middleware(ShedMiddleware)

    @app.get("/late/healthz")
    async def late():
        return None

    with refusing():
        statuses = [(await Call(app, path)).status for path in ("/late/healthz", "/api/v1/orders/7")]

    assert statuses == [200, 503]


@virtual
async def test_health_is_exempt_behind_a_root_path_a_wrapper_and_an_unknown_router():
    mounting, rooted = FastAPI(), FastAPI(root_path="/shop")
    mounting.mount("/v1", GZipMiddleware(fastapi_app()))
    rooted.get("/health")(print)
    cases = (mounting, "/v1/api/v1/healthz"), (rooted, "/shop/health"), (None, "/api/v1/health/ready")

    assert [await is_exempt(guarded(stand_in_for(app)), path) for app, path in cases] == [True] * 3
