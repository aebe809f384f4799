"""A route is a bounded key, never a raw path."""

from itertools import product
from types import SimpleNamespace

import flask
import pytest
from django.urls import get_resolver, path, register_converter
from fastapi import FastAPI
from hypothesis import given
from hypothesis import strategies as st
from starlette.applications import Starlette
from starlette.routing import Match, Route
from werkzeug.routing import BaseConverter

import spillgate
from spillgate.server.http.templates import router_of
from tests.support.apps import django_app, fastapi_app, starlette_app
from tests.support.asgi import Call, guarded, reply, stand_in_for
from tests.support.virtual import virtual


async def routes_after(app, paths, method="GET"):
    for each in paths:
        await Call(app, each, method)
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


@virtual
async def test_a_scanners_paths_keep_no_real_route_from_being_one():
    async def shop(scope, receive, send):
        await reply(send, status=200 if scope["path"] == "/report" else 404)

    junk = ["/" + "".join(letters) for letters in product("abcdefg", repeat=3)]

    assert "GET /report" in await routes_after(guarded(shop), junk * 4 + ["/report"] * 4)


class Costly:
    regex = "[0-9]+"

    def to_python(self, value):
        pytest.fail("the app's converter ran")


@virtual
async def test_no_converter_of_djangos_runs(monkeypatch):
    register_converter(Costly, "costly")
    app = stand_in_for(django_app())
    monkeypatch.setattr(get_resolver(), "url_patterns", [path("carts/<costly:cart>", print)])

    assert await routes_after(guarded(app), ["/carts/7", "/carts/x"]) == {
        "GET /carts/<costly:cart>",
        "GET (unmatched)",
    }


@virtual
async def test_nor_does_one_of_flasks():
    site = flask.Flask(__name__)
    site.url_map.converters["costly"] = type("Converter", (Costly, BaseConverter), {})
    for rule in ("/<path:page>", "/carts/<costly:cart>", "/carts/new"):
        site.add_url_rule(rule, rule, print)

    routes = await routes_after(guarded(stand_in_for(site)), ["/carts/7", "/carts/new", "/carts/7/x"])

    assert routes == {"GET /carts/<costly:cart>", "GET /carts/new", "GET /<path:page>"}


@pytest.mark.parametrize("make", [starlette_app, django_app])
@virtual
async def test_a_rule_that_no_route_can_match_gets_a_warning(make, caplog):
    sound, mistyped = ["/orders/{n}", "GET /orders/7", "/api/*", "/videos/live/"], ["/order/{n}", "/videos"]

    await routes_after(
        guarded(stand_in_for(make()), rules=dict.fromkeys(sound + mistyped, "sheddable")), "/a"
    )

    assert caplog.messages == [f"the rule for {each!r} matches none of the app's routes" for each in mistyped]


@virtual
async def test_a_rule_binds_what_the_app_routes_under_its_root_path_and_for_head():
    app, seen = FastAPI(root_path="/api"), []

    @app.api_route("/reports", methods=["GET", "HEAD"])
    async def reports():
        seen.append(spillgate.current().criticality.label)

    await routes_after(
        guarded(app, rules={"GET /reports": "sheddable"}), ["/api/reports", "/reports"], "HEAD"
    )

    assert seen == ["sheddable"] * 2


WORDS = st.sampled_from(["a", "b", "7", "a.json", "7.json", ""])
HOLES = st.sampled_from(["{%s}", "{%s:int}", "{%s:path}", "{%s}.json"])


@given(st.lists(st.lists(WORDS | HOLES, max_size=4), min_size=1, max_size=8), st.data())
def test_the_route_found_is_the_one_that_starlette_would_take(shapes, data):
    routes = []
    for number, words in enumerate(shapes):
        template = "/" + "/".join(word.replace("%s", f"x{at}") for at, word in enumerate(words))
        routes.append(Route(template, print, methods=["GET" if number % 3 else "PROPFIND"]))
    router = router_of(Starlette(routes=routes))

    for _ in range(20):
        method, words = data.draw(
            st.tuples(st.sampled_from(["GET", "PROPFIND"]), st.lists(WORDS, max_size=6))
        )
        scope = {"type": "http", "method": method, "path": "/" + "/".join(words)}
        taken = next((each.path for each in routes if each.matches(scope)[0] is Match.FULL), "(unmatched)")
        assert router.find(method, scope["path"]).path == taken
