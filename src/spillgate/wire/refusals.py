"""A refusal, as an HTTP response."""

import json
from http import HTTPStatus
from math import ceil

from spillgate.terms import Reason, Refusal
from spillgate.wire.promise import REFUSED
from spillgate.wire.replies import ID, ORIGIN

CLOSE = b"connection", b"close"
DO_NOT_RETRY = b"x-should-retry", b"false"
OVERLOAD_STATUSES = (503, 429)

DETAILS = {
    Reason.OVERLOAD: "The service is overloaded.",
    Reason.STALE: "The request waited too long for its turn.",
    Reason.PRESSURE: "The service is short of resources.",
    Reason.DRAINING: "The service is about to stop.",
    Reason.QUOTA: "The caller has used up a quota.",
    Reason.EXPIRED: "The request could not finish before its deadline.",
}
# Reasons that get a 4xx: a caller can cause them at will, and proxies eject hosts for 5xx.
_OWN_DOING = {Reason.QUOTA: 429, Reason.EXPIRED: 408}

PROBLEM = b"application/problem+json"
_SECONDS, _MILLISECONDS, ATTEMPT_ID = b"retry-after", b"retry-after-ms", b"spillgate-attempt-id"
_ID, _ORIGIN = ID.encode(), ORIGIN.encode()
NOT_RELAYED = REFUSED, _ORIGIN  # headers of an answer from further down, which an app must not pass on
_ID_LINE = _ID + b": %s\r\n"
_HINT_AND_ID_LINES = _SECONDS + b": %d\r\n" + _MILLISECONDS + b": %d\r\n" + _ID_LINE

Headers = list[tuple[bytes, bytes]]


def with_body(headers: Headers, content_type: bytes, body: bytes) -> Headers:
    """A refusal's headers, for a body in another protocol's shape."""
    rest = (pair for pair in headers if not pair[0].startswith(b"content-"))
    return [(b"content-type", content_type), (b"content-length", b"%d" % len(body)), *rest]


def _problem(status: HTTPStatus, reason: Reason) -> bytes:
    problem = {"title": status.phrase, "status": status, "detail": DETAILS[reason], "reason": reason}
    return json.dumps(problem).encode()


def as_lines(headers: Headers) -> bytes:
    return b"".join(b"%s: %s\r\n" % header for header in headers)


def own_lines(refusal: Refusal, attempt_id: bytes | None) -> bytes:
    """The headers that `RefusalWriter.write` adds for this very refusal, as lines of HTTP/1.1."""
    wait, name = refusal.retry_after, (refusal.id or "").encode()
    lines = _ID_LINE % name if wait is None else _HINT_AND_ID_LINES % (ceil(wait), ceil(wait * 1000), name)
    return lines if attempt_id is None else b"%s%s: %s\r\n" % (lines, ATTEMPT_ID, attempt_id)


class RefusalWriter:
    """Refusing is the busiest path under overload, so all but the hint is worded ahead of time."""

    def __init__(self, overload_status: int) -> None:
        self._answers: dict[Reason, tuple[int, Headers, bytes]] = {}
        for reason in Reason:
            status = HTTPStatus(_OWN_DOING.get(reason, overload_status))
            body = _problem(status, reason)
            headers = [
                (b"content-type", PROBLEM),
                (b"content-length", b"%d" % len(body)),
                (b"cache-control", b"no-store"),
                (REFUSED, reason.encode()),
            ]
            if reason is Reason.DRAINING:  # so that a caller with a kept connection finds another instance
                headers.append(CLOSE)
            self._answers[reason] = status.value, headers, body

    def write(self, refusal: Refusal, attempt_id: bytes | None) -> tuple[int, Headers, bytes]:
        """The answer to a request of which no work began."""
        status, fixed, body = self._answers[refusal.reason]
        headers = fixed.copy()
        if (wait := refusal.retry_after) is not None:
            headers += (_SECONDS, b"%d" % ceil(wait)), (_MILLISECONDS, b"%d" % ceil(wait * 1000))
        if refusal.id is not None:
            headers.append((_ID, refusal.id.encode()))
        if attempt_id is not None:
            headers.append((ATTEMPT_ID, attempt_id))
        return status, headers, body

    def write_unfinished(self, refusal: Refusal, confides: bool = False) -> tuple[int, Headers, bytes]:
        """The answer when work began and then met a refusal: no promise, and advice not to retry.

        Retrying was the job of the inner call. A 408 becomes a 504, since some clients resend after a 408.
        Only a caller in whom the service `confides` is told where the refusal began.
        """
        status, headers, body = self.write(refusal, None)
        if confides and refusal.origin is not None:
            headers.append((_ORIGIN, refusal.origin.encode()))
        if status == HTTPStatus.REQUEST_TIMEOUT:
            status = HTTPStatus.GATEWAY_TIMEOUT.value
            body = _problem(HTTPStatus(status), refusal.reason)
            headers = with_body(headers, PROBLEM, body)
        return status, [*(pair for pair in headers if pair[0] != REFUSED), DO_NOT_RETRY], body
