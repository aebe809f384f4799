"""Ways to take one mechanism out of the learned limit, so that the league can say what it earns."""

from unittest.mock import patch

from spillgate.admission.limit import watch
from spillgate.admission.limit.controller import Controller
from spillgate.admission.limit.reading import Reading
from spillgate.admission.limit.route_stats import RouteStats
from spillgate.admission.queue.wait_policy import Lesson, WaitPolicy


def always(value):
    return lambda *_, **__: value


def pinned(value):
    return property(always(value), always(None))


REMOVALS = {
    "the ramp": (watch, "RAMP_FLOOR", 10_000),
    "dips": (Controller, "_begins_a_dip", always(False)),
    "the floor": (Controller, "_floor", pinned(0.0)),
    "the trial": (Controller, "proven", pinned(True)),
    "letting go of a limit that harms": (Reading, "is_cut", pinned(False)),
    "a lower gain while work fails": (Controller, "_loss", pinned(0.0)),
    "dearer work as the new baseline": (Controller, "_dearer_work", always(None)),
    "leaving stuck requests out": (RouteStats, "_leave_behind", always(None)),
    "a baseline for a tenant's far longer work": (RouteStats, "_set_apart", always(False)),
    "newest first": (WaitPolicy, "newest_first", always(False)),
    "waiting out a burst that has come before": (Lesson, "grace", pinned(0.0)),
    "queueing a closed loop again": (WaitPolicy, "forgive", always(None)),
}


def without(name):
    return patch.object(*REMOVALS[name], create=True)
