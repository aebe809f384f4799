"""Metrics for prometheus-client: `export(shedder)`.

They are read when scraped. With several workers a scrape reaches only one, so where
`PROMETHEUS_MULTIPROC_DIR` is set, each worker instead writes its changes to the library's shared files every
second.
"""

import atexit
import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from math import inf
from operator import sub
from pathlib import Path
from typing import Any

from spillgate.admission.stats.histogram import BOUNDS
from spillgate.extras import needs
from spillgate.observe.catalog import METRICS, Labels, Metric, Readings, Source
from spillgate.observe.prometheus_internals import BulkObserver
from spillgate.runtime.shedder import Shedder
from spillgate.system.chance import at_fork
from spillgate.system.threads import PeriodicTask, fork_safe_lock
from spillgate.system.workers import has_exited

with needs("prometheus"):
    import prometheus_client as library
    from prometheus_client import core, multiprocess
    from prometheus_client.registry import Collector

__all__ = ["export", "metrics_app", "metrics_wsgi_app"]

INTERVAL = 1.0  # seconds between writes to the shared files
FOLDER = "PROMETHEUS_MULTIPROC_DIR"

_writers: list["_Writer"] = []


def export(*shedders: Shedder, registry: library.CollectorRegistry = library.REGISTRY) -> None:
    """Publish these shedders' metrics, and those of every client in the process. Call it once."""
    if not os.environ.get(FOLDER):
        registry.register(_Collector(Source(shedders)))
    elif _writers:  # two writers in one process would overwrite each other's values
        _writers[0].add(shedders)
    else:
        _writers.append(_Writer(shedders))


def metrics_app() -> Any:
    """An ASGI app that serves the metrics of every worker."""
    return library.make_asgi_app(_registry())


def metrics_wsgi_app() -> Any:
    """The same for WSGI."""
    return library.make_wsgi_app(_registry())


def _registry() -> library.CollectorRegistry:
    registry = library.REGISTRY
    if os.environ.get(FOLDER):
        registry = library.CollectorRegistry()
        multiprocess.MultiProcessCollector(registry)  # type: ignore[no-untyped-call]
    return registry


def _name_of(metric: Metric) -> str:
    return "spillgate_" + metric.name.replace(".", "_") + "_seconds" * (metric.unit == "s")


class _Collector(Collector):
    def __init__(self, source: Source) -> None:
        self._source = source

    def describe(self) -> Iterator[core.Metric]:
        """List the metrics, so that a registry can notice a second export and filter a scrape by name."""
        return map(_family, METRICS)

    def collect(self) -> Iterator[core.Metric]:
        readings = self._source.read()
        for metric in METRICS:
            family = _family(metric)
            for labels, value in readings[metric.name].items():
                if metric.kind == "histogram":
                    edges = [*(str(float(bound)) for bound in BOUNDS), "+Inf"]
                    family.add_metric(
                        labels, list(zip(edges, accumulate(value.counts), strict=True)), value.total
                    )
                else:
                    family.add_metric(labels, value)
            yield family


def _family(metric: Metric) -> Any:
    kinds = {"counter": core.CounterMetricFamily, "histogram": core.HistogramMetricFamily}
    return kinds.get(metric.kind, core.GaugeMetricFamily)(_name_of(metric), metric.help, labels=metric.labels)


class _Writer:
    def __init__(self, shedders: Sequence[Shedder]) -> None:
        self._source = Source(())
        self._last: Readings = {metric.name: {} for metric in METRICS}
        self._instruments = {metric: _instrument(metric) for metric in METRICS}
        self._bulk = BulkObserver()
        self._lock = fork_safe_lock()
        self._has_forked = False
        self.add(shedders)
        atexit.register(self.write)
        at_fork(after_in_parent=self._in_parent)

    def add(self, shedders: Sequence[Shedder]) -> None:
        known = self._source.shedders
        self._source = Source([*known, *(each for each in shedders if each not in known)])
        self._periodic = PeriodicTask("metrics", INTERVAL, self.write)
        self._periodic.in_child = self._in_child
        self._periodic.start()

    def _in_parent(self) -> None:
        self._has_forked = True

    def _in_child(self) -> None:
        """After a fork, start from the current counts, which are the parent's to write."""
        self._last, self._has_forked = self._source.read(), False
        self._periodic.start()

    def write(self) -> None:
        with self._lock:
            readings = self._source.read()
            if self._has_forked and not readings["requests.offered"]:
                readings["processes"].clear()  # a master that preloads the app must not dilute the demand
            for metric, instrument in self._instruments.items():
                _write(metric, instrument, readings[metric.name], self._last[metric.name], self._bulk)
            self._last = readings
        _forget_dead_workers()


def _instrument(metric: Metric) -> Any:
    shape: dict[str, Any] = {
        "name": _name_of(metric),
        "documentation": metric.help,
        "labelnames": metric.labels,
    }
    if metric.kind == "counter":
        return library.Counter(**shape, registry=None)
    if metric.kind == "histogram":
        return library.Histogram(**shape, registry=None, buckets=BOUNDS)
    combined: Any = f"live{metric.kind}"
    return library.Gauge(**shape, registry=None, multiprocess_mode=combined)


def _write(
    metric: Metric, instrument: Any, values: dict[Labels, Any], last: dict[Labels, Any], bulk: BulkObserver
) -> None:
    for labels in values.keys() | last.keys():
        gone = inf if metric.kind == "min" else 0  # a series cannot be removed from the shared files
        series, value, before = instrument.labels(*labels), values.get(labels, gone), last.get(labels)
        if metric.kind == "counter":
            series.inc(max(0, value - (before or 0)))  # an upstream's counts go when it does
        elif metric.kind != "histogram":
            series.set(value)
        elif before is None:
            bulk.add(series, value.total, value.counts)
        else:
            bulk.add(series, value.total - before.total, list(map(sub, value.counts, before.counts)))


def _forget_dead_workers() -> None:
    """Remove the gauges of dead workers. A killed worker cannot, and uvicorn has no hook for its death."""
    for file in Path(os.environ[FOLDER]).glob("gauge_live*_*.db"):
        if has_exited(pid := file.stem.rpartition("_")[2]):
            with suppress(FileNotFoundError):  # another worker was first
                multiprocess.mark_process_dead(pid)  # type: ignore[no-untyped-call]
