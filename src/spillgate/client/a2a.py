"""The official A2A client, over our transport: it backs off, and goes to another agent when one refuses."""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Callable, Sequence
from contextvars import Context, ContextVar
from dataclasses import dataclass, replace
from typing import Any

from spillgate.backoff.call import Attempt
from spillgate.backoff.places import Address, Places
from spillgate.extras import needs
from spillgate.runtime.checks import require
from spillgate.runtime.log import logger

with needs("a2a"):
    from a2a.client import A2ACardResolver, Client, ClientCallContext, ClientConfig, ClientFactory
    from a2a.client.interceptors import AfterArgs, BeforeArgs, ClientCallInterceptor
    from a2a.types import AgentCard, GetTaskRequest, SendMessageRequest, Task
    from a2a.utils.errors import A2AError, TaskNotFoundError

    from spillgate.client.httpx import AsyncClient
    from spillgate.client.httpx_family import AsyncCarrier

__all__ = ["connect"]

REMEMBERED = 50_000  # tasks and contexts; the home of any other task is found by asking each agent

RETRY_CARDS = 5.0  # seconds between looks for an agent whose card could not be read

_KEY = "spillgate.steering"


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
        group = _Group(listed, http, lambda card: factory.create(card, [*interceptors, router]))
        router = _Router(http, group)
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

    async def close_all() -> None:
        group.stop_looking()
        await asyncio.gather(close(), http.aclose())

    vars(client)["close"] = close_all  # the SDK leaves an HTTP client that it was given open
    return client


class _Group:
    """The equivalent agents. One whose card cannot be read is left out, and looked for again."""

    def __init__(
        self, agents: list[str | AgentCard], http: AsyncClient, client_for: Callable[[AgentCard], Client]
    ) -> None:
        self.clients: list[Client] = []
        self.places = Places()
        self.missing = agents
        self.is_single = len(agents) == 1
        self._http = http
        self._client_for = client_for
        self._look: asyncio.Task[list[BaseException]] | None = None
        self._next_look = 0.0

    async def read_cards(self) -> list[BaseException]:
        """Returns why those that are still missing could not be read."""
        results = await asyncio.gather(*map(self._card_of, self.missing), return_exceptions=True)
        clients = self.clients + [self._client_for(each) for each in results if isinstance(each, AgentCard)]
        pairs = zip(self.missing, results, strict=True)
        self.missing = [agent for agent, result in pairs if not isinstance(result, AgentCard)]
        self.places, self.clients = Places([_bases(clients)]), clients
        return [result for result in results if isinstance(result, BaseException)]

    async def _card_of(self, agent: str | AgentCard) -> AgentCard:
        if isinstance(agent, AgentCard):
            return agent
        return await A2ACardResolver(self._http, agent).get_agent_card()

    def look_for_missing(self, *, urgently: bool) -> "asyncio.Task[list[BaseException]] | None":
        """In the background, and one look at a time."""
        due = urgently or time.monotonic() >= self._next_look
        if self.missing and due and (self._look is None or self._look.done()):
            self._next_look = time.monotonic() + RETRY_CARDS
            self._look = asyncio.create_task(self._read_quietly(), context=Context())
        return self._look if self.missing else None

    async def _read_quietly(self) -> list[BaseException]:
        try:
            return await self.read_cards()
        except ValueError as error:  # it is back, but speaks otherwise than the rest
            logger.warning("an agent will not be called: %s", error)
            return []

    def stop_looking(self) -> None:
        if self._look is not None:
            self._look.cancel()


def _bases(clients: list[Any]) -> list[Address]:
    """A request is resent as it is, so the agents must speak alike."""
    interfaces = [client._interface for client in clients]
    dialects = {(each.protocol_binding, each.protocol_version[:3], each.tenant) for each in interfaces}
    if len(dialects) > 1 or (len(clients) > 1 and interfaces[0].protocol_binding == "GRPC"):
        raise ValueError(
            f"equivalent agents need the same HTTP binding, version and tenant, got {sorted(dialects)}"
        )
    return list(dict.fromkeys(Address.parse(each.url) for each in interfaces))


@dataclass(slots=True)
class _Steering:
    """One call's way between the interceptor, which sees tasks, and the carrier, which sees endpoints."""

    http: object  # the variable outlasts the call, and must not steer another client's
    places: Places
    pinned: bool
    home: str | None
    vital: bool = False
    answered_by: str | None = None


