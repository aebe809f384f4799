"""What a check has measured, as a record for the setting `memory_file`."""

from collections import defaultdict
from statistics import fmean, pvariance
from urllib.parse import unquote

from spillgate.lab.check.trial import Trial
from spillgate.lab.plan import Stream
from spillgate.lab.records import Fate
from spillgate.memory.record import Learned, Overload, Usual
from spillgate.wire.a2a_calls import sends_a_message
from spillgate.wire.mcp import read_envelope


def record_of(trial: Trial, path: str, now: float) -> Learned:
    """Baselines are from the trial's first step, at half of the capacity. With no trial it is empty.

    The routes of a mix are taken to share one bottleneck, each by the time that its requests take.
    """
    routes = {
        each.name: _route_of(each, unquote((each.path or path).partition("?")[0])) for each in trial.mix
    }
    times: defaultdict[str, list[float]] = defaultdict(list)
    for each in trial.run.records if trial.run else ():
        if each.fate is Fate.SERVED and each.at < trial.survey.step:
            times[routes[each.stream]].append(each.latency)
    record, everything = Learned(), [each for own in times.values() for each in own]
    for route, own in times.items():
        seconds = fmean(own)
        record.baselines[route] = Usual(seconds, len(own), pvariance(own) / seconds**2, 1.0, now)
        capacity = (trial.survey.capacity or 0.0) * fmean(everything) / seconds
        record.overloads[route] = Overload(capacity, min(times), 0.0, now)
    return record


def _route_of(shape: Stream, path: str) -> str:
    """Agents and MCP servers name a route by its call. Other services find it from the method and path."""
    envelope = read_envelope(shape.body or b"")
    if sends_a_message(envelope.method, path):
        return "message"
    return f"{envelope.method} {envelope.tool}" if envelope.tool else f"{shape.method} {path}"
