"""The official A2A client, over our transport: it backs off, and goes to another agent when one refuses."""

import asyncio
import inspect
import time
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import aclosing, contextmanager
from contextvars import Context, ContextVar
from dataclasses import dataclass, replace
from functools import wraps
from typing import Any

from spillgate import a2a_sdk
from spillgate.backoff.call import Attempt
from spillgate.backoff.destinations import Address, Destinations
from spillgate.config.checks import require
from spillgate.extras import needs
from spillgate.recent import Recent
from spillgate.runtime.context import current
from spillgate.runtime.refused_calls import note_refused_call
from spillgate.system.log import logger
from spillgate.terms import Refused
from spillgate.wire.a2a import EXTENSION_URI
from spillgate.wire.failures import read_failure
from spillgate.wire.replies import as_name

with needs("a2a"):
    from a2a.client import A2ACardResolver, Client, ClientCallInterceptor, ClientConfig, ClientFactory
    from a2a.types import AgentCard, Task

    from spillgate.client.httpx import AsyncClient
    from spillgate.client.httpx_family import AsyncHttpxSender

__all__ = ["connect", "overload_in"]

# Tasks and contexts whose *home*, the agent that holds them, is remembered. The home of any other task is
# found by asking each agent.
REMEMBERED = 50_000

RETRY_CARDS = 5.0  # seconds between looks for an agent whose card could not be read


async def connect(
    agents: str | AgentCard | Sequence[str | AgentCard],
    config: ClientConfig | None = None,
    *,
    interceptors: Sequence[ClientCallInterceptor] = (),
    **options: Any,
) -> Client:
    """A client for one agent or for several equivalent ones, each given by its base URL or its card.

    `options` are those of `spillgate.client.httpx.AsyncClient`. All agents get the same credentials.
    """
    listed = [agents] if isinstance(agents, str | AgentCard) else list(agents)
    require(bool(listed), "agents", "a URL, a card, or a list of them", agents)
    config = config or ClientConfig()
    require(config.httpx_client is None, "config.httpx_client", "unset; pass its options instead", "a client")
    http = _Http(**options)
    try:
        factory = ClientFactory(replace(config, httpx_client=http))
        group = _Group(listed, http, lambda card: factory.create(card, interceptors=[*interceptors]))
        errors = await group.read_cards()
        if not group.clients:
            raise errors[0]
    except BaseException:
        await http.aclose()
        raise
    for error in errors:
        logger.warning("an agent's card could not be read, so it is left out until it can be: %s", error)
    client = group.clients[0]
    close = client.close
    _Router(http, group).steer(client)

    async def close_all() -> None:
        group.stop_looking()
        await asyncio.gather(close(), http.aclose())

    vars(client)["close"] = close_all  # the SDK leaves an HTTP client that it was given open
    return client


def overload_in(event: Any) -> Refused | None:
    """Why a task failed, if it was for overload, a quota or its deadline; and when to try again.

    It takes a task, or anything that the client yields. Unlike after a refusal, some work has been done.
    """
    cause = read_failure(a2a_sdk.status_metadata(a2a_sdk.event_in(event)).get(EXTENSION_URI))
    if cause is None:
        return None
    refused = Refused(cause.reason, cause.retry_after)
    refused.origin = cause.origin
    refused.midway = True  # if it is raised, `guard()` must not take it to mean that no work began
    return refused


class _Group:
    """The equivalent agents. One whose card cannot be read is left out, and looked for again."""

    def __init__(
        self, agents: list[str | AgentCard], http: AsyncClient, client_for: Callable[[AgentCard], Client]
    ) -> None:
        self.clients: list[Client] = []
        self.destinations = Destinations()
        self.missing = agents
        self.is_single = len(agents) == 1
        self._http = http
        self._client_for = client_for
        self._look: asyncio.Task[list[BaseException]] | None = None
        self._next_look = 0.0

    async def read_cards(self) -> list[BaseException]:
        """Read the cards of the missing agents. Returns the errors of those that still cannot be read."""
        results = await asyncio.gather(*map(self._card_of, self.missing), return_exceptions=True)
        clients = self.clients + [self._client_for(each) for each in results if isinstance(each, AgentCard)]
        pairs = zip(self.missing, results, strict=True)
        self.missing = [agent for agent, result in pairs if not isinstance(result, AgentCard)]
        self.destinations, self.clients = Destinations([_bases(clients)]), clients
        return [result for result in results if isinstance(result, BaseException)]

    async def _card_of(self, agent: str | AgentCard) -> AgentCard:
        if isinstance(agent, AgentCard):
            return agent
        return await A2ACardResolver(self._http, agent).get_agent_card()

    def look_for_missing(self, *, urgently: bool) -> "asyncio.Task[list[BaseException]] | None":
        """Read the missing cards in the background, if due. Returns the latest such task while any is
        missing.
        """
        due = urgently or time.monotonic() >= self._next_look
        if self.missing and due and (self._look is None or self._look.done()):
            self._next_look = time.monotonic() + RETRY_CARDS
            self._look = asyncio.create_task(self._read_quietly(), context=Context())
        return self._look if self.missing else None

    async def _read_quietly(self) -> list[BaseException]:
        try:
            return await self.read_cards()
        except ValueError as error:  # the agent is back, but its binding, version or tenant differs
            logger.warning("an agent will not be called: %s", error)
            return []

    def stop_looking(self) -> None:
        if self._look is not None:
            self._look.cancel()


