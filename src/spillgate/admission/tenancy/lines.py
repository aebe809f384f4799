"""Requests that wait for their tenant's quota, in the order in which they came: one line a route."""

from bisect import insort
from operator import attrgetter
from typing import Generic, TypeVar

from spillgate.admission.request import Request, Waiter

W = TypeVar("W", bound=Waiter)


def _key(request: Request) -> tuple[str | None, str, str]:
    return request.tenant, request.lane, request.route


class Lines(Generic[W]):
    def __init__(self) -> None:
        self._lines: dict[tuple[str | None, str, str], list[W]] = {}

    def add(self, waiter: W) -> None:
        insort(self._lines.setdefault(_key(waiter.request), []), waiter, key=attrgetter("since"))

    def remove(self, waiter: W) -> None:
        line = self._lines[_key(waiter.request)]
        line.remove(waiter)
        if not line:
            del self._lines[_key(waiter.request)]

    def first(self, request: Request) -> W | None:
        """Of the line that this request is in, or would join."""
        line = self._lines.get(_key(request)) if self._lines else None
        return line[0] if line else None
