"""Finds the explanation of a refusal by its id, whichever worker of the server has made it.

Once a second, each worker that has refused anything adds its explanations to a SQLite file in shared memory.
"""

import json
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import astuple, fields, replace
from itertools import islice, takewhile
from math import inf
from operator import attrgetter

from spillgate.admission.events import Explanation, QueueSeen
from spillgate.system.threads import PeriodicTask
from spillgate.system.workers import database_in, find_siblings
from spillgate.terms import Criticality, Reason

MOST_POSTED, MOST_SHARED = 1000, 40_000  # by one worker in a second; and of all workers together

_FILE = "refusals.sqlite", "CREATE TABLE IF NOT EXISTS refusals (id PRIMARY KEY, row)"
_values_of = attrgetter(*(each.name for each in fields(Explanation)))


class Explanations:
    def __init__(self, own: deque[Explanation], lock: threading.RLock, clock: Callable[[], float]) -> None:
        self._own, self._lock, self._clock = own, lock, clock
        self._siblings = find_siblings()
        self._posted_at = -inf
        self._periodic = PeriodicTask("explanations", 1.0, self._post)
        if self._siblings is not None:
            self._periodic.start()

    def find(self, id: str) -> Explanation | None:
        with self._lock:
            found = next((replace(each) for each in reversed(self._own) if each.id == id), None)
        if found is None and self._siblings is not None and id.isascii():
            with (
                suppress(Exception),
                database_in(self._siblings.folder, *_FILE) as database,
            ):  # `_post` logs it
                for (row,) in database.execute("SELECT row FROM refusals WHERE id = ?", [id]):
                    found = Explanation(*(values := json.loads(row)))
                    found.reason, found.criticality = Reason(found.reason), Criticality(found.criticality)
                    found.bottleneck = (seen := values[-2]) and QueueSeen(tuple(seen[0]), *seen[1:])
        return found and replace(found, at=found.at + time.time() - self._clock())

    def _post(self) -> None:
        """The count of an explanation grows for a second, so it is posted once more after that."""
        with self._lock:
            since, self._posted_at = self._posted_at - 1, self._clock()
            fresh = list(islice(takewhile(lambda each: each.at >= since, reversed(self._own)), MOST_POSTED))
        if rows := [(each.id, json.dumps(_values_of(each), default=astuple)) for each in reversed(fresh)]:
            assert self._siblings is not None
            with database_in(self._siblings.folder, *_FILE) as database:
                database.executemany("REPLACE INTO refusals VALUES (?, ?)", rows)
                database.execute("DELETE FROM refusals WHERE rowid <= last_insert_rowid() - ?", [MOST_SHARED])
