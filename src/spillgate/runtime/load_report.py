"""The `report_load` option: this process's load, in the header by which Envoy weighs its replicas.

Envoy's weight is `rps / (utilization + eps / rps)`. Utilization is how full the fullest limit is, with its
waiters. A healthy process has no limit, so utilization is never reported as less than CPU use.
"""

import time
from collections.abc import Callable
from math import expm1, inf

from spillgate.admission.gate import Gate
from spillgate.admission.in_force import Basis
from spillgate.admission.request import IDLE_LANES
from spillgate.terms import Reason

HEADER = b"endpoint-load-metrics"
FRESH = 0.1  # seconds for which one report is repeated
SMOOTHING = 1.0  # seconds
LEAST_UTILIZATION = 0.001  # Envoy ignores a report of 0

_FOR_LOAD = [reason for reason in Reason if reason not in (Reason.QUOTA, Reason.EXPIRED)]


class LoadReport:
    def __init__(self, gate: Gate, clock: Callable[[], float], call: Callable[..., None]) -> None:
        """`call` is the driver's: it runs a step under the lock."""
        self._gate, self._clock, self._call = gate, clock, call
        self._read_at = -inf
        self._totals = self._rates = (0.0, 0.0, 0.0)  # requests, those of them refused, and CPU seconds
        self._fullness = 0.0
        self._value = b""

    def header(self) -> tuple[bytes, bytes]:
        if self._clock() - self._read_at >= FRESH:
            self._call(self._read)
        return HEADER, self._value

    def as_text(self) -> tuple[str, str]:
        name, value = self.header()
        return name.decode(), value.decode()

    def _read(self, now: float) -> None:
        if (elapsed := now - self._read_at) < FRESH:  # another thread was first
            return
        limited = [
            lane
            for lane in self._gate.lanes()
            if lane.limit.basis is not Basis.UNPROVEN and lane.name not in IDLE_LANES
        ]
        fullness = max(((lane.in_flight + lane.queue.size) / lane.limit.value for lane in limited), default=0)
        refused = sum(counts[reason] for counts in self._gate.tally.refused for reason in _FOR_LOAD)
        totals = (sum(self._gate.tally.admitted) + refused, refused, time.process_time())
        weight = -expm1(-elapsed / SMOOTHING)
        requests, errors, cpu = (
            rate + (max(0.0, total - before) / elapsed - rate) * weight
            for rate, total, before in zip(self._rates, totals, self._totals, strict=True)
        )
        self._read_at, self._totals, self._rates = now, totals, (requests, errors, cpu)
        self._fullness += (fullness - self._fullness) * weight
        figures = max(LEAST_UTILIZATION, cpu, self._fullness), requests, errors
        self._value = b"TEXT application_utilization=%.3f,rps_fractional=%.2f,eps=%.2f" % figures
