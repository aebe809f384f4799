"""A request's way to an upstream: which are tried, and when it goes on to another or waits for one.

What must stay true:

- A request is sent again only if that is safe: the upstream could not be reached, promised that no work
  began, or did not know what was asked for; or the method is idempotent.
- The caller is promised that no work began only if that is known of every attempt.
"""

import time
from collections.abc import Awaitable, Callable, Container, Iterator
from dataclasses import dataclass, field
from math import inf

from multidict import CIMultiDict

from spillgate.admission.queue.wait_policy import BOUND
from spillgate.backoff.balance import Need
from spillgate.proxy.body import Body, ReadBudget
from spillgate.proxy.links import BROKEN, Answer, Content, Link, as_fields
from spillgate.proxy.upstreams import CONNECTING, HASTY, Unreachable, Upstream, Upstreams
from spillgate.runtime.context import current
from spillgate.runtime.serving import Serving
from spillgate.server.asgi.exchange import Stalls
from spillgate.server.asgi.types import Receive, Scope
from spillgate.server.http.headers import body_length
from spillgate.server.uvicorn.bounded import EMPTY_QUERY
from spillgate.system.chance import attempt_id
from spillgate.terms import Criticality, Heard, Reason
from spillgate.wire import addresses, forwarding, names
from spillgate.wire.claims import OUTSIDER, Claims, read_claims, write_claims
from spillgate.wire.listings import plain_name
from spillgate.wire.models import model_in_path
from spillgate.wire.replies import ACCEPTED, IDEMPOTENT, read_reply
from spillgate.wire.topics import topic_of

# Keys in the scope: when the request reached the proxy; and the start of its body, if that has been read.
ARRIVED, BODY = "spillgate.arrived", "spillgate.body"
RESTART = 60.0  # seconds for which upstreams that are all down are taken to be restarting
AGAIN = 0.25  # seconds until an upstream that is draining is asked again
MOST_HOSTS = 256  # names for the proxy that are remembered for one upstream

ANY = Need[Upstream]()
_NO_CLAIMS = Claims()


@dataclass
class Setup:
    """What all hops of one proxy share."""

    upstreams: Upstreams
    clock: Callable[[], float]
    timeout: float  # seconds for which an upstream may be silent
    trusts_callers: bool
    proxies: Container[str]  # the addresses whose forwarding headers are believed
    budget: ReadBudget = field(default_factory=ReadBudget)
    stalls: Stalls = field(init=False)


class OutOfFiles(Exception):
    pass


