"""`spillgate proxy`: the ASGI middleware around a forwarder, for servers that cannot have it inside.

`app` sorts each request by its protocol. `hop` carries one request to an upstream and its answer back; `body`
streams the request's body, and `websocket` is the hop for WebSockets. `upstreams` is the HTTP client, which
`aiohttp_internals` adapts. `models`, `mcp` and `a2a` add what each protocol needs, and leave every decision
about load to the shedder. `recent` remembers which upstream holds a task or session.
"""

from spillgate.extras import needs

with needs("proxy"):
    import aiohttp  # noqa: F401
    import websockets  # noqa: F401 (uvicorn serves WebSockets with it)
