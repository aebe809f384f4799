"""Says so when a WSGI server would queue the overload where no middleware can see it."""

from wsgiref.types import WSGIEnvironment

from spillgate.runtime.shedder import Shedder
from spillgate.system.log import logger
from spillgate.system.workers import gunicorn_master

ADVICE = "run gunicorn with -k spillgate.server.gunicorn.Worker"


class SetUpCheck:
    def __init__(self, shedder: Shedder, trusts: bool) -> None:
        self._trusts = trusts
        self._done = shedder.mode == "off"
        if not self._done and (master := gunicorn_master()) is not None:
            self._done, config = True, master.cfg
            worker, limit = config.worker_class.__name__, shedder.policy.limit
            if worker == "SyncWorker":
                self._warn("each worker takes one request at a time")
            elif worker == "ThreadWorker" and limit is None:
                self._warn(f"a worker sees only {config.threads} requests at once, running or waiting")
            elif worker == "ThreadWorker" and (limit or 0) >= config.threads:
                self._warn(f"a limit of {limit} is never passed with {config.threads} threads")
            elif worker == "ThreadWorker" and shedder.policy.max_wait != 0:
                self._warn(f"requests that wait can take all of the {config.threads} threads; set max_wait=0")

    def first_request(self, environ: WSGIEnvironment) -> None:
        if not self._done:
            self._done = True
            if not environ.get("wsgi.multithread") and environ.get("wsgi.multiprocess"):
                self._warn("each worker takes one request at a time")

    def _warn(self, cause: str) -> None:
        means = "can only shed by a proxy's X-Request-Start" if self._trusts else "cannot shed overload"
        logger.warning("this set-up %s, since %s: %s", means, cause, ADVICE)
