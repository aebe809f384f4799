"""A gunicorn worker that sheds: `gunicorn -k spillgate.server.gunicorn.Worker --threads 16 app:app`

The threaded worker queues connections until a thread is free, where no middleware can see them. This one
reads every request at once, on a spare thread, which is where it waits or is refused. The app still runs on
only `--threads` threads, so it keeps no more database connections than before.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from typing import Any
from wsgiref.types import StartResponse, WSGIEnvironment

from spillgate.extras import needs
from spillgate.server.wsgi.middleware import RUNNERS, ShedMiddleware, instances

with needs("gunicorn"):
    from gunicorn.workers.gthread import ThreadWorker

EXEMPT_THREADS = 4


class Worker(ThreadWorker):
    """An app that has no `ShedMiddleware` of its own is given one."""

    wsgi: Any

    def get_thread_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.cfg.worker_connections, "spillgate-spare")

    def load_wsgi(self) -> None:
        super().load_wsgi()
        app = self.wsgi if instances else ShedMiddleware(self.wsgi)
        for middleware in instances:  # each waiter holds a connection, and health checks need some too
            most = min(middleware.shedder.policy.max_queue, max(1, self.cfg.worker_connections // 2))
            middleware.shedder.update(max_queue=most)
        runners = tuple(
            partial(_run_on, ThreadPoolExecutor(count)) for count in (self.cfg.threads, EXEMPT_THREADS)
        )

        def with_runners(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            environ[RUNNERS] = runners
            return app(environ, start_response)

        self.wsgi = with_runners


def _run_on(
    pool: ThreadPoolExecutor, app: Callable[[StartResponse], Iterable[bytes]], start_response: StartResponse
) -> Iterable[bytes]:
    """The whole answer is made and written on one thread, since apps keep a request's state in it."""
    writers: list[Callable[[bytes], object]] = []

    def start(*arguments: Any) -> Callable[[bytes], object]:
        writers.append(start_response(*arguments))
        return writers[-1]

    def serve() -> Iterable[bytes]:
        body = app(start)
        if isinstance(body, list | tuple) or hasattr(body, "filelike"):  # the spare thread can send these
            return body
        try:
            for chunk in filter(None, body):
                writers[-1](chunk)
        finally:
            getattr(body, "close", lambda: None)()
        return []

    return pool.submit(copy_context().run, serve).result()
