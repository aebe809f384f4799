"""What every HTTP library's sender shares: the headers of an attempt, and the words of a local refusal."""

import inspect
import ssl
import time
from abc import abstractmethod
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeVar

from spillgate.backoff.call import Attempt, CallSpec, LocalRefusal
from spillgate.backoff.destinations import Address, is_under
from spillgate.client.backoff import Backoff
from spillgate.client.bodies import BodyWatch
from spillgate.client.caller import NOTHING, Sender
from spillgate.config.checks import require
from spillgate.runtime.context import OUTSIDE, current
from spillgate.system.chance import attempt_id
from spillgate.terms import Heard, Refused, Reply
from spillgate.wire.a2a import CallKind, is_old_call, kind_of
from spillgate.wire.claims import CLAIM_HEADERS, read_claims, write_claims
from spillgate.wire.jobs import digest_of, is_private, luck_of
from spillgate.wire.mcp import is_housekeeping, is_rpc, read_envelope, rpc_error
from spillgate.wire.models import MODEL_CALLS
from spillgate.wire.promise import REFUSED
from spillgate.wire.refusals import DO_NOT_RETRY, OVERLOAD_STATUSES, Headers, RefusalWriter, with_body
from spillgate.wire.replies import ACCEPTED, IDEMPOTENT, read_reply
from spillgate.wire.topics import topic_of
from spillgate.wire.usage import UsageReader, tokens_in_prompt

R = TypeVar("R")

MOST_DRAINED = 64 * 1024  # bytes of a discarded answer that are read, to keep its connection

BROKEN = Reply(Heard.FAILED, retryable=True)
# A timeout, or another failure that is not retried. Retrying a timeout would multiply the user's wait, and
# add to a slow server's load.
SILENT = Reply(Heard.FAILED)
UNREACHABLE = Reply(Heard.FAILED, retryable=True, untouched=True, unreachable=True)

_CREDENTIALS = frozenset({b"authorization", b"x-api-key", b"api-key", b"x-goog-api-key"})
_NOTEWORTHY = frozenset({*_CREDENTIALS, *CLAIM_HEADERS, b"a2a-version", b"mcp-session-id"})
_WRITERS = {status: RefusalWriter(status) for status in OVERLOAD_STATUSES}


def check_options(backoff: object, fallback: object, *, blocking: bool) -> None:
    require(isinstance(backoff, Backoff | None), "backoff", "a Backoff", backoff)
    fits = callable(fallback) and not (blocking and inspect.iscoroutinefunction(fallback))
    allowed = f"a {'plain ' if blocking else ''}function of the request and a Refused"
    require(fallback is None or fits, "fallback", allowed, fallback)


def is_bad_certificate(error: BaseException | None) -> bool:
    """Whether the error, or one of its causes, is a failed certificate check, which no retry can mend."""
    for _ in range(8):
        if error is None or isinstance(error, ssl.SSLCertVerificationError):
            break
        error = error.__cause__ or error.__context__
    return isinstance(error, ssl.SSLCertVerificationError)


def for_the_whole_call(request: Any, answer: R) -> R:
    """Remove the promise that no work began if it covers only a later step of the call.

    When a POST is redirected and the GET that follows is refused, the POST may well have run.
    """
    final: Any = answer
    if final.history and request.method not in IDEMPOTENT and REFUSED.decode() in final.headers:
        del final.headers[REFUSED.decode()]
        final.headers["x-should-retry"] = "false"
        final.status_code = 504 if final.status_code == 408 else final.status_code
    return answer


