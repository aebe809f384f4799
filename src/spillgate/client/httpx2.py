"""httpx2's clients, made to back off. They take httpx2's own options, and `backoff` and `fallback`."""

from spillgate.extras import needs

with needs("httpx2"):
    import httpx2

    from spillgate.client.httpx_family import AsyncGuarded, Guarded

__all__ = ["AsyncClient", "Client"]


class Client(Guarded, httpx2.Client):
    library = httpx2


class AsyncClient(AsyncGuarded, httpx2.AsyncClient):
    library = httpx2
