"""The log: a line when shedding starts, now and then, and when it stops; never one for each refusal."""

import logging
import traceback
from collections.abc import Callable
from typing import Generic, ParamSpec, TypeVar

from spillgate.admission.events import (
    MOST_NAMED,
    Event,
    LimitChanged,
    QueueSeen,
    Ranking,
    SheddingContinues,
    SheddingStarted,
    SheddingStopped,
    Slowed,
)
from spillgate.admission.request import EVENT_LOOP
from spillgate.terms import Reason

logger = logging.getLogger("spillgate")

_READ_REQUESTS = (
    "tenant",
    "trust",
    "rules",
    "route_by",
)  # hooks that are given a request, and so may see credentials

P = ParamSpec("P")
T = TypeVar("T")


def log_event(event: Event, *, shadow: bool) -> None:
    prefix = "shadow mode, nothing is refused: " if shadow else ""
    match event:
        case SheddingStarted():
            logger.warning("%sshedding started (%s): %s", prefix, event.reason, _cause(event, shadow))
        case SheddingStopped(refused, lasted) | SheddingContinues(refused, lasted):
            state = "stopped" if isinstance(event, SheddingStopped) else "continues"
            verb = "would have refused" if shadow else "refused"
            names = _ranked("routes", event.routes) + _ranked("tenants", event.tenants)
            logger.warning(
                "%sshedding %s: %s %d requests in %.1f s%s", prefix, state, verb, refused, lasted, names
            )
        case QueueSeen():
            limit = f"{'would be' if shadow else 'is'} {event.limit}" if event.limit else "is not known"
            logger.warning("%s%s; the limit %s", prefix, event, limit)
        case Slowed(routes, before, after):
            message = "%s now take %.3g s in place of %.3g s, with no queue; no limit is needed"
            logger.warning("requests to " + message, ", ".join(map(repr, routes[:MOST_NAMED])), after, before)
        case LimitChanged(routes, before, after, evidence, inputs):
            details = "" if inputs is None else f" ({inputs})"
            logger.debug("limit of %r went from %d to %s: %s%s", routes, before, after, evidence, details)


def _ranked(what: str, ranking: Ranking) -> str:
    return (
        f"; most refused {what}: " + ", ".join(f"{name!r} ({count})" for name, count in ranking)
        if ranking
        else ""
    )


def _cause(event: SheddingStarted, shadow: bool) -> str:
    if event.reason is Reason.PRESSURE:
        return f"the pressure function is past the threshold for a request to {event.route!r}"
    if event.reason is Reason.DRAINING:
        return "the process is draining"
    if event.reason is Reason.QUOTA:
        return f"a tenant has used up a quota, at a request to {event.route!r}"
    if event.lane == EVENT_LOOP:
        return f"the event loop cannot keep up, and {event.queued} requests are waiting for it"
    if event.limit is None and (event.reason is Reason.OVERLOAD or (shadow and event.queued)):
        return f"requests to {event.route!r} pile up; the limit is not known, so counts may be far off"
    if event.limit is None or (event.in_flight < event.limit and not event.queued):
        return f"a request to {event.route!r} waited too long before it reached this process"
    return (
        f"no room for {event.route!r} in lane {event.lane!r}, which has a limit of {event.limit}, "
        f"{event.in_flight} in flight and {event.queued} queued"
    )


class Hook(Generic[P, T]):
    """Wraps a function, usually the user's. If that raises, return `fallback`, and log the first error."""

    def __init__(self, name: str, function: Callable[P, T], fallback: T) -> None:
        self._name = name
        self._function = function
        self._fallback = fallback
        self._logged = False

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> T:
        try:
            return self._function(*args, **kwargs)
        except Exception as error:
            if not self._logged:
                self._logged = True
                self._log(error)
            return self._fallback

    def _log(self, error: Exception) -> None:
        """Log the failure. Omit the error's text if the hook reads requests, as it may quote a credential."""
        message, details = "the %s function failed; using %r whenever it does", (self._name, self._fallback)
        if self._name not in _READ_REQUESTS or type(error) is LookupError:
            logger.error(message, *details, exc_info=error)
        else:
            frames = "".join(traceback.format_tb(error.__traceback__))
            logger.error(message + "\n%s%s", *details, frames, type(error).__name__)