def _bases(clients: list[Any]) -> list[Address]:
    """The agents' base addresses. Requests are resent unchanged, so all must use the same protocol."""
    interfaces = [a2a_sdk.interface_of(client) for client in clients]
    dialects = {(binding, tenant) for _, binding, tenant in interfaces}
    if len(dialects) > 1 or (len(clients) > 1 and interfaces[0][0] is None):
        raise ValueError(
            f"equivalent agents need the same HTTP binding, version and tenant, got {sorted(dialects)}"
        )
    return list(dict.fromkeys(Address.parse(url or "grpc") for url, _, _ in interfaces))


@dataclass(slots=True)
class _Steering:
    """What the router, which knows tasks, and the sender, which knows endpoints, share about one call."""

    http: object  # an interceptor's own calls, through another client, must not be steered
    destinations: Destinations
    pinned: bool
    home: str | None
    vital: bool = False
    answered_by: str | None = None


_STEERING: ContextVar[_Steering | None] = ContextVar("spillgate.steering", default=None)


class _Sender(AsyncHttpxSender):
    def __init__(self, client: Any, send: Callable[[Any], Any], request: Any) -> None:
        super().__init__(client, send, request)
        steering = _STEERING.get()
        self._steering = steering = steering if steering is not None and steering.http is client else None
        if steering is not None:
            self.note_agent_call()
            self.spec.destinations = steering.destinations
            self.spec.pinned, self.spec.home = steering.pinned, steering.home
            self.spec.vital |= steering.vital

    async def send(self, attempt: Attempt, time_left: float) -> Any:
        answer = await super().send(attempt, time_left)
        if self._steering is not None:
            self._steering.answered_by = attempt.endpoint
        return answer


class _Http(AsyncClient):
    sender = _Sender


@contextmanager
def _steered(steering: _Steering) -> Iterator[None]:
    token = _STEERING.set(steering)
    try:
        yield
    finally:
        _STEERING.reset(token)


class _Router:
    """Sends whatever names a task, or a known context, only to the agent that holds it."""

    def __init__(self, http: object, group: _Group) -> None:
        self._http = http
        self._group = group
        self._homes = Recent[str](REMEMBERED)
        self._get_task = group.clients[0].get_task

    def steer(self, client: Client) -> None:
        """Replace each method that sends a request."""
        for name, method in inspect.getmembers(client, inspect.ismethod):
            if name in Client.__abstractmethods__ and "request" in inspect.signature(method).parameters:
                vars(client)[name] = self._steering(name, method)

    def _steering(self, name: str, method: Callable[..., Any]) -> Callable[..., Any]:
        async def unary(request: Any, **options: Any) -> Any:
            with _steered(steering := await self._plan(name, request, options)):
                return self._learn(await method(request, **options), steering)

        async def streaming(request: Any, **options: Any) -> AsyncIterator[Any]:
            steering = await self._plan(name, request, options)
            async with aclosing(method(request, **options)) as events:
                with _steered(steering):  # the request is sent in the first step
                    event = await anext(events, None)
                while event is not None:
                    yield self._learn(event, steering)
                    event = await anext(events, None)

        return wraps(method)(streaming if inspect.isasyncgenfunction(method) else unary)

    async def _plan(self, name: str, request: Any, options: dict[str, Any]) -> _Steering:
        self._group.look_for_missing(urgently=False)
        task_id, context_id = _names_in(request)
        if task_id:
            question = a2a_sdk.question_about(task_id, request)
            home = await self._home_of(question, options.get("context"), name == "cancel_task")
        else:
            home = self._homes.find(context_id)
        message = a2a_sdk.message_in(request)
        roams = message is not None and not message.task_id and home is None
        return _Steering(self._http, self._group.destinations, not roams, home)

    async def _home_of(self, question: Any, context: Any, vital: bool) -> str | None:
        if (home := self._homes.find(question.id)) is not None or self._group.is_single:
            return home
        group, asked = self._group, set[Address]()
        home, doubt = await self._ask_around(question, asked, context, vital)
        if home is None and (look := group.look_for_missing(urgently=True)) is not None:
            doubt = next(iter(await asyncio.shield(look)), doubt)
        if home is None:
            home, later_doubt = await self._ask_around(question, asked, context, vital)
            doubt = later_doubt or doubt
        if home is None and doubt is not None:  # the agent that gave the error may hold the task
            raise doubt
        return home

    async def _ask_around(
        self, question: Any, asked: set[Address], context: Any, vital: bool
    ) -> tuple[str | None, BaseException | None]:
        """Ask each agent not yet `asked` for the task. Returns (its holder, None), or (None, any error)."""
        destinations, doubt = self._group.destinations, None
        for base in [each for each in destinations.groups[0] if each not in asked]:
            asked.add(base)
            try:
                with _steered(_Steering(self._http, destinations, True, base.name, vital)):
                    await self._get_task(question, context=context)
            except a2a_sdk.CallError as error:
                doubt = doubt if a2a_sdk.is_not_found(error) else error
            else:
                return base.name, None
        return None, doubt

    def _learn(self, result: Any, steering: _Steering) -> Any:
        event = a2a_sdk.event_in(result)
        if (overload := overload_in(event)) is not None:  # in case the calling task fails because of it
            note_refused_call(self, overload.reason, overload.retry_after)
            current().note_call(origin=overload.origin or as_name(steering.answered_by))
        if steering.answered_by is not None and not self._group.is_single:
            task_id = event.id if isinstance(event, Task) else getattr(event, "task_id", "")
            for name in filter(None, (task_id, getattr(event, "context_id", ""))):
                self._homes.note(name, steering.answered_by)
        return result


def _names_in(request: Any) -> tuple[str, str]:
    """The task and the context that a request is about."""
    if (message := a2a_sdk.message_in(request)) is not None:
        return message.task_id or next(iter(message.reference_task_ids or ()), ""), message.context_id or ""
    return getattr(request, "task_id", None) or getattr(request, "id", ""), getattr(request, "context_id", "")
