"""Admits each A2A call with the guard of `protect()`, and forwards it to the upstream that has its task."""

import asyncio
from collections.abc import Awaitable
from contextlib import closing, suppress
from functools import partial
from math import inf
from typing import Any

from multidict import CIMultiDict
from pydantic_core import from_json

from spillgate.backoff.balance import Need
from spillgate.proxy.a2a.cards import CardHop, Interfaces
from spillgate.proxy.a2a.tasks import Polled, Slot, Tasks
from spillgate.proxy.attempts import Setup
from spillgate.proxy.body import EarlyRead
from spillgate.proxy.hop import Hop
from spillgate.proxy.links import BROKEN, Answer, Content, Link, as_fields
from spillgate.proxy.listings import relay_listing
from spillgate.proxy.readers import Reader
from spillgate.proxy.upstreams import Unreachable, Upstream
from spillgate.runtime.serving import Serving
from spillgate.server.a2a.guard import Admitted, AgentCall, AgentGuard, Terms
from spillgate.server.a2a.http import HttpBinding
from spillgate.server.asgi.answers import reporting_load
from spillgate.server.asgi.exchange import Exchange, promising_nothing
from spillgate.server.asgi.middleware import ShedMiddleware
from spillgate.server.asgi.types import Receive, Scope, Send
from spillgate.server.http.headers import without_root
from spillgate.server.rules import Rule
from spillgate.terms import Outcome
from spillgate.wire.a2a import PAUSED
from spillgate.wire.a2a_calls import EXTENDED_CARD, AgentRequest, is_running, report_in
from spillgate.wire.claims import CLAIM_HEADERS
from spillgate.wire.forwarding import asking_for_readable
from spillgate.wire.refusals import Headers
from spillgate.wire.replies import GATEWAY_FAILURES, REFUSALS
from spillgate.wire.streams import DocumentReader, object_in

SEARCH = 5.0  # seconds for the upstreams to say which of them holds a task

_NOT_FOR_POLLS = (b"accept", b"content-", b"idempotency-", b"if-", b"last-event-id", *CLAIM_HEADERS)


class _Caller(HttpBinding):
    """The guard's binding, and also the context of its call."""

    is_the_agents = True

    def __init__(self, request: AgentRequest, scope: Scope, receive: Receive, send: Send) -> None:
        super().__init__(scope, receive, send)
        self.state = {"request_id": request.id} if request.rest_base is None else {}


