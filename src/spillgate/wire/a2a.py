"""The A2A protocol's side of the wire: refusals in its error shapes, and what kind of call a request is."""

import json
import re
from enum import StrEnum
from typing import Any

from spillgate.terms import Outcome, Refusal
from spillgate.wire.grpc import status_name
from spillgate.wire.refusals import DETAILS

EXTENSION_URI = "urn:spillgate:a2a:load-shedding:v1"
DOMAIN = "spillgate"
RPC_REFUSED = -32000  # JSON-RPC's first code for servers; A2A reserves those from -32001
PEEK = 512  # bytes of a body in which a client looks for the method

PAUSED = ("input-required", "auth-required")
TERMINAL = {
    "completed": Outcome.SERVED,
    "rejected": Outcome.DECLINED,
    "canceled": Outcome.DECLINED,
    "failed": Outcome.FAILED,
}

_RPC_METHOD = re.compile(rb'"method"\s*:\s*"([\w/]+)"')
_OLD_METHODS = (b"message/", b"tasks/get", b"tasks/cancel", b"tasks/resubscribe", b"tasks/pushNotification")
_REST_CANCEL = re.compile(r"/tasks/[^/]+:cancel$")
_REST_READ = re.compile(r"/tasks/[^/]+:subscribe$")


class CallKind(StrEnum):
    MESSAGE = "write"
    READ = "read"
    CANCEL = "cancel"


def _method_of(body: bytes) -> bytes:
    """The JSON-RPC method, or b"". Only one that stands before any nested object counts."""
    found = _RPC_METHOD.search(body[1:PEEK].partition(b"{")[0])
    return found[1] if found else b""


def is_old_call(body: bytes) -> bool:
    """Whether a JSON-RPC request is one of protocol 0.3, whose clients send no header that says so."""
    return _method_of(body).startswith(_OLD_METHODS)


def asks_to_return_at_once(request: Any) -> bool:
    """Whether a parsed JSON-RPC message asks for an answer before its task ends, at 1.0 or 0.3."""
    try:
        configuration = request["params"]["configuration"]
        return configuration.get("returnImmediately") is True or configuration.get("blocking") is False
    except (LookupError, TypeError, AttributeError):
        return False


def state_name(state: str) -> str:
    """One spelling for both versions: "TASK_STATE_INPUT_REQUIRED" is "input-required"."""
    return state.lower().removeprefix("task_state_").replace("_", "-").replace("cancelled", "canceled")


def kind_of(http_method: str, path: str, body: bytes) -> CallKind:
    """Classify an A2A client's request. When in doubt it is a message, the kind least safe to resend."""
    path = path.partition("?")[0]
    if http_method == "GET" or _REST_READ.search(path):
        return CallKind.READ
    if _REST_CANCEL.search(path):
        return CallKind.CANCEL
    method = _method_of(body)
    if method in (b"CancelTask", b"tasks/cancel"):
        return CallKind.CANCEL
    reads = method.startswith((b"Get", b"List", b"Subscribe")) or method.endswith((b"/get", b"/resubscribe"))
    return CallKind.READ if reads else CallKind.MESSAGE


def error_details(refusal: Refusal) -> list[dict[str, Any]]:
    """`google.rpc` details, as JSON."""
    kind = "type.googleapis.com/google.rpc."
    details = [{"@type": kind + "ErrorInfo", "reason": refusal.reason.upper(), "domain": DOMAIN}]
    if (wait := refusal.retry_after_ms) is not None:
        details.append({"@type": kind + "RetryInfo", "retryDelay": f"{wait / 1000:.3f}s"})
    return details


def rpc_error(refusal: Refusal, request_id: object) -> bytes:
    error = {"code": RPC_REFUSED, "message": DETAILS[refusal.reason], "data": error_details(refusal)}
    return json.dumps({"jsonrpc": "2.0", "id": request_id, "error": error}).encode()


def rest_error(refusal: Refusal, status: int) -> bytes:
    error = {
        "code": status,
        "status": status_name(refusal),
        "message": DETAILS[refusal.reason],
        "details": error_details(refusal),
    }
    return json.dumps({"error": error}).encode()
