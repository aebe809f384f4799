"""Metrics for prometheus-client: `export(shedder)`.

They are read when scraped. With several workers a scrape reaches only one, so where
`PROMETHEUS_MULTIPROC_DIR` is set, each worker instead writes its changes to the library's shared files every
second.
"""

import atexit
import os
import threading
from collections.abc import Iterator
from contextlib import suppress
from itertools import accumulate
from math import inf
from pathlib import Path
from typing import Any

from spillgate.admission.records.histogram import BOUNDS
from spillgate.extras import needs
from spillgate.observe.catalog import METRICS, Labels, Metric, Readings, Source
from spillgate.runtime.chores import Chore
from spillgate.runtime.shedder import Shedder

with needs("prometheus"):
    import prometheus_client as library
    from prometheus_client import core, multiprocess
    from prometheus_client.registry import Collector

__all__ = ["export", "metrics_app"]

INTERVAL = 1.0  # seconds
FOLDER = "PROMETHEUS_MULTIPROC_DIR"

_writers: list["_Writer"] = []


def export(*shedders: Shedder, registry: library.CollectorRegistry = library.REGISTRY) -> None:
    """Publish these shedders' metrics, and those of every client in the process. Call it once."""
    source = Source(shedders)
    if os.environ.get(FOLDER):
        _writers.append(_Writer(source))
    else:
        registry.register(_Collector(source))


def metrics_app() -> Any:
    """An ASGI app that serves the metrics of every worker."""
    registry = library.REGISTRY
    if os.environ.get(FOLDER):
        registry = library.CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return library.make_asgi_app(registry)


def name_of(metric: Metric) -> str:
    return "spillgate_" + metric.name.replace(".", "_") + "_seconds" * (metric.unit == "s")


class _Collector(Collector):
    def __init__(self, source: Source) -> None:
        self._source = source

    def collect(self) -> Iterator[core.Metric]:
        readings = self._source.read()
        for metric in METRICS:
            kinds = {"counter": core.CounterMetricFamily, "histogram": core.HistogramMetricFamily}
            family: Any = kinds.get(metric.kind, core.GaugeMetricFamily)(
                name_of(metric), metric.help, labels=metric.labels
            )
            for labels, value in readings[metric.name].items():
                if metric.kind == "histogram":
                    edges = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
                    family.add_metric(
                        labels, list(zip(edges, accumulate(value.counts), strict=True)), value.total
                    )
                else:
                    family.add_metric(labels, value)
            yield family


class _Writer:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._last: Readings = {metric.name: {} for metric in METRICS}
        self._instruments = {metric: _instrument(metric) for metric in METRICS}
        self._lock = threading.RLock()
        self._chore = Chore(
            "metrics",
            INTERVAL,
            self.write,
            *(each.driver.lock for each in source.shedders),
            own_lock=self._lock,
        )
        self._chore.in_child = self._in_child
        self._chore.start()
        atexit.register(self.write)

    def _in_child(self) -> None:
        """The counts so far are the parent's to write."""
        self._last = self._source.read()
        self._chore.start()

    def write(self) -> None:
        with self._lock:
            readings = self._source.read()
            for metric, instrument in self._instruments.items():
                _write(metric, instrument, readings[metric.name], self._last[metric.name])
            self._last = readings
        _forget_dead_workers()


def _instrument(metric: Metric) -> Any:
    shape: dict[str, Any] = {
        "name": name_of(metric),
        "documentation": metric.help,
        "labelnames": metric.labels,
    }
    if metric.kind == "counter":
        return library.Counter(**shape, registry=None)
    if metric.kind == "histogram":
        return library.Histogram(**shape, registry=None, buckets=BOUNDS)
    combined: Any = f"live{metric.kind}"
    return library.Gauge(**shape, registry=None, multiprocess_mode=combined)


def _write(metric: Metric, instrument: Any, values: dict[Labels, Any], last: dict[Labels, Any]) -> None:
    for labels in values.keys() | last.keys():
        gone = inf if metric.kind == "min" else 0  # a series cannot be removed from the shared files
        series, value, before = instrument.labels(*labels), values.get(labels, gone), last.get(labels)
        if metric.kind == "counter":
            series.inc(value - (before or 0))
        elif metric.kind != "histogram":
            series.set(value)
        else:  # the library has no public way to add many observations at once
            series._sum.inc(value.total - (before.total if before else 0))
            for index, count in enumerate(value.counts):
                series._buckets[index].inc(count - (before.counts[index] if before else 0))


def _forget_dead_workers() -> None:
    """A worker that is killed cannot remove its gauges, and uvicorn has no hook for its death."""
    for file in Path(os.environ[FOLDER]).glob("gauge_livesum_*.db") if os.name == "posix" else ():
        pid = file.stem.rpartition("_")[2]
        try:
            os.kill(int(pid), 0)
        except ProcessLookupError:
            with suppress(FileNotFoundError):  # another worker was first
                multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
        except (PermissionError, ValueError):
            continue