class Agents:
    def __init__(self, setup: Setup, middleware: ShedMiddleware) -> None:
        """Rules, trust and tenants come from `middleware`."""
        driver = self._driver = middleware.shedder.driver
        self.interfaces = Interfaces(partial(setattr, driver, "runs_tasks", True))
        self.tasks = Tasks(setup.clock, setup.upstreams)
        self._setup = setup

        def rule_for(call: AgentCall) -> Rule:
            scope = call.context.scope
            return middleware.classify(scope, scope).rule_for(scope)

        def requests(caller: _Caller, *details: Any) -> Any:
            return middleware.intake.requests(caller.scope, *details)

        self._guard = AgentGuard(Terms(driver, rule_for, requests, cancel=False, explicit=False), "")

    async def serve(self, request: AgentRequest, scope: Scope, receive: Receive, send: Send) -> None:
        if self._driver.load_report is not None:
            send = reporting_load(send, self._driver.load_report)
        with EarlyRead(self._setup.budget) as early:
            receive = await _read(request, early, receive) if scope["method"] == "POST" else receive
            if request.method == EXTENDED_CARD:
                return await CardHop(
                    self._setup, self.interfaces, scope, receive, promising_nothing(send)
                ).run()
            caller = _Caller(request, scope, receive, send)
            try:
                admitted = None if self._driver.off else await self._admit(request, caller)
                await self._forward(request, admitted, early, scope, caller.inbox.receive, send)
            except Exception:
                if not caller.refused:  # the guard raises after it has sent a refusal
                    raise
            finally:
                caller.inbox.close()
        return None

    async def _admit(self, request: AgentRequest, caller: _Caller) -> Admitted | None:
        return await self._guard.admit(
            AgentCall(request.method, None, caller),
            caller,
            task_time=lambda claims: inf if request.at_once else claims.time_left,
            at_once=request.at_once,
            follow_up=request.is_message and self.tasks.open.find(request.task_id) is not None,
        )

    async def _forward(
        self,
        request: AgentRequest,
        admitted: Admitted | None,
        early: EarlyRead,
        scope: Scope,
        receive: Receive,
        send: Send,
    ) -> None:
        new_hop = partial(_AgentHop, self._setup, self.tasks, request, early, scope)
        is_merged = request.method == "list_tasks" and len(self._setup.upstreams.with_state) > 1

        def run(hop: _AgentHop) -> Awaitable[None]:
            return relay_listing(self._setup, scope, hop.receive, hop.send) if is_merged else hop.run()

        if admitted is None:
            return await run(new_hop(receive, promising_nothing(send), None))
        serving = Serving(self._driver, *admitted)
        serving.awaits_piece = False  # an agent's first event is only a receipt
        stamp = self.tasks.open.find(request.task_id)
        slot = Slot(self._driver, admitted.permit, self._setup.timeout, stamp) if request.is_message else None
        exchange = Exchange(self._driver, self._setup.stalls, admitted.permit, serving, scope, receive, send)
        hop = new_hop(exchange.receive, exchange.send, slot)
        try:
            with serving:
                return await run(hop)
        finally:
            if slot is None:
                serving.finish()
            else:
                hop.hand_over(slot)
                if request.new_base is not None and hop.task_id is not None:  # only an agent names a task
                    self.interfaces.add(request.new_base)


async def _read(request: AgentRequest, early: EarlyRead, receive: Receive) -> Receive:
    """Fill in `request` from its body, and return a `receive` that starts over.

    This reads as much as the bounds allow, since some SDKs write a message's task id after its parts.
    """
    body, whole, receive = await early.peek(receive, lambda start: False)
    request.read_body(object_in(body, partial(from_json, allow_partial=not whole)), whole)
    return receive


