"""What the proxy reads of bodies and headers."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from spillgate.wire.a2a_calls import AgentRequest, report_in, request_at
from spillgate.wire.a2a_cards import carried, pointed_at_proxy
from spillgate.wire.claims import read_claims
from spillgate.wire.forwarding import asking_for_readable, for_upstream
from spillgate.wire.streams import DocumentReader, has_content

WORDS = (
    "method params message task id taskId contextId result status state kind configuration tenant url "
    "supportedInterfaces additionalInterfaces preferredTransport protocolBinding JSONRPC GRPC GetTask "
    "transport message/send http://a:1/x http://[ http://a:x //b"
)
words = st.sampled_from(WORDS.split())
documents = st.recursive(
    st.none() | st.booleans() | st.integers() | words | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(words, inner, max_size=5),
    max_leaves=20,
)


@given(documents, st.booleans())
def test_no_document_makes_a_reader_raise_or_changes_the_original(document, whole):
    before = json.dumps(document)

    (request := AgentRequest()).read_body(document, whole)
    report = report_in(document)
    card = pointed_at_proxy(document, 1, lambda url: "http://proxy" + url.path)

    assert whole or request.is_message
    assert report is None or isinstance(report.task_id, str | None)
    assert card is document or {url.netloc for url in carried(card, 1)} == {"proxy"}
    assert json.dumps(document) == before


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("POST /a2a/", ("send_message", None, None)),
        ("POST /A2A/acme/Message:Send/", ("send_message", "/a2a/acme", None)),
        ("POST /a2a/v1/tasks/t:1:cancel", ("cancel_task", "/a2a/v1", "t:1")),
        ("GET /a2a/tasks/t:subscribe", ("subscribe", "/a2a", "t")),
        ("GET /a2a/tasks/tasks", ("get_task", "/a2a", "tasks")),
        (
            "DELETE /a2a/tasks/t/pushNotificationConfigs/c",
            ("delete_task_push_notification_config", "/a2a", "t"),
        ),
        ("GET /a2a/v1/card", ("get_extended_agent_card", "/a2a/v1", None)),
        ("GET /a2a/card", None),
        ("GET /a2a", None),
        ("POST /a2ax/message:send", None),
    ],
)
def test_a_path_under_an_interface_names_its_call(line, expected):
    request = request_at(*line.split(), "/a2a")

    assert (request and (request.method, request.rest_base, request.task_id)) == expected


def test_a_card_keeps_only_what_the_proxy_carries_and_loses_its_signatures():
    grpc, rest = (
        {"url": "a:50051", "transport": "GRPC"},
        {"url": "http://a:9000/rest", "transport": "HTTP+JSON"},
    )
    elsewhere = {"url": "http://a:9001/", "transport": "JSONRPC"}
    card = {"url": grpc["url"], "preferredTransport": "GRPC", "signatures": [{}]}
    card["additionalInterfaces"] = [grpc, elsewhere, rest]

    assert pointed_at_proxy(card, 9000, lambda url: "http://proxy" + url.path) == {
        "url": "http://proxy/rest",
        "preferredTransport": "HTTP+JSON",
        "additionalInterfaces": [rest | {"url": "http://proxy/rest"}],
    }


def test_a_card_that_names_the_proxy_already_keeps_its_signatures():
    card = {"url": "https://proxy/", "signatures": [{}]}

    assert pointed_at_proxy(card, 9000, lambda url: url.geturl()) == card


@given(
    st.lists(st.lists(st.text("ab{}: ", min_size=1), min_size=1, max_size=3), max_size=4),
    st.sampled_from(["\n", "\r\n", "\r"]),
    st.integers(1, 40),
)
def test_events_are_found_however_their_stream_is_cut(sent, newline, size):
    lines = [
        line for event in sent for line in (": ping", "event: x", *(f"data: {each}" for each in event), "")
    ]
    stream, found = "".join(line + newline for line in lines).encode(), []
    reader = DocumentReader(True, found.append)

    for start in range(0, len(stream), size):
        reader.feed(stream[start : start + size])

    assert found == ["\n".join(event).encode() for event in sent]


def test_an_event_that_is_too_large_is_passed_over_and_the_next_is_read():
    reader = DocumentReader(True, (found := []).append)

    for piece in [b"data: ", *[b"1," * 2**19] * 9, b"\n", b"\ndata: b\n\n"]:
        reader.feed(piece)

    assert found == [b"b"]


@pytest.mark.parametrize("is_stream", [False, True])
@given(st.sampled_from(["a", '"', "\\", "é", "😀"]), st.booleans(), st.integers(60_000, 60_012))
@settings(max_examples=15)
def test_a_large_document_loses_only_its_long_strings(is_stream, letter, escaped, size):
    document = {"before": 'a"', "file": letter * 300_000, "more": [letter * 2000] * 3, "id": "t\\1"}
    text = json.dumps(document, ensure_ascii=escaped).encode()
    text = b"data: %s\n\n" % text if is_stream else text
    reader = DocumentReader(is_stream, (found := []).append)

    for start in range(0, len(text), size):
        reader.feed(text[start : start + size])
    reader.end()

    assert list(map(json.loads, found)) == [document | {"file": "", "more": [""] * 3}]


NAMES = [
    b"spillgate-job",
    b"spillgate_timeout-ms",
    b"grpc-timeout",
    b"x-request-start",
    b"connection",
    b"accept-encoding",
]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(NAMES), st.sampled_from([b"1", b"1S", b"br,,gzip;q=1", b"*", b""]) | st.binary()
        )
    )
)
def test_no_claim_of_a_stranger_and_no_unreadable_coding_goes_on(headers):
    passed = asking_for_readable(for_upstream(headers, caller_is_trusted=False, peer_is_a_proxy=False))

    assert read_claims([(name.replace(b"_", b"-"), value) for name, value in passed]) is None
    assert all(value.strip().lower().startswith((b"gzip", b"identity")) for _, value in passed)


@pytest.mark.parametrize(
    ("piece", "counts"),
    [
        (
            b'data: {"choices":[{"delta":{"role":"assistant","content":"","refusal":null},"index":0}]}\n\n',
            False,
        ),
        (b'data: {"choices": [{"delta": {"content": null, "role": "assistant"}}]}\n\n', False),
        (b'event: response.created\ndata: {"response":{}}\n\nevent: message_start\ndata: {}\n\n', False),
        (b'data: {"choices":[{"delta":{"role":"assistant","content":"Hi"}}]}\n\n', True),
        (b'data: {"choices":[{"delta":{"role":"assistant"}}]}\n\ndata: {"delta":{"content":"Hi"}}\n\n', True),
        (b'data: {"choices":[{"delta":{"tool_calls":[{"index":0}]}}]}\n\n', True),
    ],
)
def test_a_models_greeting_is_not_its_first_token(piece, counts):
    assert has_content(piece) is counts
