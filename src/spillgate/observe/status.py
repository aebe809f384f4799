"""A live page of one process's shedder: `app.mount("/spillgate", StatusPage(shedder))`.

It names tenants and routes, so mount it behind whatever guards your other internal pages.
"""

import json
import os
import re
from base64 import b64encode
from hashlib import sha256
from importlib.resources import files
from typing import Any

from spillgate.admission.records.recorder import Recorder
from spillgate.admission.records.usage import MEMORY
from spillgate.admission.tenancy.plans import ANONYMOUS, plan_of
from spillgate.runtime.checks import require
from spillgate.runtime.shedder import Shedder
from spillgate.terms import Criticality

MOST_ROWS = 10


class StatusPage:
    spillgate_exempt = True  # the middleware looks for this on a mounted app

    def __init__(self, shedder: Shedder) -> None:
        require(isinstance(shedder, Shedder), "shedder", "a Shedder", shedder)
        self._shedder = shedder
        self._recorder = shedder.driver.call(shedder.driver.gate.observe)
        self._page = files(__package__).joinpath("status.html").read_bytes()
        (script,) = re.findall(rb"<script>(.*)</script>", self._page, re.DOTALL)
        digest = b64encode(sha256(script).digest())
        self._policy = (
            b"default-src 'none'; style-src 'unsafe-inline'; connect-src 'self'; script-src 'sha256-%s'"
            % digest
        )

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return
        kind, body = b"text/html; charset=utf-8", self._page
        if scope.get("query_string") == b"data":
            kind, body = b"application/json", json.dumps(self.data()).encode()
        headers = [
            (b"content-type", kind),
            (b"content-length", b"%d" % len(body)),
            (b"cache-control", b"no-store"),
            (b"x-content-type-options", b"nosniff"),
            (b"content-security-policy", self._policy),
        ]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    def data(self) -> dict[str, Any]:
        snapshot, driver, recorder = self._shedder.snapshot(), self._shedder.driver, self._recorder
        with driver.lock:
            now = driver.clock()
            history = [{**moment._asdict(), "at": moment.at - now} for moment in recorder.history]
            rows = self._rows(recorder)
        return {
            "pid": os.getpid(),
            "mode": snapshot.mode,
            "draining": snapshot.draining,
            "demand": recorder.demand.ratio,
            "in_flight": snapshot.in_flight,
            "queued": snapshot.queued,
            "tiers": [tier.label for tier in Criticality],
            "history": history,
            "changes": [
                {
                    "ago": now - at,
                    "routes": each.routes,
                    "before": each.before,
                    "after": each.after,
                    "evidence": each.evidence,
                }
                for at, each in reversed(snapshot.limit_changes[-MOST_ROWS:])
            ],
            "tenants": _by_tenant(rows)[:MOST_ROWS],
            "order": sorted(rows, key=lambda row: (row["rank"], -row["slots"] / row["weight"]))[:MOST_ROWS],
        }

    def _rows(self, recorder: Recorder) -> list[dict[str, Any]]:
        plans = self._shedder.policy.tenants
        return [
            {
                "tier": tier.label,
                "rank": tier,
                "tenant": tenant or ANONYMOUS,
                "weight": plan_of(plans, tenant).weight,
                "offered": use.offered / MEMORY,
                "refused": use.refused / MEMORY,
                "slots": use.slot_seconds / MEMORY,
            }
            for (tier, tenant), use in recorder.usage.uses.items()
        ]


def _by_tenant(rows: list[dict[str, Any]]) -> list[dict[str, Any]]:
    tenants: dict[str, dict[str, Any]] = {}
    for row in rows:
        total = tenants.setdefault(
            row["tenant"], {"tenant": row["tenant"], "offered": 0, "refused": 0, "slots": 0}
        )
        for key in ("offered", "refused", "slots"):
            total[key] += row[key]
    return sorted(tenants.values(), key=lambda total: (-total["slots"], -total["offered"]))