class _AgentHop(Hop):
    """Forwards one A2A call, and reads the task's state from the answer as it passes."""

    is_an_api, hands_out_names = True, False
    task_id: str | None = None  # the task that the answer has named
    _runs = False  # whether that task is still running
    _saw_document = False  # the answer has had a document that was not too large

    def __init__(
        self,
        setup: Setup,
        tasks: Tasks,
        request: AgentRequest,
        early: EarlyRead,
        scope: Scope,
        receive: Receive,
        send: Send,
        slot: Slot | None,
    ) -> None:
        super().__init__(setup, scope, receive, send)
        self._tasks, self._request, self._early, self._slot = tasks, request, early, slot
        self.headers = asking_for_readable(self.headers)
        if slot is not None:
            slot.on_lost = lambda: self.stop() if self.gone else None

    async def find_need(self) -> Need[Upstream]:
        """Only the task's own upstream, if known. Another would deny the task, which is worse than a 502."""
        request, tasks = self._request, self._tasks
        if request.task_id is not None:
            home, self.seeks = tasks.homes.find(request.task_id), True
            if (home is None or home.is_down) and len(self.setup.upstreams.with_state) > 1:
                home = await self._search(request.task_id) or home  # the agents may share their store
            if home is not None and not home.is_gone:
                return Need([home])
        home = tasks.contexts.find(request.context_id)
        return Need(home=None if home is None or home.is_gone else home)

    def ask(self, link: Link, target: bytes, fields: CIMultiDict[str], body: Content) -> Awaitable[Answer]:
        """Tie a message's context to this upstream before sending, as the answer may take long."""
        if self.setup.upstreams.may_be_several and self._request.is_message and self.upstream is not None:
            self._tasks.contexts.note(self._request.context_id, self.upstream)
        return super().ask(link, target, fields, body)

    async def _search(self, task_id: str) -> Upstream | None:
        """Ask all upstreams for the task, and return the first that has it."""

        async def has_it(upstream: Upstream) -> Upstream | None:
            polled = await self._poller(task_id, upstream)()
            return upstream if polled is not None and polled.report is not None else None

        asking = [asyncio.create_task(has_it(each)) for each in self.setup.upstreams.with_state]
        try:
            with suppress(TimeoutError):
                for answer in asyncio.as_completed(asking, timeout=SEARCH):
                    if (home := await answer) is not None:
                        return home
            return None
        finally:
            for each in asking:
                each.cancel()

    def _poller(self, task_id: str, upstream: Upstream) -> "partial[Any]":
        path = without_root(self.scope["path"], self.scope["root_path"])
        call = self._request.poll(task_id, path, self.scope["query_string"])
        headers = [pair for pair in self.headers if not pair[0].startswith(_NOT_FOR_POLLS)]
        headers += [(name, b"application/json") for name in (b"accept", b"content-type")]
        return partial(_poll, upstream, headers, *call)

    def reader_for(self, answer: Answer) -> Reader | None:
        self._early.release()
        self._is_stream = answer.is_event_stream
        return DocumentReader(self._is_stream, self._note) if answer.status < 400 else None

    def _note(self, document: bytes) -> None:
        if (slot := self._slot) is not None:
            slot.note_progress()
        if self.task_id is not None and b'"state"' not in document:  # most of a stream is artifacts
            return
        self._saw_document = True
        if (report := report_in(object_in(document, from_json))) is None or self.upstream is None:
            return
        self._tasks.note(report, self.upstream)
        if slot is None:
            return
        self.task_id, state = report.task_id or self.task_id, report.state or "working"
        # A follow-up's first answer may still show the paused state from before the message.
        early = self._request.task_id is not None and (self._is_stream or self._request.at_once)
        self._runs = is_running(state) or (state in PAUSED and early and not report.is_update)
        slot.take_state("working" if self._runs else state)
        if self.gone:
            self.caller_left()

    def waits_until(self) -> float:
        return super().waits_until() if self._slot is None else inf

    def caller_left(self) -> None:
        """Stop, unless a task may be running whose id is not known yet and so cannot be polled."""
        if self._slot is not None and self._slot.is_held and self.task_id is None:
            self._slot.hung_up()
        else:
            self.stop()

    def hand_over(self, slot: Slot) -> None:
        """Pass the slot to `Tasks` if the task still runs, or else release it. Call when the hop ends."""
        if self._runs and slot.is_held and self.task_id is not None and self.upstream is not None:
            self._tasks.follow(self.task_id, slot, self.upstream, self._poller(self.task_id, self.upstream))
        else:  # a document that names no task is an error, with the status 200
            slot.release(Outcome.DECLINED if self._saw_document else None)


async def _poll(
    upstream: Upstream, headers: Headers, method: str, path: str, query: bytes, body: bytes | None
) -> Polled | None:
    fields, documents = as_fields(headers), list[bytes]()
    if upstream.is_tls or not upstream.takes_host.get(fields.get("host", ""), "host" in fields):
        fields["host"] = upstream.authority
    reader = DocumentReader(False, documents.append)
    try:
        with closing(
            await upstream.ask(method, upstream.target(path.encode(), query), fields, body)
        ) as answer:
            if answer.status in REFUSALS | GATEWAY_FAILURES:
                return None
            async for piece in answer.content.iter_any():
                reader.feed(piece)
    except (*BROKEN, Unreachable):
        return Polled(None)
    reader.end()
    return (
        Polled(report_in(object_in(documents[0], from_json)), hash(documents[0]))
        if documents
        else Polled(None)
    )
