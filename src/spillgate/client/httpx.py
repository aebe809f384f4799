"""httpx's clients, made to back off. They take httpx's own options, and `backoff` and `fallback`."""

from spillgate.extras import needs

with needs("httpx"):
    import httpx

    from spillgate.client.httpx_family import AsyncGuarded, Guarded

__all__ = ["AsyncClient", "Client"]


class Client(Guarded, httpx.Client):
    library = httpx


class AsyncClient(AsyncGuarded, httpx.AsyncClient):
    library = httpx
