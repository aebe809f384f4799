"""How work that had begun, such as a task or a tool, tells its caller that it failed for want of capacity."""

import re
from collections.abc import Mapping
from math import ceil
from typing import Any

from spillgate.terms import Reason, Refusal
from spillgate.wire.replies import LONGEST_HINT, as_name

_TEXTS = {Reason.EXPIRED: "The deadline passed.", Reason.QUOTA: "The caller has used up a quota."}
# As httpx, requests, a2a-sdk and the models' SDKs word their errors.
_CLIENTS_WORDS = re.compile(r"(error \\?'|HTTP Error |Error code: )(429|503|529)|(429|503) \w+ Error: ")


def failure_text(cause: Refusal) -> str:
    """The cause as a sentence, for people and models."""
    text = _TEXTS.get(cause.reason, "A service that it needs is overloaded.")
    return text if cause.retry_after is None else f"{text} Try again in {ceil(cause.retry_after)} s."


def failure_fields(cause: Refusal, confides: bool = False) -> dict[str, Any]:
    """The cause as JSON fields, for programs. There is no `retryAfterMs` when a retry cannot help."""
    hint = {} if cause.retry_after is None else {"retryAfterMs": cause.retry_after_ms}
    origin = {"origin": cause.origin} if confides and cause.origin else {}
    return {"reason": cause.reason.value, **hint, **origin}


def read_failure(fields: object) -> Refusal | None:
    """The inverse of `failure_fields`. A malformed value is ignored, and never raises."""
    if not isinstance(fields, Mapping) or fields.get("reason") not in list(Reason):
        return None
    wait = fields.get("retryAfterMs")
    hint = wait / 1000 if isinstance(wait, int | float) and 0 <= wait <= 1000 * LONGEST_HINT else None
    return Refusal(Reason(fields["reason"]), hint, origin=as_name(fields.get("origin")))


def quotes_a_refusal(text: str) -> bool:
    """Whether it has an HTTP client's words for a refusal, which a framework may pass off as an answer."""
    return _CLIENTS_WORDS.search(text) is not None
