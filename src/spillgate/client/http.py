"""What every HTTP library's carrier shares: the headers of an attempt, and the words of a local refusal."""

import inspect
import ssl
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from secrets import token_hex
from typing import Any, Generic, TypeVar

from spillgate.backoff.call import Attempt, Errand, LocalRefusal
from spillgate.backoff.places import Address
from spillgate.runtime.backoff import Backoff
from spillgate.runtime.context import current
from spillgate.runtime.options import require
from spillgate.terms import Heard, Refused, Reply
from spillgate.wire.claims import Claims, read_claims, write_claims
from spillgate.wire.refusals import OVERLOAD_STATUSES, REFUSED, Headers, RefusalWriter
from spillgate.wire.replies import ACCEPTED, IDEMPOTENT, read_reply

R = TypeVar("R")

MOST_DRAINED = 64 * 1024  # bytes of a discarded answer that are read, to keep its connection

BROKEN = Reply(Heard.FAILED, retryable=True)
SILENT = Reply(Heard.FAILED)  # a retry would multiply the user's timeout, and add to a slow server's load
UNREACHABLE = Reply(Heard.FAILED, retryable=True, untouched=True)

_CREDENTIALS = frozenset({b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key"})
_REWRITTEN = frozenset(
    b"spillgate-" + name for name in (b"attempt", b"attempt-id", b"criticality", b"timeout-ms", b"job")
)
_WRITERS = {status: RefusalWriter(status) for status in OVERLOAD_STATUSES}
_NO_CLAIMS = Claims()


def check_options(backoff: object, fallback: object, *, blocking: bool) -> None:
    require(isinstance(backoff, Backoff | None), "backoff", "a Backoff", backoff)
    fits = callable(fallback) and not (blocking and inspect.iscoroutinefunction(fallback))
    allowed = f"a {'plain ' if blocking else ''}function of the request and a Refused"
    require(fallback is None or fits, "fallback", allowed, fallback)


def is_bad_certificate(error: BaseException | None) -> bool:
    """No retry will mend that."""
    for _ in range(8):
        if error is None or isinstance(error, ssl.SSLCertVerificationError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLCertVerificationError)


class HttpCarrier(ABC, Generic[R]):
    """R is the library's response, which has `status_code` and `headers`."""

    def __init__(
        self,
        backoff: Backoff,
        fallback: Callable[[Any, Refused], Any] | None,
        request: Any,
        address: Address,
        headers: Sequence[tuple[bytes, bytes]],
        replayable: bool,
    ) -> None:
        """What the user wrote in the request's own headers counts for more than the context."""
        self.request = request
        self.context = context = current()
        self._backoff = backoff
        self._fallback = fallback
        self._attempt_id: str | None = None
        claims = read_claims(headers) or _NO_CLAIMS
        self._tier = context.criticality if claims.criticality is None else claims.criticality
        self._tier_stated = claims.criticality is not None or context.stated
        self._job = claims.job or context.job
        self.errand = errand = Errand(address, request.method in IDEMPOTENT, replayable, self._tier)
        errand.tenant, errand.attempt = context.tenant, claims.attempt
        errand.kind = "read" if request.method in ("GET", "HEAD") else "write"
        self.headers = headers  # less those that each attempt sets
        if claims is not _NO_CLAIMS:
            errand.deadline = backoff.caller.clock() + claims.time_left
            errand.retried_above = any(name.lower() == b"x-stainless-retry-count" for name, _ in headers)
            self.headers = [pair for pair in headers if pair[0].lower() not in _REWRITTEN]
        for name, value in headers:
            if name.lower() in _CREDENTIALS:
                errand.credential = hash(value)

    def claims(self, attempt: Attempt, time_left: float) -> list[tuple[str, str]]:
        self._attempt_id = None if self.errand.idempotent else token_hex(8)
        tier = self._tier if self._tier_stated else None
        return write_claims(tier, time_left, attempt.number, self._attempt_id, self._job)

    def read(self, answer: Any) -> Reply:
        if answer.status_code < 400:
            return ACCEPTED
        return read_reply(answer.status_code, answer.headers.get, self._attempt_id, time.time())

    def refuse(self, local: LocalRefusal) -> R:
        status, headers, body = _WRITERS[429 if local.status == 429 else 503].write_unfinished(local.refusal)
        if local.untouched:
            headers.append((REFUSED, local.refusal.reason.encode()))
        return self.build(status, [*headers, (b"spillgate-local", local.cause.encode())], body)

    @abstractmethod
    def build(self, status: int, headers: Headers, body: bytes) -> R: ...

    def settle(self, ending: Any) -> None:
        if not isinstance(ending, Exception):
            ending.headers["x-should-retry"] = "false"

    async def sleep(self, seconds: float) -> None:
        self._backoff.sleep(seconds)

    async def fall_back(self, refused: Refused) -> tuple[R] | None:
        substitute = None if self._fallback is None else self._fallback(self.request, refused)
        if inspect.isawaitable(substitute):
            substitute = await substitute
        return None if substitute is None else (self.adopt(substitute),)

    def adopt(self, substitute: R) -> R:
        """Make the fallback's response look like one that was received."""
        return substitute


def is_short(content_length: str | None) -> bool:
    text = content_length or ""
    return text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= MOST_DRAINED