class HttpSender(Sender[R]):
    """R is the library's response, which has `status_code` and `headers`."""

    _endpoint = ""  # of the last attempt
    _awaits_end = False  # the call is judged only when its body ends

    def __init__(
        self,
        backoff: Backoff,
        fallback: Callable[[Any, Refused], Any] | None,
        request: Any,
        address: Address,
        headers: Sequence[tuple[bytes, bytes]],
        body: bytes | None,
    ) -> None:
        """`body` is None if it cannot be sent again. The request's own headers overrule the context."""
        self.request = request
        self.context = context = current()
        self._backoff, self.blocking_sleep = backoff, backoff.sleep
        self._fallback = fallback
        self._attempt_id: str | None = None
        self._job: str | None = None
        self._tier_stated = self._job_stated = False
        self._charge: Callable[[int, int], None] | None = None
        self.spec = spec = CallSpec(address, request.method in IDEMPOTENT, body is not None)
        if context is not OUTSIDE:
            self._tier_stated, self._job = context.stated, context.job
            spec.criticality, spec.tenant = context.criticality, context.tenant
            if request.method == "POST":  # a GET only repeats usage that an earlier call was charged for
                self._charge = context.token_meter()
        spec.kind = "read" if request.method in ("GET", "HEAD") else "write"
        self._body = body or b""
        if body:
            spec.topic = partial(topic_of, body)
            if is_rpc(body):
                spec.vital = is_housekeeping(body)
                if is_old_call(body):
                    self.note_agent_call()
        if not _NOTEWORTHY.isdisjoint(map(bytes.lower, dict(headers))):
            self._read_headers([(name.lower(), value) for name, value in headers])
        if self._job is not None:
            spec.luck = luck_of(self._job, time.time())

    def _read_headers(self, headers: Headers) -> None:
        spec = self.spec
        if claims := read_claims(headers):
            self._job, self._job_stated = claims.job or self._job, claims.job is not None
            spec.attempt, spec.deadline = claims.attempt, self._backoff.caller.clock() + claims.time_left
            if claims.criticality is not None:
                spec.criticality, self._tier_stated = claims.criticality, True
        for name, value in headers:
            if name in _CREDENTIALS:
                spec.credential = hash(value)
            elif name == b"x-stainless-retry-count":
                spec.retried_above = True
            elif name == b"mcp-session-id":
                spec.vital |= self.request.method == "DELETE"
            elif name == b"a2a-version":
                self.note_agent_call()

    def note_agent_call(self) -> None:
        """Treat this as an A2A call, and pin it to its endpoint: only `client.a2a` knows who holds a task."""
        spec = self.spec
        kind = kind_of(self.request.method, spec.address.path, self._body)
        spec.kind, spec.pinned, spec.vital = kind.value, True, kind is CallKind.CANCEL
        spec.idempotent |= kind is not CallKind.MESSAGE

    def claims(self, attempt: Attempt, time_left: float) -> list[tuple[str, str]]:
        self._attempt_id, self._endpoint = None if self.spec.idempotent else attempt_id(), attempt.endpoint
        tier = self.spec.criticality if self._tier_stated else None
        job = self._job and self._job_for(attempt)
        return write_claims(tier, time_left, attempt.number, self._attempt_id, job)

    def _job_for(self, attempt: Attempt) -> str | None:
        """The job to send: its name to our own hosts, a digest to other Spillgate servers, and else None.

        The name may identify an order or a person. One that the request's own header gives is always sent.
        """
        if self._job is None or self._job_stated or is_private(attempt.address.host):
            return self._job
        if any(is_under(attempt.address, group) for group in self._backoff.caller.rules.destinations.groups):
            return self._job
        return digest_of(self._job) if attempt.guarded else None

    def read(self, answer: Any) -> Reply:
        if answer.status_code >= 400:
            return read_reply(answer.status_code, answer.headers.get, self._attempt_id, time.time())
        breaking = self._backoff.caller.breaking  # while bodies break off, headers are no sign of health
        self._awaits_end = bool(breaking) and (self._endpoint, self.spec.subject()) in breaking
        self.show_body(answer, BodyWatch(self._charge and self._usage_in(answer, self._charge), self._judge))
        return NOTHING if self._awaits_end else ACCEPTED

    def _usage_in(self, answer: Any, charge: Callable[[int, int], None]) -> UsageReader | None:
        kind, path = answer.headers.get("content-type", "").lower(), self.spec.address.path.partition("?")[0]
        prompt = partial(tokens_in_prompt, self._body if path.endswith(MODEL_CALLS) else b"")
        return UsageReader(charge, prompt).expect(kind) if "json" in kind or "event-stream" in kind else None

    def _judge(self, error: Exception | None) -> None:
        """The body has ended, has broken off with this error, or has been left by the app."""
        is_broken = error is not None and self.read_error(error).heard is Heard.FAILED
        if is_broken or self._awaits_end:
            self._backoff.caller.hear_body_end(self.spec, self._endpoint, is_broken)

    @abstractmethod
    def show_body(self, answer: R, watch: BodyWatch) -> None:
        """Have the watch see the decoded body, as the app reads it."""

    def refuse(self, local: LocalRefusal) -> R:
        writer = _WRITERS[429 if local.status == 429 else 503]
        if local.untouched:
            status, headers, body = writer.write(local.refusal, None)
            headers.append(DO_NOT_RETRY)
        else:
            status, headers, body = writer.write_unfinished(local.refusal)
        if is_rpc(self._body):  # MCP's clients show their callers only the body
            body = rpc_error(local.refusal, status, read_envelope(self._body).id)
            headers = with_body(headers, b"application/json", body)
        return self.build(status, [*headers, (b"spillgate-local", local.cause.encode())], body)

    @abstractmethod
    def build(self, status: int, headers: Headers, body: bytes) -> R: ...

    def forbid_retries(self, ending: Any) -> None:
        if not isinstance(ending, Exception):
            ending.headers["x-should-retry"] = "false"

    async def fall_back(self, refused: Refused) -> tuple[R] | None:
        substitute = None if self._fallback is None else self._fallback(self.request, refused)
        if inspect.isawaitable(substitute):
            substitute = await substitute
        return None if substitute is None else (self.adopt(substitute),)

    def adopt(self, substitute: R) -> R:
        """Make the fallback's response look like one that was received."""
        return substitute


def is_short(content_length: str | None) -> bool:
    """Whether a discarded answer is small enough to read to its end, which keeps its connection open."""
    text = content_length or ""
    return text.isascii() and text.isdigit() and len(text) < 10 and int(text) <= MOST_DRAINED
