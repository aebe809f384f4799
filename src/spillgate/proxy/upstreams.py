"""The servers that the proxy forwards to, and what each is known to hold. `roster` keeps them up to date."""

import asyncio
import ssl
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from functools import cache, partial
from math import inf
from urllib.parse import SplitResult, quote

from multidict import CIMultiDict

from spillgate.backoff.balance import Backend, Balancer, Need
from spillgate.backoff.prefixes import Prefixes
from spillgate.proxy.links import Answer, Content, Link, as_fields
from spillgate.recent import Recent
from spillgate.system import descriptors
from spillgate.system.log import logger
from spillgate.wire.names import Name
from spillgate.wire.refusals import Headers

CONNECTING, HASTY = 5.0, 1.0  # seconds allowed for connecting; and if another upstream can have the call
# Seconds that an idle connection is kept. A POST is lost if it is sent just as the server closes the
# connection, which gunicorn does after 2 s, and uvicorn and Node after 5 s.
KEPT_IDLE = 1.5
QUIET = 10.0  # seconds between two lines in the log about the same trouble of one upstream
LACKING = 30.0  # seconds for which an upstream that has denied a model is taken not to have it


class Unreachable(Exception):
    """No connection could be made, so nothing was sent."""


class Upstream(Backend):
    def __init__(self, url: SplitResult, addresses: Sequence[str], clock: Callable[[], float]) -> None:
        """`addresses` all lead to this one server."""
        self.addresses, self.is_tls, self._clock = addresses, url.scheme == "https", clock
        self.host, self.port = url.hostname or "", url.port or (443 if self.is_tls else 80)
        self.root = quote(url.path, safe="/%:@!$&'()*+,;=") or "/"  # where the proxy's own root leads
        self.prefix = self.root.rstrip("/")  # goes before each request's path
        self.authority = url.netloc.encode("idna").decode()
        address = f"[{addresses[0]}]" if ":" in addresses[0] else addresses[0]
        self.own_names = self.authority.lower(), f"{address}:{self.port}"
        super().__init__(f"{url.scheme}://{address}:{self.port}{self.prefix}")
        self.is_down = True  # until it has been looked at
        self.removed_at = inf
        self.agent: str | None = None  # the name on its card
        self.models: frozenset[str] | None = None  # None if it does not tell
        self.takes_host: dict[str, bool] = {}  # by the names that callers have used for the proxy
        self.needs_a_look = asyncio.Event()
        self._idle: list[Link] = []
        self._logged_at: dict[str, float] = {}

    @property
    def is_gone(self) -> bool:
        """It has been removed and has stopped. Its address may be another service's by now."""
        return self.is_down and self.removed_at != inf

    @property
    def has_logged(self) -> bool:
        return bool(self._logged_at)

    def target(self, raw_path: bytes, query: bytes) -> bytes:
        path = self.root.encode() if raw_path == b"/" else self.prefix.encode() + raw_path
        return path + b"?" + query if query else path

    def idle_link(self) -> Link | None:
        while self._idle:
            link = self._idle.pop()
            if link.loop.time() - link.idle_since < KEPT_IDLE and link.is_usable:
                return link
            link.close()
        return None

    async def new_link(self, seconds: float = CONNECTING) -> Link:
        loop, error = asyncio.get_running_loop(), None
        tls = {"ssl": _tls(), "server_hostname": self.host} if self.is_tls else {}
        for address in self.addresses:
            try:
                async with asyncio.timeout(seconds):
                    new = partial(Link, self._idle, loop)
                    _, link = await loop.create_connection(new, address, self.port, **tls)  # type: ignore[call-overload]
            except OSError as failure:
                error = error or failure
            else:
                self.addresses = sorted(self.addresses, key=lambda each: each != address)
                return link  # type: ignore[no-any-return]
        raise Unreachable(str(error) or "it does not accept connections") from error

    async def ask(self, method: str, target: bytes, fields: CIMultiDict[str], body: Content = None) -> Answer:
        return await (self.idle_link() or await self.new_link()).ask(method, target, fields, body)

    async def fetch(self, path: str, headers: Headers, limit: int) -> tuple[int, bytes]:
        """A GET of the proxy's own: the status, and the body up to about the limit."""
        fields = as_fields(headers, [("host", self.authority)])
        with closing(await self.ask("GET", self.target(path.encode(), b""), fields)) as answer:
            return answer.status, await answer.read_up_to(limit)

    def close_idle(self, seconds: float) -> None:
        while self._idle and self._idle[0].loop.time() - self._idle[0].idle_since >= seconds:
            self._idle.pop(0).close()

    def log(self, trouble: str, error: BaseException | None = None) -> None:
        """Only an error in connecting is quoted, since others may hold the request's URL, and so a secret."""
        if (now := self._clock()) - self._logged_at.get(trouble, -inf) > QUIET:
            self._logged_at[trouble] = now
            cause = error if isinstance(error, Unreachable) else type(error).__name__
            logger.warning("the upstream %s %s%s", self.name, trouble, "" if error is None else f": {cause}")


