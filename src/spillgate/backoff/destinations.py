"""What the user said about destinations: which are equivalent, shared, or safe to resend to on a 429."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import urlsplit

_DEFAULT_PORTS = {"http": 80, "https": 443}


def origin_of(scheme: str, host: str, port: int | None) -> str:
    host = f"[{host}]" if ":" in host else host
    return f"{scheme}://{host}" if port in (None, _DEFAULT_PORTS.get(scheme)) else f"{scheme}://{host}:{port}"


class Address(NamedTuple):
    origin: str  # or any name, for what is no URL
    path: str = ""  # with its query

    @property
    def name(self) -> str:
        return self.origin + self.path

    @property
    def host(self) -> str:
        return urlsplit(self.origin).hostname or ""

    @classmethod
    def parse(cls, text: str) -> "Address":
        if "://" not in text:
            return cls(text)
        url = urlsplit(text)
        host = url.hostname or ""
        origin = origin_of(url.scheme, host if host.isascii() else host.encode("idna").decode(), url.port)
        return cls(origin, url.path + (f"?{url.query}" if url.query else ""))

    def rest_of(self, address: "Address") -> str | None:
        """What follows this base in the address; None if it is not under it."""
        base = self.path.rstrip("/")
        rest = address.path[len(base) :]
        inside = address.origin == self.origin and address.path.startswith(base) and rest[:1] in "/?"
        return rest if inside else None


@dataclass(frozen=True, slots=True)
class Destinations:
    groups: Sequence[Sequence[Address]] = ()
    shared: Sequence[Address] = ()
    safe_on_429: Sequence[Address] = ()

    def equivalents(self, address: Address) -> list[tuple[str, Address]]:
        """The address and then its equivalents, each with the name of its destination."""
        matches = [
            (base, rest, group)
            for group in self.groups
            for base in group
            if (rest := base.rest_of(address)) is not None
        ]
        if not matches:
            return [(address.origin, address)]
        own, rest, group = min(matches, key=lambda match: len(match[1]))
        others = [(base.name, _under(base, rest)) for base in group if base != own]
        return [(own.name, address), *others]


def _under(base: Address, rest: str) -> Address:
    path, mark, query = rest.partition("?")
    # The base itself is called as it was listed, since its final slash may matter to the server.
    path = (base.path or "/") if path in ("", "/") else base.path.rstrip("/") + path
    return Address(base.origin, path + mark + query)


def is_under(address: Address, bases: Sequence[Address]) -> bool:
    return any(base.rest_of(address) is not None for base in bases)
