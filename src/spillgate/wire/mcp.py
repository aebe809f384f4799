"""What kind of message an MCP request's body holds, and a refusal as its JSON-RPC error."""

import json
import re
from collections.abc import Callable
from dataclasses import dataclass

from spillgate.terms import Refusal
from spillgate.wire.failures import failure_fields, failure_text
from spillgate.wire.refusals import DETAILS
from spillgate.wire.streams import object_in

LARGEST_BODY = 4 * 2**20  # bytes, as the SDK allows by default
CANCELLED = -32800  # the Language Server Protocol's code for a cancelled request, as MCP has none
LONGEST_NAME = 128  # characters in the name of a method or tool
FAILURE = "spillgate/failure"  # the key of a failure's cause in a result's `_meta`
# The SDK's client takes any error to `server/discover` for an old server, and keeps to the old protocol.
HOUSEKEEPING = ("ping", "tasks/cancel", "tasks/update", "server/discover")
POLLS = ("tasks/get", "tasks/result", "tasks/list")  # a limit that is meant for tasks must not bind these

_OWN_METHOD = re.compile(rb'"method"\s*:\s*"(?:tools|prompts|resources)\\?/')

RequestId = str | int


@dataclass(frozen=True, slots=True)
class Envelope:
    method: str = ""
    tool: str = ""
    id: RequestId | None = None
    cancels: RequestId | None = None
    is_housekeeping: bool = False  # a ping, a notification, or an answer that running work waits for


def read_envelope(body: bytes, load: Callable[[bytes], object] = json.loads) -> Envelope:
    message = object_in(body, load)
    method, params = _name(message.get("method")), message.get("params")
    params = params if isinstance(params, dict) else {}
    is_answer = "method" not in message and ("result" in message or "error" in message)
    is_notice = "id" not in message and method.startswith("notifications/")
    return Envelope(
        method,
        _name(params.get("name")) if method == "tools/call" else "",
        _id(message.get("id")),
        _id(params.get("requestId")) if method == "notifications/cancelled" else None,
        is_answer or is_notice or method in HOUSEKEEPING,
    )


def is_rpc(body: bytes) -> bool:
    """Whether a body looks like JSON-RPC, judged by its start alone."""
    return b'"jsonrpc"' in body[:256]


def is_mcps(body: bytes) -> bool:
    """Whether a body is a message of MCP, which needs no header or path to tell."""
    return b'"jsonrpc"' in body and _OWN_METHOD.search(body) is not None


def is_housekeeping(body: bytes) -> bool:
    """Whether the message is housekeeping. A body that starts as a tool call is not even parsed."""
    return b'"tools/call"' not in body[:256] and read_envelope(body).is_housekeeping


def _id(value: object) -> RequestId | None:
    return value if isinstance(value, str | int) else None


def _name(value: object) -> str:
    return value if isinstance(value, str) and len(value) <= LONGEST_NAME else ""


def with_cause(answer: bytes, find_cause: Callable[[], Refusal | None]) -> bytes:
    """A tool's error result gets the cause in its text and its `_meta`. Any other answer stays as it is."""
    try:
        message = json.loads(answer) if b'"isError"' in answer else {}
        if (result := message["result"])["isError"] is not True or (cause := find_cause()) is None:
            return answer
        result["content"].append({"type": "text", "text": failure_text(cause)})
        result["_meta"] = {**(result.get("_meta") or {}), FAILURE: failure_fields(cause)}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        return answer
    return json.dumps(message).encode()


def cancelled_error(request_id: RequestId) -> bytes:
    error = {"code": CANCELLED, "message": "The request was cancelled."}
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}).encode()


def rpc_error(refusal: Refusal, status: int, request_id: RequestId | None) -> bytes:
    """A refusal as a JSON-RPC error. Its code is the HTTP status, as MCP uses JSON-RPC's server codes."""
    error = {
        "code": status,
        "message": DETAILS[refusal.reason],
        "data": {"reason": refusal.reason, "retryAfterMs": refusal.retry_after_ms, "id": refusal.id},
    }
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}).encode()
