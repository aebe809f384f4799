import pytest

from spillgate import Criticality, Rule, current
from tests.support.asgi import Call, full, guarded, reply
from tests.support.virtual import virtual

RULES = {
    "POST /orders/{id}": Criticality.CRITICAL_PLUS,
    "get, head /reports/*": Rule(criticality="sheddable"),
    "/reports/daily": "sheddable-plus",
    "/a.b": Criticality.SHEDDABLE,
}


async def tell_tier(scope, receive, send):
    await reply(send, current().criticality.label.encode())


@pytest.mark.parametrize(
    ("method", "path", "tier"),
    [
        ("POST", "/orders/7", b"critical_plus"),
        ("POST", "/orders/7/", b"critical_plus"),
        ("GET", "/orders/7", b"critical"),
        ("POST", "/orders/7/items", b"critical"),
        ("HEAD", "/reports/2020/may", b"sheddable"),
        ("GET", "/reports/daily", b"sheddable"),
        ("PUT", "/reports/daily", b"sheddable_plus"),
        ("GET", "/a.b", b"sheddable"),
        ("GET", "/axb", b"critical"),
    ],
)
@pytest.mark.parametrize("root", ["", "/api"])
@virtual
async def test_the_first_rule_that_matches_sets_the_tier(root, method, path, tier):
    assert (await Call(guarded(tell_tier, rules=RULES), root + path, method, root_path=root)).body == tier


@virtual
async def test_a_function_is_asked_about_each_request_and_its_failure_is_logged_once(caplog):
    rulings = {b"bot": Criticality.SHEDDABLE, b"person": None}
    app = guarded(tell_tier, rules=lambda scope: rulings[scope["query_string"]])

    tiers = [(await Call(app, query_string=query)).body for query in (b"bot", b"person", b"?", b"?")]

    assert tiers == [b"sheddable", b"critical", b"critical", b"critical"]
    assert len(caplog.records) == 1


@virtual
async def test_rules_set_lanes_and_exemptions():
    rules = {"/admin": Rule(lane="admin"), "/hook": Rule(exempt=True), "/metrics": Rule(exempt=False)}
    app = await full(rules=rules)

    statuses = [(await Call(app, path)).status for path in ("/admin", "/hook", "/metrics")]

    assert statuses == [200, 200, 503]


@virtual
async def test_a_rule_can_name_the_route():
    app = guarded(rules={"/files/*": Rule(route="files")})

    await Call(app, "/files/a")

    assert app.shedder.snapshot().lanes[0].routes == ("files",)
