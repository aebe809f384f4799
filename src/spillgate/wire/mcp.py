"""What kind of message an MCP request's body holds, and a refusal as its JSON-RPC error."""

import json
from dataclasses import dataclass

from spillgate.terms import Refusal
from spillgate.wire.refusals import DETAILS

LARGEST_PEEK = 4 * 2**20  # bytes, as the SDK allows by default; a larger body is work of no known kind
LONGEST_NAME = 128


@dataclass(frozen=True, slots=True)
class Envelope:
    method: str = ""
    tool: str = ""
    id: str | int | None = None
    is_housekeeping: bool = False  # a ping, a notification, or an answer that running work waits for


def read_envelope(body: bytes | None) -> Envelope:
    try:
        message = json.loads(body or b"")
    except (ValueError, RecursionError):
        return Envelope()
    if not isinstance(message, dict):
        return Envelope()
    method, params, number = _name(message.get("method")), message.get("params"), message.get("id")
    is_answer = "method" not in message and ("result" in message or "error" in message)
    is_notice = "id" not in message and method.startswith("notifications/")
    return Envelope(
        method,
        _name(params.get("name")) if method == "tools/call" and isinstance(params, dict) else "",
        number if isinstance(number, str | int) else None,
        is_answer or is_notice or method in ("ping", "tasks/cancel"),
    )


def _name(value: object) -> str:
    return value if isinstance(value, str) and len(value) <= LONGEST_NAME else ""


def rpc_error(refusal: Refusal, status: int, request_id: str | int | None) -> bytes:
    """The code is the HTTP status, as MCP gives JSON-RPC's codes for servers other meanings."""
    error = {
        "code": status,
        "message": DETAILS[refusal.reason],
        "data": {"reason": refusal.reason, "retryAfterMs": refusal.retry_after_ms},
    }
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}).encode()
