"""The API that model servers have copied from OpenAI: which calls run a model, and the shape of an error."""

import json
import re

from spillgate.terms import Reason, Refusal
from spillgate.wire.refusals import DETAILS

# Servers mount these under /v1, or elsewhere. The last is Anthropic's, which many of them serve too.
MODEL_CALLS = ("/completions", "/responses", "/embeddings", "/rerank", "/v1/messages")

_FINISHED = re.compile(rb'"finish_reason": ?"')
_TYPES = {Reason.QUOTA: "rate_limit_error", Reason.EXPIRED: "timeout_error"}


def says_finished(piece: bytes) -> bool:
    return _FINISHED.search(piece) is not None


def error_body(refusal: Refusal) -> bytes:
    error = {
        "message": DETAILS[refusal.reason],
        "type": _TYPES.get(refusal.reason, "overloaded_error"),
        "param": None,
        "code": refusal.reason,
    }
    return json.dumps({"type": "error", "error": error}).encode()