class Attempts:
    # Every request has one, so what seldom changes is left to the class.
    upstream: Upstream | None = None  # the last that was tried
    answer: Answer | None = None  # its answer
    need = ANY
    model = ""
    seeks = False  # it names something that not every upstream may know
    untouched = True  # no attempt can have begun any work
    is_an_api = False  # it is a call of a protocol that we know, and of no page that a Host might guard
    answer_by = inf  # a trusted caller's deadline for the answer to begin
    is_asking = False  # an attempt has been made, and has had no answer
    _counted: Upstream | None = None  # it is among that one's calls in flight
    _reply = ACCEPTED

    def __init__(self, setup: Setup, scope: Scope, receive: Receive) -> None:
        self.setup, self.scope, self.receive, self.clock = setup, scope, receive, setup.clock
        self.method: str = scope.get("method", "GET")
        self.raw_path: bytes = scope["raw_path"][len(scope["root_path"]) :]
        self.body = Body(receive, body_length(scope), setup.clock)
        self.claims = read_claims(scope["headers"]) or _NO_CLAIMS
        self.heard_at = self.sent_at = self.clock()
        peer = scope["client"][0] if scope.get("client") else ""
        self.headers = forwarding.for_upstream(
            scope["headers"], caller_is_trusted=setup.trusts_callers, peer_is_a_proxy=peer in setup.proxies
        )
        scheme = b"https" if scope["scheme"] in ("https", "wss") else b"http"
        version = scope.get("http_version", "1.1").encode()
        self.given = forwarding.add_forwarding(self.headers, peer.encode(), scheme, version)
        self._host = self.given.get(b"host", b"").decode("latin-1")

    def names(self) -> Iterator[names.Name]:
        """What it names that an upstream may have handed out."""
        yield from names.in_url(self.raw_path + b"?" + self.scope["query_string"])
        yield from names.in_json(self.scope.get(BODY, b""))
        yield from names.in_cookies(self.given.get(b"cookie", b""))

    async def find_need(self) -> Need[Upstream]:
        upstreams = self.setup.upstreams
        if upstreams.wants_models and not self.model:
            body = self.scope.get(BODY, b"")
            self.model = plain_name(
                topic_of(body) if b'"model"' in body else model_in_path(self.scope["path"])
            )
        need, self.seeks = upstreams.need_of(self.names(), self.model, self.scope["path"])
        return need

    def ask(self, link: Link, target: bytes, fields: CIMultiDict[str], body: Content) -> Awaitable[Answer]:
        return link.ask(self.method, target, fields, body)

    async def is_for_another(self, upstream: Upstream, answer: Answer) -> bool:
        """Whether an answer says that the request has come to the wrong upstream, and was not begun."""
        if answer.status != 404 or self.model or upstream.doubt:
            return answer.status == 404
        target, is_safe = self.raw_path + b"?" + self.scope["query_string"], self.method in IDEMPOTENT
        return self.seeks and (
            is_safe or self.is_an_api or names.are_sought(target, self.scope.get(BODY, b""))
        )

    async def find_answer(self) -> Answer | None:
        """Returns the answer to relay, or None if no upstream could be reached in time."""
        upstreams, until = self.setup.upstreams, None
        while True:
            if upstreams.may_be_several:
                self.need = await self.find_need()
            await self._try_in_turn(upstreams.order(self.need, self.clock()))
            if self.answer is not None and not await self._is_for_a_restart(self.answer):
                return self.answer
            until = until or self._held_until()
            if (left := until - self.clock()) <= 0 or not self.body.is_replayable:
                return self.answer
            self.stop_counting()
            current().note_backoff()
            await upstreams.wait_for_one(left if self.answer is None else min(left, AGAIN))
            if self.answer is not None:
                self.answer.close()
                self.answer = None

    async def _is_for_a_restart(self, answer: Answer) -> bool:
        """Whether the upstream is draining, or lacks state whose holder may soon be back."""
        if (home := self.need.home) is not None and home.is_down and self.upstream is not None:
            return await self.is_for_another(self.upstream, answer)
        return self._reply.reason is Reason.DRAINING and self.untouched

    def _held_until(self) -> float:
        """A call waits for a restart as it would in the queue. A health check does not."""
        admission, upstreams = current().admission, self.setup.upstreams
        if admission is None or not admission[0].enforcing or RESTART < upstreams.all_down_for() < inf:
            return -inf
        longest, deadline = admission[0].policy.max_wait, admission[1].request.deadline
        if longest is None:
            longest = RESTART if self.setup.trusts_callers and deadline != inf else BOUND
        return min(self.clock() + longest, deadline - AGAIN)

    async def _try_in_turn(self, untried: list[Upstream]) -> None:
        """This leaves the last answer in `answer`: a refusal or a 404 is better than a 502."""
        may_resend, deniers = self.method in IDEMPOTENT, []
        while untried:
            upstream = untried.pop(0)
            if upstream.is_down and (
                self.upstream is not None or untried or self._held_until() > self.clock()
            ):
                continue
            try:
                answer = await self._attempt_by_any_name(upstream, bool(untried))
            except Unreachable as error:
                self.setup.upstreams.lose(upstream, error)
                continue
            except BROKEN:  # as when it closes an idle connection just as we use it
                self.untouched = False
                if not (may_resend and self.body.is_replayable) or self.body.is_cut:
                    raise
                self.judge(True)
                untried = [upstream] if upstream is self.need.home or not untried else untried
                may_resend = False
                continue
            if not untried or not self.body.is_replayable:
                break
            if await self.is_for_another(upstream, answer):
                deniers.append(upstream)
                untried = untried if self.seeks or self.model else untried[:1] * (len(deniers) < 2)
            elif not self._may_go_on(upstream):
                break
            elif self._reply.heard is Heard.FAILED:
                self.judge(True)
                untried, may_resend = untried[:1] * may_resend, False
        if deniers and self.answer is not None:
            self._learn_from(deniers, self.answer)

    def _may_go_on(self, upstream: Upstream) -> bool:
        """After a refusal; or after an error, from an upstream that has been failing more than the others."""
        reply = self._reply
        if upstream is self.need.home or not (reply.untouched or self.method in IDEMPOTENT):
            return False
        if reply.heard is Heard.REFUSED and reply.retryable and not reply.personal:
            upstream.turned_away(reply.retry_after, self.heard_at)
            return True
        return reply.heard is Heard.FAILED and upstream.doubt > 0

    def _learn_from(self, deniers: list[Upstream], answer: Answer) -> None:
        """A 404 counts against an upstream only if another has then served the call."""
        for upstream in deniers if answer.status < 400 and not self.seeks else ():
            if self.model:
                self.setup.upstreams.note_lacking(upstream, self.model, self.scope["path"])
            else:
                self.setup.upstreams.judge(upstream, True, self.need, self.heard_at)

    async def _attempt_by_any_name(self, upstream: Upstream, has_others: bool) -> Answer:
        """The upstream gets the caller's `Host`, or its own name if it turns that down."""
        host, takes_it = self._host, upstream.takes_host.get(self._host)
        is_renamed = upstream.is_tls or not host or (takes_it is False and self._may_rename())
        answer = await self._attempt(upstream, is_renamed, has_others)
        if is_renamed or (takes_it and answer.status < 400):
            return answer
        if len(upstream.takes_host) >= MOST_HOSTS:
            upstream.takes_host.clear()
        if answer.status < 400:
            upstream.takes_host.setdefault(host, True)
        elif await self._is_for_its_host(answer, bool(takes_it)):
            status, answer = answer.status, await self._attempt(upstream, True, False)
            upstream.takes_host[host] = answer.status == status
        return answer

    async def _is_for_its_host(self, answer: Answer, was_taken: bool) -> bool:
        if answer.status not in (400, 403, 421) or not (self.body.is_replayable and self._may_rename()):
            return False
        if answer.status == 421 or addresses.is_local(self._host) or (was_taken and not self.is_an_api):
            return answer.status == 421
        text = await answer.peek()
        return b"host header" in text.lower() if answer.status == 400 else not text or b"host" in text.lower()

    def _may_rename(self) -> bool:
        return not addresses.may_be_rebound(self.given, self._host)

    async def _attempt(self, upstream: Upstream, is_renamed: bool, has_others: bool) -> Answer:
        if self.answer is not None and self.answer.upload is not None:
            self.answer.upload.cancel()
        self.stop_counting()
        self._counted, self.sent_at = upstream, self.clock()
        upstream.in_flight += 1  # before any await, or calls that come together would all choose it
        body, attempt = await self.body.for_attempt(), attempt_id()
        link = upstream.idle_link() or await self._connect(upstream, has_others)
        if self.answer is not None:
            self.answer.close()
        self.upstream, self.answer, claims = upstream, None, self._claims_to_pass(attempt)
        fields = as_fields(self.headers, claims)
        if is_renamed:
            fields["host"] = upstream.authority
        if self.claims.received is not None and any("timeout" in name for name, _ in claims):
            # The timeouts that are passed on already allow for the request's age.
            fields.popall("x-request-start", None)
        target = upstream.target(self.raw_path, self.scope["query_string"]) + self.scope.get(EMPTY_QUERY, b"")
        self.is_asking = True
        answer = self.answer = await self.ask(link, target, fields, body)
        self.heard_at, self.is_asking = self.clock(), False
        if upstream.is_down:
            self.setup.upstreams.regain(upstream)
        self._reply = (
            ACCEPTED
            if answer.status < 400
            else read_reply(answer.status, answer.header, attempt, time.time())
        )
        self.untouched &= self._reply.untouched
        return answer

    async def _connect(self, upstream: Upstream, has_others: bool) -> Link:
        if self.untouched and self.scope["type"] == "http" and self.setup.upstreams.is_out_of_files():
            raise OutOfFiles
        return await upstream.new_link(HASTY if has_others else CONNECTING)

    def _claims_to_pass(self, attempt: str) -> list[tuple[str, str]]:
        """The `Spillgate-*` headers for one attempt. This also sets `answer_by`.

        They carry what a trusted caller said, less the time spent so far, and any tier that the operator set.
        """
        claims, context = self.claims if self.setup.trusts_callers else _NO_CLAIMS, current()
        tier = context.criticality if context.stated else claims.criticality
        if claims.criticality is None and tier is Criticality.CRITICAL:
            tier = None  # the upstream may have rules of its own
        if claims is _NO_CLAIMS:
            return [*write_claims(tier, inf, 1, attempt, None), *[OUTSIDER] * (not self.setup.trusts_callers)]
        began = self.scope[ARRIVED] - (context.request.age if isinstance(context, Serving) else 0.0)
        self.answer_by, spent = began + claims.time_left, self.clock() - began
        passed = write_claims(tier, claims.time_left - spent, claims.attempt, attempt, claims.job)
        return (
            passed + [OUTSIDER] * claims.is_outsider + forwarding.task_timeout(claims.task_time_left - spent)
        )

    def judge_answer(self, tells_of_failure: bool) -> None:
        """Short of a 5xx, a failure may be the caller's. It counts only if the peers get such calls too."""
        reply, need = self._reply, self.need
        is_tied = need.home or (self.seeks and (self.is_an_api or need.holders or reply.status == 404))
        if reply.untouched and self.upstream is not None and not reply.personal:
            self.upstream.turned_away(reply.retry_after, self.clock())
        elif reply is ACCEPTED and not tells_of_failure:
            self.judge(False)
        elif not (is_tied or reply.untouched) or (reply.status or 0) >= 500:
            self.judge(True)

    def judge(self, has_failed: bool) -> None:
        if self.upstream is not None:
            self.setup.upstreams.judge(self.upstream, has_failed, self.need, self.clock())

    def stop_counting(self) -> None:
        if self._counted is not None:
            self._counted.in_flight -= 1
            self._counted = None