_STEERING: ContextVar[_Steering | None] = ContextVar(_KEY, default=None)


class _Carrier(AsyncCarrier):
    def __init__(self, client: Any, send: Callable[[Any], Any], request: Any) -> None:
        super().__init__(client, send, request)
        steering = _STEERING.get()
        self._steering = steering = steering if steering is not None and steering.http is client else None
        if steering is not None:
            self.errand.places, self.errand.pinned, self.errand.home = (
                steering.places,
                steering.pinned,
                steering.home,
            )
            self.errand.vital |= steering.vital

    async def send(self, attempt: Attempt, time_left: float) -> Any:
        answer = await super().send(attempt, time_left)
        if self._steering is not None:
            self._steering.answered_by = attempt.endpoint
        return answer


class _Http(AsyncClient):
    carrier = _Carrier


class _Router(ClientCallInterceptor):
    """Sends whatever names a task, or a known context, only to the agent that holds it."""

    def __init__(self, http: object, group: _Group) -> None:
        self._http = http
        self._group = group
        self._homes: OrderedDict[str, str] = OrderedDict()

    async def before(self, args: BeforeArgs) -> None:
        context = args.context or ClientCallContext()
        steering = context.state.get(_KEY)
        if steering is None:
            self._group.look_for_missing(urgently=False)
            task_id, context_id = _names_in(args.input)
            home = await self._home_of(task_id, args, context) if task_id else self._homes.get(context_id)
            roams = (
                isinstance(args.input, SendMessageRequest) and not args.input.message.task_id and home is None
            )
            steering = _Steering(self._http, self._group.places, not roams, home)
            args.context = _steered(context, steering)
        _STEERING.set(steering)

    async def _home_of(self, task_id: str, args: BeforeArgs, context: ClientCallContext) -> str | None:
        if task_id in self._homes or self._group.is_single:
            return self._homes.get(task_id)
        group, asked = self._group, set[Address]()
        home, doubt = await self._ask_around(task_id, asked, args, context)
        if home is None and (look := group.look_for_missing(urgently=True)) is not None:
            doubt = next(iter(await asyncio.shield(look)), doubt)
        if home is None:
            home, later_doubt = await self._ask_around(task_id, asked, args, context)
            doubt = later_doubt or doubt
        if home is None and doubt is not None:  # the agent that could not say may be the one
            raise doubt
        return home

    async def _ask_around(
        self, task_id: str, asked: set[Address], args: BeforeArgs, context: ClientCallContext
    ) -> tuple[str | None, BaseException | None]:
        """The agent that has the task, among those not `asked` yet; or else why one could not say."""
        group = self._group
        question = GetTaskRequest(id=task_id, history_length=0, tenant=getattr(args.input, "tenant", ""))
        doubt = None
        for base in [each for each in group.places.groups[0] if each not in asked]:
            asked.add(base)
            steering = _Steering(self._http, group.places, True, base.name, args.method == "cancel_task")
            try:
                await group.clients[0].get_task(question, context=_steered(context, steering))
            except TaskNotFoundError:
                continue
            except A2AError as error:
                doubt = error
            else:
                return base.name, None
        return None, doubt

    async def after(self, args: AfterArgs) -> None:
        steering = args.context.state.get(_KEY) if args.context else None
        if steering is None or steering.answered_by is None or self._group.is_single:
            return
        for name in filter(None, _names_of(args.result)):
            self._homes[name] = steering.answered_by
            self._homes.move_to_end(name)
        while len(self._homes) > REMEMBERED:
            self._homes.popitem(last=False)


def _steered(context: ClientCallContext, steering: _Steering) -> ClientCallContext:
    """A copy, as the user may pass one context to many calls."""
    return context.model_copy(update={"state": {**context.state, _KEY: steering}})


def _names_in(request: Any) -> tuple[str, str]:
    """The task and the context that a request is about."""
    if isinstance(request, SendMessageRequest):
        message = request.message
        return message.task_id or next(iter(message.reference_task_ids), ""), message.context_id
    return getattr(request, "task_id", None) or getattr(request, "id", ""), getattr(request, "context_id", "")


def _names_of(result: Any) -> tuple[str, ...]:
    if hasattr(result, "DESCRIPTOR") and "payload" in result.DESCRIPTOR.oneofs_by_name:
        result = getattr(result, result.WhichOneof("payload") or "message")
    task_id = result.id if isinstance(result, Task) else getattr(result, "task_id", "")
    return task_id, getattr(result, "context_id", "")
