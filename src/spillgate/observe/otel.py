"""Metrics for OpenTelemetry: `export(shedder)`.

Counters and gauges are read at collection. The API has no such histogram, and recording every request would
cost more than the shedder does, so a thread records a bounded sample of each second's values.
"""

from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from math import inf
from time import monotonic
from typing import Any

from spillgate.admission.stats.histogram import BOUNDS
from spillgate.extras import needs
from spillgate.observe.catalog import METRICS, Labels, Metric, Readings, Source
from spillgate.runtime.shedder import Shedder
from spillgate.system.chance import chance
from spillgate.system.log import Hook
from spillgate.system.threads import PeriodicTask

with needs("otel"):
    from opentelemetry import metrics

__all__ = ["export"]

INTERVAL = 1.0  # seconds between recordings of the histograms
MOST_SAMPLES = 100  # of one series in an interval
ONE_COLLECTION = 0.05  # seconds within which callbacks share a reading

_MIDDLES = [(low + high) / 2 for low, high in pairwise((0, *BOUNDS, 2 * BOUNDS[-1]))]


def export(*shedders: Shedder, meter_provider: metrics.MeterProvider | None = None) -> None:
    """Publish these shedders' metrics, and those of every client in the process. Call it once."""
    _Exporter(Source(shedders), metrics.get_meter("spillgate", meter_provider=meter_provider))


class _Exporter:
    """Registers the instruments. Only the meter's callbacks keep this object alive."""

    def __init__(self, source: Source, meter: metrics.Meter) -> None:
        self._source = source
        self._readings: Readings = {}
        self._unread: set[str] = set()
        self._read_at = -inf
        self._histograms: dict[Metric, Any] = {}
        self._recorded: dict[tuple[Metric, Labels], list[int]] = {}
        for metric in METRICS:
            shape: dict[str, Any] = {
                "name": f"spillgate.{metric.name}",
                "unit": metric.unit,  # with "1", Prometheus would add _ratio to the name
                "description": metric.help,
            }
            if metric.kind == "histogram":
                self._histograms[metric] = meter.create_histogram(
                    **shape, explicit_bucket_boundaries_advisory=BOUNDS
                )
                continue
            callbacks = [Hook("metrics", partial(self._observe, metric), ())]
            if metric.kind == "counter":
                meter.create_observable_counter(**shape, callbacks=callbacks)
            elif metric.kind == "sum" and metric.unit:
                meter.create_observable_up_down_counter(**shape, callbacks=callbacks)
            else:
                meter.create_observable_gauge(**shape, callbacks=callbacks)
        self._periodic = PeriodicTask("metrics", INTERVAL, self._record)
        self._periodic.start()

    def _observe(self, metric: Metric, options: metrics.CallbackOptions) -> Iterable[metrics.Observation]:
        if metric.name not in self._unread or monotonic() - self._read_at > ONE_COLLECTION:
            self._readings, self._read_at = self._source.read(), monotonic()
            self._unread = set(self._readings)
        self._unread.discard(metric.name)
        values = self._readings[metric.name].items()
        return [metrics.Observation(value, _attributes(metric, labels)) for labels, value in values]

    def _record(self) -> None:
        readings = self._source.read()
        for metric, histogram in self._histograms.items():
            for labels, value in readings[metric.name].items():
                before = self._recorded.get((metric, labels), [0] * len(value.counts))
                self._recorded[metric, labels] = value.counts
                fresh = [new - old for new, old in zip(value.counts, before, strict=True)]
                share, attributes = min(1.0, MOST_SAMPLES / max(1, sum(fresh))), _attributes(metric, labels)
                for middle, count in zip(_MIDDLES, fresh, strict=True):
                    for _ in range(int(count * share + chance())):
                        histogram.record(middle, attributes)


def _attributes(metric: Metric, labels: Labels) -> dict[str, str]:
    return dict(zip(metric.labels, labels, strict=True))