@cache
def _tls() -> ssl.SSLContext:
    return ssl.create_default_context()


class Upstreams(Balancer[Upstream]):
    def __init__(self, clock: Callable[[], float]) -> None:
        super().__init__()
        self._clock = clock
        self.removed: list[Upstream] = []  # they get no new work, but keep their tasks and sessions
        self.may_be_several = False  # now or later, so it matters who holds what
        self.wants_models = False  # a model has been called, so it is worth asking what each serves
        self.prefixes = Prefixes[Upstream]()
        # Ids of no known kind are many, and must not push out those of sessions.
        self._holders = {True: Recent[Upstream](), False: Recent[Upstream]()}
        self._lacking = Recent[float]()
        self._news: asyncio.Future[None] | None = None
        self.last_up = -inf  # when one was last known to be reachable

    @property
    def with_state(self) -> list[Upstream]:
        """All that may hold a task."""
        return [*self.servers, *(each for each in self.removed if not each.is_down)]

    def note_names(self, names: Iterable[Name], upstream: Upstream) -> None:
        for name, is_local in names:
            self._holders[is_local].note(name, upstream)

    def need_of(self, names: Iterable[Name], model: str, path: str) -> tuple[Need[Upstream], bool]:
        """What a request with these names needs, and whether some upstream may not know one of them."""
        need, is_named = Need(self.able_for(model, path)), False
        for name, is_local in names:
            holder = self._holders[True].find(name) or self._holders[False].find(name)
            is_named |= is_local or holder is not None
            if holder is not None and not holder.is_gone:
                if is_local:
                    need.home = holder
                    break
                need.holders = need.holders or (holder,)
        return need, is_named

    def able_for(self, model: str, path: str) -> list[Upstream] | None:
        """Those that may have the model at this path. None if that is true of all, or of none."""
        now = self._clock()
        able = [
            each
            for each in (self.servers if model else ())
            if (each.models is None or model in each.models)
            and now >= (self._lacking.find((each.name, model, path)) or now)
        ]
        return able if 0 < len(able) < len(self.servers) else None

    def note_lacking(self, upstream: Upstream, model: str, path: str) -> None:
        self._lacking.note((upstream.name, model, path), self._clock() + LACKING)

    def judge(self, server: Upstream, has_failed: bool, need: Need[Upstream], now: float) -> None:
        was_out = server.is_out
        super().judge(server, has_failed, need, now)
        if server.is_out and not was_out:
            server.log("fails far more than the others, and gets no calls until it does better")
            server.needs_a_look.set()

    def lose(self, upstream: Upstream, error: Unreachable) -> None:
        if not (upstream.is_down and upstream.has_logged):
            upstream.log("cannot be reached", error)
        if not upstream.is_down:
            upstream.is_down, self.last_up = True, self._clock()
            upstream.needs_a_look.set()

    def regain(self, upstream: Upstream) -> None:
        upstream.is_down, self.last_up = False, self._clock()
        if self._news is not None:
            self._news.set_result(None)
            self._news = None

    def all_down_for(self) -> float:
        return self._clock() - self.last_up if all(each.is_down for each in self.servers) else 0.0

    async def wait_for_one(self, seconds: float) -> None:
        """Return when an upstream has come back, or else after so long."""
        self._news = self._news or asyncio.get_running_loop().create_future()
        await asyncio.wait([self._news], timeout=seconds)

    def is_out_of_files(self) -> bool:
        """Whether one more connection would leave too few descriptors to accept callers with."""
        return descriptors.are_running_out() and sum(each.in_flight for each in self.servers) > 1
