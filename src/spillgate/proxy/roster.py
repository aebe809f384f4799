"""Keeps the upstreams up to date: who they are, by the settings and by DNS; what each serves; who is back.

A name that cannot be resolved keeps its last addresses, as DNS fails more often than all servers go.
"""

import asyncio
import socket
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from contextlib import suppress
from contextvars import Context
from ipaddress import ip_address
from math import inf
from typing import Any
from urllib.parse import SplitResult

from spillgate.proxy.links import BROKEN
from spillgate.proxy.upstreams import HASTY, KEPT_IDLE, Unreachable, Upstream, Upstreams
from spillgate.system.log import logger
from spillgate.wire.addresses import upstream_url
from spillgate.wire.listings import model_names

UPDATE = 1.0  # seconds between looks at the settings and at DNS
ASKING = 2.0  # seconds for DNS to answer, and for an upstream to say what it serves
RECONNECT = 0.1  # seconds between tries to reach an upstream that is down
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 30.0  # seconds between requests for a card that is not given
RELISTING = 5.0  # seconds between requests for an upstream's models
UNPROBED = 60.0  # seconds after which one that is out gets a trial, however its probes have fared
KEPT_REMOVED = 3600.0  # seconds for which a removed one keeps its tasks
LARGEST_LISTING = 8 * 2**20  # bytes

Addresses = list[tuple[str, ...]]  # those of each server


