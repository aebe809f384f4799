"""Where the workers of one server post their figures, so that each can speak for the whole service.

Each writes a file in their private folder once a second. A process that has no siblings writes nothing.
"""

import json
import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import count
from typing import Any
from weakref import WeakKeyDictionary, ref

from spillgate.admission.stats.demand import Load
from spillgate.memory.capacity import demand_of, multiples
from spillgate.runtime.driver import Driver
from spillgate.system.threads import PeriodicTask
from spillgate.system.workers import find_siblings, make_private

INTERVAL = 1.0  # seconds between posts
STALE = 5.0  # seconds without a post, after which a worker is taken to have gone

_numbers = count()  # workers make their boards in the same order
_boards: "WeakKeyDictionary[Driver, Board]" = WeakKeyDictionary()


def board_of(driver: Driver) -> "Board":
    return _boards.get(driver) or _boards.setdefault(driver, Board(driver))


class Board:
    def __init__(self, driver: Driver) -> None:
        self._recorder = driver.call(driver.gate.observe)
        self._driver = ref(driver)
        self.topics: dict[str, Callable[[], Any]] = {"loads": self._loads}  # what this worker posts
        self.topics["capacities"] = driver.keeper.capacities
        driver.keeper.multiples = lambda: multiples(self._workers())
        self._siblings = find_siblings()
        self._name = f"board{next(_numbers)}"
        self._periodic = PeriodicTask("board", INTERVAL, self._post)
        if self._siblings is not None:
            self._periodic.start()

    def read(self, topic: str) -> list[tuple[float, Any]]:
        """A pair for each worker: its post's age in seconds, and the post. This worker comes first."""
        return [(0.0, self.topics[topic]()), *self.read_others(topic)]

    def read_others(self, topic: str) -> list[tuple[float, Any]]:
        posts = []
        with suppress(OSError):  # the posting task logs what is wrong with the folder
            files = make_private(self._siblings.folder).glob(f"{self._name}-*.json") if self._siblings else ()
            for file in files:
                with suppress(OSError, ValueError, KeyError):  # it has just gone, or is just starting
                    post = json.loads(file.read_bytes())
                    if (age := time.monotonic() - post["at"]) > STALE:
                        file.unlink()
                    elif post["pid"] != os.getpid():
                        posts.append((age, post[topic]))
        return posts

    def demands(self) -> dict[str, float]:
        """By route: offered load over capacity, for all workers together."""
        posts = reversed(self.read("capacities"))
        return demand_of(self._workers(), {route: each for _, post in posts for route, each in post.items()})

    def _workers(self) -> list[list[Load]]:
        return [[Load(*each) for each in loads] for _, loads in self.read("loads")]

    def _loads(self) -> list[Load]:
        if (driver := self._driver()) is None:
            return []
        driver.tick()
        with driver.lock:
            return self._recorder.demand.loads()

    def _post(self) -> None:
        assert self._siblings is not None
        if os.getpid() == self._siblings.master:  # it has only preloaded the app
            return
        post = {topic: say() for topic, say in list(self.topics.items())}
        draft = make_private(self._siblings.folder) / f"{self._name}-{os.getpid()}.draft"
        draft.write_text(json.dumps({**post, "pid": os.getpid(), "at": time.monotonic()}))
        draft.replace(draft.with_suffix(".json"))
