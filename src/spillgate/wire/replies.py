"""What an HTTP response says to its caller. A malformed value is ignored, and never raises."""

import re
from collections.abc import Callable
from datetime import UTC
from email.utils import parsedate_to_datetime

from spillgate.terms import Heard, Reason, Reply
from spillgate.wire.claims import LONGEST_VALUE
from spillgate.wire.promise import is_promised

REFUSALS = frozenset({429, 503, 529})
GATEWAY_FAILURES = frozenset({502, 504})
IDEMPOTENT = frozenset({"GET", "HEAD", "PUT", "DELETE", "OPTIONS", "TRACE", "QUERY"})
LONGEST_HINT = 366 * 86_400.0  # seconds

ACCEPTED = Reply(Heard.ACCEPTED)
ID, ORIGIN = "spillgate-refusal-id", "spillgate-origin"

_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?|\.[0-9]+")
_NAME = re.compile(r"[ -~]{1,256}")
_REASONS = {reason.value: reason for reason in Reason}

Header = Callable[[str], str | None]  # finds a value by its name in lower case


def read_reply(status: int, header: Header, attempt_id: str | None, unix_time: float) -> Reply:
    """Classify a response for the retry logic. `attempt_id` is the id that the request carried, if any."""
    if status < 400:
        return ACCEPTED
    promise = header("spillgate-refused")
    reason = _REASONS.get(promise or "", Reason.OVERLOAD)
    if reason is Reason.EXPIRED:
        return Reply(Heard.NOTHING, reason=reason, status=status)
    heard = Heard.REFUSED if status in REFUSALS else Heard.FAILED if status >= 500 else Heard.ACCEPTED
    advice = (header("x-should-retry") or "").strip().lower()
    passing = status in REFUSALS or status in GATEWAY_FAILURES
    return Reply(
        heard,
        retryable=advice == "true" or (passing and advice != "false"),
        untouched=is_promised(header, attempt_id),
        retry_after=retry_after(header, unix_time),
        reason=reason,
        status=status,
        personal=status == 429 and (not promise or reason is Reason.QUOTA),
        guarded=bool(promise),
        id=as_name(header(ID)),
        origin=as_name(header(ORIGIN)),
    )


def as_name(value: object) -> str | None:
    """An id or an origin, if it is fit to be passed on in a header."""
    return value.strip() if isinstance(value, str) and _NAME.fullmatch(value) else None


def where_it_began(reply: Reply, endpoint: str) -> str | None:
    """Where a refusal began: further down if the reply says so, and otherwise at this `endpoint`."""
    return reply.origin or as_name(f"{endpoint} {reply.id or ''}")


def retry_after(header: Header, unix_time: float) -> float | None:
    """Seconds to wait. A date is read against the response's own `Date`, as clocks differ."""
    if (milliseconds := _number(header("retry-after-ms"))) is not None:
        return min(LONGEST_HINT, milliseconds / 1000)
    text = header("retry-after")
    if (seconds := _number(text)) is None and (until := _date(text)) is not None:
        seconds = max(0.0, until - (_date(header("date")) or unix_time))
    return None if seconds is None else min(LONGEST_HINT, seconds)


def _number(text: str | None) -> float | None:
    if text is None or len(text) > LONGEST_VALUE:
        return None
    # A header that was sent twice reaches us joined by a comma.
    parts = [part.strip() for part in text.split(",")]
    return max(map(float, parts)) if all(map(_NUMBER.fullmatch, parts)) else None


def _date(text: str | None) -> float | None:
    if text is None or len(text) > LONGEST_VALUE:
        return None
    try:
        moment = parsedate_to_datetime(text)
        return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    except (ValueError, OverflowError):
        return None
