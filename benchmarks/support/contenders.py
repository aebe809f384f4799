"""Ways to guard the same service. Each gives a running server for the length of a `with` block."""

import json
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.support.rig import LOAD_CORE, server
from spillgate.lab.process import HOST, serve

AMPLE = 8000  # connections, so that no limit but the one under test binds

# HAProxy's manual pairs a server's maxconn with a queue timeout, and advises abortonclose under load.
HAPROXY = """
global
    maxconn {ample}
    nbthread 1
defaults
    mode http
    option abortonclose
    timeout connect 5s
    timeout client 30s
    timeout server 30s
    timeout queue 100ms
listen service
    bind {host}:"$PORT"
    http-reuse always
    server app {host}:{backend} maxconn {cap}
"""


def bare():
    return server("benchmarks.apps.services:bare")


def spillgate():
    return server("benchmarks.apps.services:guarded")


def counter(cap):
    return server("benchmarks.apps.counter:capped", "--factory", env={"CAP": str(cap)})


def uvicorn(cap):
    """Its count includes the newcomer's own connection. It logs each refusal unless it is silenced."""
    return server(
        "benchmarks.apps.services:bare", "--limit-concurrency", str(cap + 1), "--log-level", "error"
    )


@contextmanager
def haproxy(cap):
    with bare() as backend, TemporaryDirectory() as folder:
        config = Path(folder, "haproxy.cfg")
        config.write_text(HAPROXY.format(ample=AMPLE, host=HOST, backend=backend.port, cap=cap))
        with serve(["env", "PORT={port}", "haproxy", "-db", "-f", str(config)], core=LOAD_CORE) as proxy:
            yield proxy


@contextmanager
def envoy():
    with bare() as backend:
        command = ["envoy", "--concurrency", "1", "--disable-hot-restart", "--log-level", "error"]
        with serve([*command, "--config-yaml", json.dumps(_envoy(backend.port))], core=LOAD_CORE) as proxy:
            yield proxy


def _envoy(backend):
    """The filter has no defaults for its two intervals. Every other setting of it is left alone."""
    gradient = {
        "concurrency_limit_params": {"concurrency_update_interval": "0.1s"},
        "min_rtt_calc_params": {"interval": "60s"},
    }
    route = {"match": {"prefix": "/"}, "route": {"cluster": "app"}}
    manager = _filter(
        "network.http_connection_manager",
        "HttpConnectionManager",
        stat_prefix="service",
        route_config={"virtual_hosts": [{"name": "app", "domains": ["*"], "routes": [route]}]},
        http_filters=[
            _filter("http.adaptive_concurrency", "AdaptiveConcurrency", gradient_controller_config=gradient),
            _filter("http.router", "Router"),
        ],
    )
    endpoints = [{"lb_endpoints": [{"endpoint": _address(backend)}]}]
    limits = dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), AMPLE)
    cluster = {
        "name": "app",
        "load_assignment": {"cluster_name": "app", "endpoints": endpoints},
        "circuit_breakers": {"thresholds": [limits]},
    }
    listener = {**_address("{port}"), "filter_chains": [{"filters": [manager]}]}
    return {"static_resources": {"listeners": [listener], "clusters": [cluster]}}


def _filter(name, message, **settings):
    kind = f"type.googleapis.com/envoy.extensions.filters.{name}.v3.{message}"
    return {"name": f"envoy.filters.{name}", "typed_config": {"@type": kind, **settings}}


def _address(port):
    return {"address": {"socket_address": {"address": HOST, "port_value": port}}}
