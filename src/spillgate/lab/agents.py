"""Load for an A2A agent.

The agent's card says how to send it a message. A request counts as served only if its task completes, or the
agent replies with a message.
"""

import json
from collections.abc import Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any
from urllib.parse import urlsplit

from spillgate.lab.load.dialer import explain, tls_context
from spillgate.lab.load.target import Target
from spillgate.lab.plan import UNIQUE, LoadError, Step, Stream
from spillgate.terms import Outcome
from spillgate.wire.a2a import TERMINAL, state_name
from spillgate.wire.a2a_cards import CARD_PATHS

LARGEST_CARD = 2**20  # bytes
CARD_TIMEOUT = 10.0


def agent_stream(
    url: str, text: str, *, headers: Sequence[tuple[str, str]] = (), verify: bool = True, **options: Any
) -> Stream:
    """Read the agent's card, and return a stream of messages that each wait for their task to end.

    The messages go to the host in `url`, even if the card names another.
    """
    binding, version, path = _choose(_read_card(Target.parse(url), headers, verify))
    if version.startswith("0."):
        parts = [{"kind": "text", "text": text}]
        message = {"kind": "message", "messageId": UNIQUE, "role": "user", "parts": parts}
        method, params = "message/send", {"message": message, "configuration": {"blocking": True}}
    else:
        message = {"messageId": UNIQUE, "role": "ROLE_USER", "parts": [{"text": text}]}
        method, params = "SendMessage", {"message": message}
    body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params} if binding == "JSONRPC" else params
    ours = [("Content-Type", "application/json"), ("A2A-Version", version)]
    given = {name.lower() for name, _ in headers}
    return Stream(
        method="POST",
        path=(path or "/") if binding == "JSONRPC" else path.rstrip("/") + "/message:send",
        headers=[*(pair for pair in ours if pair[0].lower() not in given), *headers],
        body=json.dumps(body).encode(),
        judge=fault_in,
        **options,
    )


def _read_card(target: Target, headers: Sequence[tuple[str, str]], verify: bool) -> Any:
    """Fetch and parse the agent's card.

    `Target.request` writes the request, so it carries the same credentials and given headers as the load.
    Error messages leave out the URL's query, which may hold a secret.
    """
    path, mark, query = target.path.partition("?")
    if not path.endswith(".json"):
        path = path.rstrip("/") + CARD_PATHS[0]
    request = target.request(Stream(steps=[Step(1, 1)], path=path + mark + query, headers=headers), None)
    connection = HTTPConnection(target.host, target.port, timeout=CARD_TIMEOUT)
    if target.scheme == "https":
        tls = tls_context(verify)
        connection = HTTPSConnection(target.host, target.port, timeout=CARD_TIMEOUT, context=tls)
    try:
        with closing(connection):
            connection.send(request)
            with HTTPResponse(connection.sock) as answer:
                answer.begin()
                if answer.status != 200:
                    raise LoadError(f"there is no agent card at {path}: the server answered {answer.status}")
                return json.loads(answer.read(LARGEST_CARD))
    except TimeoutError:
        raise LoadError(f"cannot read the agent card from {target} in {CARD_TIMEOUT:g} s") from None
    except OSError as error:
        raise LoadError(f"cannot read the agent card from {target}: {explain(error)}") from None
    except HTTPException:
        raise LoadError(f"cannot read the agent card from {target}: the answer was not HTTP/1.1") from None
    except (ValueError, RecursionError):
        raise LoadError(f"the agent card at {path} is not JSON of at most {LARGEST_CARD:,} bytes") from None


def _choose(card: Any) -> tuple[str, str, str]:
    """The binding, protocol version and path of the first interface that we can speak to."""
    try:
        offered = [
            (each["protocolBinding"], each.get("protocolVersion") or "1.0", each["url"])
            for each in card.get("supportedInterfaces", ())
        ] or [(card.get("preferredTransport", "JSONRPC"), "0.3", card["url"])]
        for binding, version, url in offered:
            if binding == "JSONRPC" or (binding == "HTTP+JSON" and not version.startswith("0.")):
                return binding, ".".join(version.split(".")[:2]), urlsplit(url).path
    except (AttributeError, KeyError, TypeError, ValueError):
        raise LoadError("the agent card has no well-formed interface") from None
    raise LoadError("the agent card offers neither JSON-RPC nor, at protocol 1.0, HTTP+JSON")


def fault_in(body: bytes) -> str | None:
    """Say why the body of a successful HTTP answer is not a completed task, or return None if it is.

    An agent may reply with a message and start no task. That counts as completed.
    """
    try:
        answer = json.loads(body)
        if answer.get("error") is not None:
            return f"JSON-RPC error {int(answer['error']['code'])}"
        result = answer.get("result", answer)
        if result.get("message") is not None or result.get("kind") == "message":
            return None
        state = state_name((result.get("task") or result)["status"]["state"])
    except (ValueError, OverflowError, RecursionError, AttributeError, KeyError, TypeError):
        return "the answer was no A2A task or message"
    return None if TERMINAL.get(state) is Outcome.SERVED else f"the task was {state[:20]}"