class Roster:
    def __init__(
        self,
        upstreams: Upstreams,
        urls: Callable[[], Sequence[str]],
        read_card: Callable[[Upstream], Awaitable[bool]],
        clock: Callable[[], float],
    ) -> None:
        """`read_card` returns False if the upstream cannot tell yet."""
        self._upstreams, self._urls, self._read_card, self._clock = upstreams, urls, read_card, clock
        self._addresses: dict[SplitResult, Addresses] = {}
        self._known: dict[tuple[SplitResult, str], Upstream] = {}
        self._listed: dict[Upstream, None] = {}  # the others that are known have been removed
        self._has_started = False
        self._watchers: dict[Upstream, asyncio.Task[None]] = {}
        self._unseen: set[Upstream] = set()  # those whose next look is waited for
        self._all_seen = asyncio.Event()

    async def start(self) -> None:
        """Raises `ValueError` if the upstreams are different agents."""
        await self._update()
        self._updater = asyncio.create_task(self._keep_updating())
        await self._look_at_all()
        if len(agents := {each.agent: each.name for each in self._upstreams.servers if each.agent}) > 1:
            found = "; ".join(f"{name} is {agent!r}" for agent, name in agents.items())
            raise ValueError(f"the upstreams are different agents, and need a proxy each: {found}")
        self._has_started = True

    async def stop(self) -> None:
        for task in (tasks := [self._updater, *self._watchers.values()]):
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        for upstream in self._known.values():
            upstream.close_idle(0)

    async def learn_models(self) -> None:
        """Call before a model call is placed. Upstreams are asked only then, as most serve no models."""
        if not self._upstreams.wants_models:
            self._upstreams.wants_models = True
            await self._look_at_all()
        elif self._unseen:
            await self._all_seen.wait()

    async def _look_at_all(self) -> None:
        self._unseen = set(self._listed)
        self._all_seen.clear()
        for upstream in self._unseen:
            upstream.needs_a_look.set()
        with suppress(TimeoutError):
            await asyncio.wait_for(self._all_seen.wait(), HASTY * bool(self._unseen))
        self._unseen.clear()
        self._all_seen.set()

    async def _keep_updating(self) -> None:
        while True:
            await asyncio.sleep(UPDATE)
            await self._update()

    async def _update(self) -> None:
        urls, upstreams = list(dict.fromkeys(map(upstream_url, self._urls()))), self._upstreams
        self._addresses = dict(zip(urls, await asyncio.gather(*map(self._resolve, urls)), strict=True))
        listed = [self._upstream(url, each) for url, found in self._addresses.items() for each in found]
        listed = list({each.name: each for each in listed}.values())
        for upstream in listed:
            if upstream not in self._listed:
                self._attend(upstream, inf, self._watch)
        for upstream in set(self._listed).difference(listed):
            self._attend(upstream, self._clock(), self._see_off)
        self._listed = dict.fromkeys(listed)
        self._serve_from_listed()
        upstreams.may_be_several |= len(listed) > 1 or not all(_is_fixed(each.hostname) for each in urls)
        for key, each in list(self._known.items()):
            each.close_idle(0 if each.is_gone else KEPT_IDLE)
            if each.is_gone and not each.in_flight:
                self._watchers.pop(self._known.pop(key)).cancel()
        upstreams.removed = [each for each in self._known.values() if each not in self._listed]

    def _attend(
        self, upstream: Upstream, removed_at: float, how: Callable[[Upstream], Coroutine[Any, Any, None]]
    ) -> None:
        if upstream in self._watchers:
            self._watchers[upstream].cancel()
        upstream.removed_at = removed_at
        self._watchers[upstream] = asyncio.create_task(how(upstream), context=Context())

    async def _see_off(self, upstream: Upstream) -> None:
        """Notice when a removed upstream stops, as another service may soon have its address."""
        with suppress(Unreachable):
            while (age := self._clock() - upstream.removed_at) < KEPT_REMOVED and not upstream.is_down:
                await asyncio.sleep(max(UPDATE, age / 10))
                (await upstream.new_link()).close()
        upstream.is_down = True

    def _upstream(self, url: SplitResult, addresses: tuple[str, ...]) -> Upstream:
        if (key := (url, addresses[0])) not in self._known:
            self._known[key] = Upstream(url, addresses, self._clock)
        return self._known[key]

    def _serve_from_listed(self) -> None:
        """Leave out any that has joined as another agent, for as long as the earlier one can be reached."""
        earlier = (each for each in self._known.values() if each in self._listed and not each.is_down)
        agent = next((each.agent for each in earlier if each.agent and self._has_started), None)
        for each in (others := [each for each in self._listed if agent and each.agent not in (None, agent)]):
            each.log(f"is another agent than {agent!r}, and gets no calls")
        self._upstreams.take([each for each in self._listed if each not in others])

    async def _resolve(self, url: SplitResult) -> Addresses:
        """A name with one address of each family is one server. Of more, those of one family are taken."""
        if _is_numeric(host := url.hostname or ""):
            return [(host,)]
        try:
            asking = asyncio.get_running_loop().getaddrinfo(host, None, type=socket.SOCK_STREAM)
            found = sorted({str(each[4][0]) for each in await asyncio.wait_for(asking, ASKING)})
        except OSError as error:
            if url not in self._addresses:
                logger.warning("the upstream %s has no address yet: %s", url.geturl(), error)
            return self._addresses.get(url, [])
        old, new = ([each for each in found if (":" in each) is is_new] for is_new in (False, True))
        return [(*old, *new)] if len(old) < 2 > len(new) else [(each,) for each in old or new]

    async def _watch(self, upstream: Upstream) -> None:
        has_card, pause = False, FIRST_PAUSE
        while True:
            upstream.needs_a_look.clear()
            is_reached = True
            try:
                if upstream.is_down:
                    (await upstream.new_link()).rest()
                    has_card, pause = False, FIRST_PAUSE
                was_down = upstream.is_down
                with suppress(*BROKEN):
                    async with asyncio.timeout(ASKING):
                        await self._list_models(upstream)
                        has_card = has_card or await self._read_card(upstream)
                with suppress(*BROKEN):
                    await asyncio.wait_for(self._probe(upstream), ASKING)
                if was_down:
                    self._upstreams.regain(upstream)
                    self._serve_from_listed()
            except Unreachable as error:
                self._upstreams.lose(upstream, error)
                is_reached = False
            self._note_seen(upstream)
            pause = min(LONGEST_PAUSE, 2 * pause)
            if is_reached:
                await self._rest(upstream, inf if has_card else pause)
            else:
                await asyncio.sleep(RECONNECT)

    def _note_seen(self, upstream: Upstream) -> None:
        if not upstream.needs_a_look.is_set() or upstream.is_down:
            self._unseen.discard(upstream)
            if not self._unseen:
                self._all_seen.set()

    async def _rest(self, upstream: Upstream, seconds: float) -> None:
        seconds = min(seconds, RELISTING if self._upstreams.wants_models else inf)
        if upstream.is_out:
            seconds = min(seconds, max(HASTY / 2, upstream.out_until - self._clock()))
        with suppress(TimeoutError):
            await asyncio.wait_for(upstream.needs_a_look.wait(), None if seconds == inf else seconds)

    async def _list_models(self, upstream: Upstream) -> None:
        if self._upstreams.wants_models:
            path = "/models" if upstream.prefix.endswith("/v1") else "/v1/models"
            status, body = await upstream.fetch(path, [], LARGEST_LISTING)
            if status < 500 and status != 429:
                upstream.models = model_names(body) if status == 200 else None

    async def _probe(self, upstream: Upstream) -> None:
        """One that is out gets a call again only once it answers a health check, if only with a 404."""
        if not upstream.is_out or (waited := self._clock() - upstream.out_until) < 0:
            return
        if waited > UNPROBED or (await upstream.fetch("/health", [], 0))[0] < 500:
            upstream.bring_back()


def _is_numeric(host: str) -> bool:
    with suppress(ValueError):
        return bool(ip_address(host))
    return False


def _is_fixed(host: str | None) -> bool:
    return host == "localhost" or _is_numeric(host or "")
