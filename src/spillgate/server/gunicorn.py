"""A gunicorn worker that sheds: `gunicorn -k spillgate.server.gunicorn.Worker --threads 16 app:app`

The threaded worker queues connections until a thread is free, where no middleware can see them. This one
reads every request at once, on a spare thread, which is where it waits or is refused. The app still runs on
only `--threads` threads, so it keeps no more database connections than before.
"""

import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from functools import partial
from io import BufferedRandom, BufferedReader, BytesIO, FileIO
from itertools import count
from queue import SimpleQueue
from typing import Any, Self
from wsgiref.types import StartResponse, WSGIEnvironment

from spillgate.extras import needs
from spillgate.runtime.log import logger
from spillgate.server.wsgi.middleware import NOT_RUN, RUNNERS, SUBSCRIBED, ShedMiddleware, instances

with needs("gunicorn"):
    from gunicorn.http.wsgi import FileWrapper
    from gunicorn.util import has_fileno
    from gunicorn.workers.gthread import ThreadWorker

PROBE_THREADS = 4
INNER_APPS = ("wsgi_app", "app", "application", "__wrapped__")  # what wrappers call the app that they wrap
DEEPEST = 20


class Worker(ThreadWorker):
    """An app that has no `ShedMiddleware` around all of it is given one."""

    wsgi: Any
    max_requests: int

    def get_thread_pool(self) -> ThreadPoolExecutor:
        return ThreadPoolExecutor(self.cfg.worker_connections, "spillgate-spare")

    def load_wsgi(self) -> None:
        super().load_wsgi()
        app = self.wsgi
        if not _is_guarded(app):
            if instances:
                logger.warning("ShedMiddleware is not outermost, so one with no options now stands before it")
            app = ShedMiddleware(app)
        most = max(1, self.cfg.worker_connections // 2)  # each waiter holds one, and health checks need some
        for middleware in instances:
            middleware.shedder.tuning.bound_queue(most)
        kinds = Threads(self.cfg.threads), Threads(PROBE_THREADS)

        # gunicorn counts refusals too, so a flood would restart the worker, which then forgets its limit.
        most_run, self.max_requests, run = self.max_requests, sys.maxsize, count(1)

        def with_runners(environ: WSGIEnvironment, start_response: StartResponse) -> Iterable[bytes]:
            environ[RUNNERS] = tuple(partial(_run, threads, environ) for threads in kinds)
            try:
                return app(environ, start_response)  # type: ignore[no-any-return]
            finally:
                if NOT_RUN not in environ and next(run) >= most_run:
                    self.max_requests = 0  # it restarts with the next request

        self.wsgi = with_runners


def _is_guarded(app: object) -> bool:
    for _ in range(DEEPEST):
        if isinstance(app, ShedMiddleware):
            return True
        app = next((getattr(app, name) for name in INNER_APPS if hasattr(app, name)), None)
    return False


class Threads:
    """The app's free threads, each as a pool of one. They are handed out in the order of asking.

    A plain queue lets a newcomer pass those that wait. The learned limit would then take the waiters for
    long polls, since fresh requests overtake them, and let go.
    """

    def __init__(self, size: int) -> None:
        self._free: SimpleQueue[ThreadPoolExecutor] = SimpleQueue()
        self.put = self._free.put  # it takes no lock of ours, as the garbage collector may call it
        self._joining = threading.Lock()
        self._last_in_line = threading.Lock()  # held until that caller has its thread
        for _ in range(size):
            self.put(_new_thread())

    def get(self) -> ThreadPoolExecutor:
        mine = threading.Lock()
        with mine:
            with self._joining:
                ahead, self._last_in_line = self._last_in_line, mine
            with ahead:
                return self._free.get()


def _new_thread() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(1, "spillgate-app")


def _run(
    threads: Threads,
    environ: WSGIEnvironment,
    app: Callable[[StartResponse], Iterable[bytes]],
    start_response: StartResponse,
) -> Any:
    answer = _Answer(threads, environ)
    try:
        answer.body = answer.step(app, start_response)
    except BaseException:
        answer.close()
        raise
    body: Any = answer.body
    file = body.filelike if isinstance(body, FileWrapper) else None
    if isinstance(body, list | tuple) or _is_plain(file):  # the spare thread can send these
        answer.body = ()
        answer.close()
        return body
    if has_fileno(file):  # gunicorn can still use sendfile, but closing it is a step of the app's
        body = FileWrapper(file, body.blksize)
        body.close = answer.close
        return body
    return answer


def _is_plain(file: Any) -> bool:
    """Whether no code of the app runs to read or close it. Django ends its request in a file's `close`."""
    raw = file.raw if type(file) in (BufferedReader, BufferedRandom) else file
    return type(raw) in (FileIO, BytesIO) and "close" not in vars(file)


class _Answer:
    """Every step of it runs on one thread, since apps keep a request's state there."""

    def __init__(self, threads: Threads, environ: WSGIEnvironment) -> None:
        self._threads = threads
        self._environ = environ
        self._context = copy_context()
        self._chunks: Iterator[bytes] | None = None
        self._replaced = False
        self.body: Iterable[bytes] = ()
        self._thread: ThreadPoolExecutor | None = threads.get()

    def step(self, function: Callable[..., Any], *arguments: Any) -> Any:
        assert self._thread is not None
        result = self._thread.submit(self._context.run, function, *arguments).result()
        if self._environ.get(SUBSCRIBED) and not self._replaced:  # it may keep this thread for hours
            self._replaced = True
            self._threads.put(_new_thread())
        return result

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> bytes:
        chunk: bytes = self.step(self._next_chunk)
        return chunk

    def _next_chunk(self) -> bytes:
        self._chunks = iter(self.body) if self._chunks is None else self._chunks
        return next(self._chunks)

    def close(self) -> None:
        if (thread := self._thread) is None:
            return
        try:
            if close := getattr(self.body, "close", None):
                self.step(close)
        finally:
            self._thread = None
            if self._replaced:
                thread.shutdown(wait=False)
            else:
                self._threads.put(thread)

    __del__ = close  # a wrapper outside ours may never close it
