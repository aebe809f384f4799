"""Serves a few pages of Spillgate's own, such as its metrics, in front of an app."""

from collections.abc import Mapping

from spillgate.server.asgi.types import App, Receive, Scope, Send
from spillgate.server.http.headers import without_root


class Dispatcher:
    """Sends some HTTP requests elsewhere than to `app`. The door calls `at`, and leaves those alone."""

    app: App

    def at(self, scope: Scope) -> App | None:
        raise NotImplementedError


class Pages(Dispatcher):
    def __init__(self, app: App, pages: Mapping[str, App]) -> None:
        self.app = app
        self._pages = {path.rstrip("/"): page for path, page in pages.items()}

    def at(self, scope: Scope) -> App | None:
        path, root = scope["path"], scope.get("root_path")
        return self._pages.get((without_root(path, root) if root else path).rstrip("/"))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        page = self.at(scope) if scope["type"] == "http" else None
        await (page or self.app)(scope, receive, send)
