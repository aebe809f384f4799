"""Shares quotas among the workers of one server, through a SQLite file in shared memory.

It updates a bucket as the script in `redis.py` does, where the arithmetic is explained.
"""

import sqlite3
import time
from collections.abc import Sequence
from hashlib import sha256
from itertools import count
from math import exp
from pathlib import Path

from spillgate.admission.tenancy.bucket import DEMAND_MEMORY, FleetBalance, UsageReport
from spillgate.system.workers import Siblings, database_in

_TABLE = "CREATE TABLE IF NOT EXISTS buckets (key PRIMARY KEY, balance, demand, at, expires)"
_INDEX = "CREATE INDEX IF NOT EXISTS by_expiry ON buckets (expires)"


class LocalStore:
    def __init__(self, folder: Path, name: str, workers: int) -> None:
        """Stores with the same `name` share their quotas."""
        self._folder = folder
        self._name = name
        self._workers = workers

    def exchange(self, reports: Sequence[UsageReport], elapsed: float) -> tuple[list[FleetBalance], float]:
        with database_in(self._folder, "quotas.sqlite", _TABLE, _INDEX) as database:
            now = time.monotonic()  # this clock is the same for all processes of a machine
            database.execute("DELETE FROM buckets WHERE expires < ?", [now])
            return [self._update_bucket(database, report, now) for report in reports], self._workers

    def _update_bucket(self, database: sqlite3.Connection, report: UsageReport, now: float) -> FleetBalance:
        rate, burst = report.rate_limit
        key = sha256(f"{self._name}:{report.resource}:{report.tenant}".encode(errors="replace")).digest()
        row = database.execute("SELECT balance, demand, at FROM buckets WHERE key = ?", [key]).fetchone()
        balance, demand, at = row or (burst, 0.0, now)
        elapsed = max(0.0, now - at)
        earned = min(balance + rate * elapsed, burst + rate * min(elapsed, 1))
        balance = min(burst, earned - report.used)
        demand = demand * exp(-elapsed / DEMAND_MEMORY) + report.asked
        row = key, float(balance), demand, now, float(now + (burst - balance) / rate + 60)
        database.execute("REPLACE INTO buckets VALUES (?, ?, ?, ?, ?)", row)
        return FleetBalance(balance, demand)


# Stores are named 0, 1, 2 and so on. Every worker makes its shedders in the same order, so the same shedder
# gets the same name in each.
_numbers = count()


def store_for(siblings: Siblings) -> LocalStore:
    return LocalStore(siblings.folder, str(next(_numbers)), siblings.workers or 1)
