"""An agent's card behind a proxy: which of its interfaces the proxy carries, and the card that says so."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import SplitResult, urlsplit

CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
OVER_HTTP = ("JSONRPC", "HTTP+JSON")

Interface = dict[str, Any]


def carried(card: object, port: int) -> list[SplitResult]:
    """The URLs of the interfaces that lead to the upstream on `port`.

    A card seldom names its agent as the proxy knows it. So these are the HTTP interfaces on that port, or
    else those on the same host and port as its first HTTP one.
    """
    urls = []
    for interface in _interfaces(card):
        binding = interface.get("protocolBinding") or interface.get("transport") or "JSONRPC"
        if str(binding).upper() in OVER_HTTP and (url := _url_of(interface)) is not None:
            urls.append(url)
    return [url for url in urls if url.port == port] or [url for url in urls if url.netloc == urls[0].netloc]


def pointed_at_proxy(card: Any, port: int, move: Callable[[SplitResult], str | None]) -> Any:
    """Returns the card with its URLs on the proxy. `move` gives a carried URL's place there, or None.

    Other interfaces, such as gRPC, are left out, as they would lead round the limit. A card that changes
    loses its signatures, which would no longer hold. One with nothing to carry stays as it is.
    """
    moved = {url: place for url in carried(card, port) if (place := move(url)) is not None}
    if not moved:
        return card

    def kept(interfaces: list[Interface]) -> list[Interface]:
        return [{**each, "url": moved[url]} for each in interfaces if (url := _url_of(each)) in moved and url]

    new = dict(card)
    for name in {"supportedInterfaces", "additionalInterfaces"} & card.keys():
        new[name] = kept(_listed(card, name))
    if "url" in card:  # at 0.3, the card itself is the preferred interface
        first = kept(_interfaces(card))[0]
        new["url"], binding = first["url"], first.get("transport") or first.get("protocolBinding")
        if binding and binding != card.get("preferredTransport", "JSONRPC"):
            new["preferredTransport"] = binding
    if new != card:
        new.pop("signatures", None)
    return new


def _listed(card: dict[str, Any], name: str) -> list[Interface]:
    return [each for each in card[name] if isinstance(each, dict)] if isinstance(card.get(name), list) else []


def _interfaces(card: object) -> list[Interface]:
    if not isinstance(card, dict):
        return []
    own = [{"url": card["url"], "transport": card.get("preferredTransport")}] if "url" in card else []
    return own + _listed(card, "supportedInterfaces") + _listed(card, "additionalInterfaces")


def _url_of(interface: Interface) -> SplitResult | None:
    with suppress(ValueError):
        if isinstance(text := interface.get("url"), str):
            url = urlsplit(text)
            is_http = url.scheme in ("http", "https", "") and url.path[:1] in ("", "/")
            return url if is_http and url.port != 0 else None  # reading the port checks it
    return None
