"""The proxy reads some bodies as they pass. However odd one is, it arrives unchanged and keeps no slot."""

from hypothesis import example, given
from hypothesis import strategies as st

from spillgate import Quota, Tenant
from tests.support.damage import damaged
from tests.support.network import answer, is_idle, networked, without_card

BODIES = [
    b'{"messages": [{"input": {"model": "inner"}}], "model": "small"}',
    b'{"jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": {"name": "add"}}',
    b'{"id": 1, "result": {"isError": true, "content": []}}',
    b'data: {"choices": [{"finish_reason": "stop"}], "usage": {"prompt_tokens": 4, "total_tokens": 6}}\n\n',
]
ANSWER_HEADERS = [{}, {"content-type": "text/event-stream"}, {"content-encoding": "gzip"}]


@networked
async def echo_through_the_proxy(net, path, bodies, headers):
    async def echo(scope, receive, send):
        await answer(send, 200, (await receive())["body"], headers)

    net.serve(9000, without_card(echo))
    shedder = await net.proxy(9000, tenants={"*": Tenant(quotas={"tokens": Quota(rate=1e12)})})

    for body in bodies * 2:  # a name that has been served becomes a route
        echoed = await net.call("POST", path, data=body, auto_decompress=False)
        assert (echoed.status, echoed.body) == (200, body)

    assert is_idle(shedder)


@given(
    st.sampled_from(["/v1/chat/completions", "/mcp"]),
    st.lists(damaged(BODIES), min_size=1, max_size=3),
    st.sampled_from(ANSWER_HEADERS),
)
@example("/v1/chat/completions", [BODIES[0].replace(b"small", rb"\ud800")], {})
@example("/mcp", [BODIES[1].replace(b"add", rb"\ud800")], {})
def test_a_damaged_body_passes_both_ways_unchanged(path, bodies, headers):
    echo_through_the_proxy(path, bodies, headers)
