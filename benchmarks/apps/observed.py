"""The guarded service with each exporter on, and with none. Each is built only if it is asked for."""

import os
from functools import cache

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import ConsoleMetricExporter, PeriodicExportingMetricReader

from benchmarks.apps.services import build
from spillgate import Shedder, ShedMiddleware
from spillgate.observe import otel as to_otel
from spillgate.observe import prometheus as to_prometheus


@cache
def __getattr__(name):
    if name not in ("unobserved", "prometheus", "otel"):
        raise AttributeError(name)
    app, shedder = build(), Shedder()
    app.add_middleware(ShedMiddleware, shedder=shedder)
    app.mount("/metrics", to_prometheus.metrics_app())
    if name == "prometheus":
        to_prometheus.export(shedder)
    elif name == "otel":
        exporter = ConsoleMetricExporter(out=open(os.devnull, "w"))  # noqa: PTH123, SIM115
        to_otel.export(
            shedder, meter_provider=MeterProvider([PeriodicExportingMetricReader(exporter, 15_000)])
        )
    return app
