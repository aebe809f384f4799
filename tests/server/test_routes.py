"""A route is a bounded key, never a raw path."""

from itertools import product
from types import SimpleNamespace

import pytest

from tests.support.apps import django_app, fastapi_app, starlette_app
from tests.support.asgi import Call, guarded, stand_in_for
from tests.support.virtual import virtual


async def routes_after(app, paths, method="GET"):
    for path in paths:
        await Call(app, path, method)
    return {route for lane in app.shedder.snapshot().lanes for route in lane.routes}


@pytest.mark.parametrize(
    ("make", "hole"), [(starlette_app, "{id}"), (fastapi_app, "{id}"), (django_app, "<id>")]
)
@virtual
async def test_requests_are_grouped_by_the_frameworks_template(make, hole):
    paths = ["/orders/1", "/orders/two", "/api/v1/orders/3", "/missing", "/also/missing"]

    routes = await routes_after(guarded(stand_in_for(make())), paths)

    assert routes == {f"GET /orders/{hole}", f"GET /api/v1/orders/{hole}", "GET (unmatched)"}


@virtual
async def test_mounted_apps_keep_their_prefix():
    routes = await routes_after(guarded(fastapi_app()), ["/sub/orders/1", "/raw/a", "/raw/b/c"])

    assert routes == {"GET /sub/orders/{id}", "GET /raw/*"}


@pytest.mark.parametrize("inner", [None, SimpleNamespace(routes=[SimpleNamespace(path="/orders")])])
@virtual
async def test_without_a_known_router_ids_are_left_out_of_the_route(inner):
    routes = await routes_after(guarded(stand_in_for(inner)), ["/v1/orders/1", "/v1/orders/9f3c", "/search"])

    assert routes == {"GET /v1/orders/*", "GET /search"}


@virtual
async def test_endless_paths_and_methods_make_few_routes():
    app = guarded()
    words = ["".join(letters) for letters in product("ABCDEFG", repeat=3)]

    for word in words:
        routes = await routes_after(app, [f"/{word}"], method=word)

    assert len(routes) <= 65
