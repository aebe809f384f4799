"""Exchanges usage with the fleet's store, on a thread of its own. No request ever waits for it."""

import os
import threading
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Protocol

from spillgate.admission.tenancy.bucket import EXCHANGE, Report, Statement
from spillgate.admission.tenancy.quotas import Quotas
from spillgate.runtime.chance import chance
from spillgate.runtime.log import logger

BATCH = 200  # tenants in one exchange, which is also all that the lock is held for


class Store(Protocol):
    def exchange(self, reports: Sequence[Report], elapsed: float) -> tuple[list[Statement], float]:
        """A statement for each report, and the count of processes. `elapsed` is since the last call."""


class Link:
    def __init__(
        self, store: Store, quotas: Quotas, lock: threading.RLock, clock: Callable[[], float]
    ) -> None:
        self.running = False
        self._store = store
        self._quotas = quotas
        self._lock = lock
        self._clock = clock
        self._counted = clock()
        quotas.in_fleet = True

    def start(self) -> None:
        """Not before the first request, since a thread does not survive a fork."""
        with self._lock:
            if not self.running:
                self.running = True
                _links.add(self)
                threading.Thread(
                    target=_run, args=(weakref.ref(self),), name="spillgate-fleet", daemon=True
                ).start()

    def exchange(self) -> None:
        """Reports that may not have arrived are never sent again: they were within this process's share."""
        quotas, reachable = self._quotas, True
        for left in range(len(quotas.news), 0, -BATCH):
            with self._lock:
                due = quotas.collect(min(left, BATCH), now := self._clock())
            if not (due and reachable):
                continue
            elapsed, self._counted = now - self._counted, now
            try:
                statements, processes = self._store.exchange([report for _, report in due], elapsed)
            except Exception as error:
                if not quotas.cut_off:
                    logger.warning(
                        "the fleet's store is out of reach, so quotas go on with their last share: %s", error
                    )
                quotas.cut_off, reachable = True, False
                continue
            if quotas.cut_off:
                logger.warning("the fleet's store is back")
            with self._lock:
                quotas.settle([bucket for bucket, _ in due], statements, processes, self._clock())

    def _after_fork(self) -> None:
        """What is unreported is the parent's to report."""
        self.running = False
        self._quotas.collect(len(self._quotas.news), self._clock())
        self._lock.release()


def _run(reference: "weakref.ref[Link]") -> None:
    while True:
        time.sleep(EXCHANGE * (0.8 + 0.4 * chance()))  # so that a fleet does not call in step
        if (link := reference()) is None:
            return
        link.exchange()
        del link


_links: "weakref.WeakSet[Link]" = weakref.WeakSet()
_forking: list[Link] = []


def _before_fork() -> None:
    """A child must not inherit a lock that the thread holds."""
    for link in list(_links):
        link._lock.acquire()
        _forking.append(link)


def _after_fork(in_child: bool) -> None:
    while _forking:
        link = _forking.pop()
        if in_child:
            link._after_fork()
        else:
            link._lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork,
        after_in_parent=lambda: _after_fork(False),
        after_in_child=lambda: _after_fork(True),
    )
