"""The shedder that people write by hand: count the requests in flight, and answer 503 above a cap."""

import os

from benchmarks.apps.services import bare


def capped(inner=bare, cap=None):
    """An app factory for uvicorn. By default the cap comes from the environment's CAP."""
    cap, in_flight = cap or int(os.environ["CAP"]), 0

    async def app(scope, receive, send):
        nonlocal in_flight
        if scope["type"] != "http":
            await inner(scope, receive, send)
        elif in_flight >= cap:
            await send({"type": "http.response.start", "status": 503, "headers": [(b"content-length", b"0")]})
            await send({"type": "http.response.body"})
        else:
            in_flight += 1
            try:
                await inner(scope, receive, send)
            finally:
                in_flight -= 1

    return app
