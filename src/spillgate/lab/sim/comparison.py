"""Runs one workload three ways: with no shedder, with the best fixed cap, and with Spillgate."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import inf
from typing import Any

from spillgate.files.reading import InputError
from spillgate.lab.records import Summary
from spillgate.lab.report.page import Table
from spillgate.lab.report.tables import summary_table
from spillgate.lab.sim.engine import ROUND_TRIP, run
from spillgate.lab.sim.result import Result
from spillgate.lab.sim.scenario import Scenario
from spillgate.lab.sim.search import fair_cap
from spillgate.lab.sim.workload import MAX_REQUESTS, draw


@dataclass(frozen=True, slots=True)
class Contender:
    key: str
    name: str
    result: Result

    def routes(self) -> dict[str, Summary]:
        names = dict.fromkeys(route.name for route in self.result.scenario.routes)
        return {name: self.result.summary(route=name) for name in names}

    def tiers(self) -> dict[str, Summary]:
        tiers = sorted({route.criticality for route in self.result.scenario.routes}, reverse=True)
        return {tier.label: self.result.summary(tier=tier) for tier in tiers}

    def tenants(self) -> dict[str, Summary]:
        names = dict.fromkeys(route.tenant for route in self.result.scenario.routes if route.tenant)
        return {name: self.result.summary(tenant=name) for name in names}

    def as_json(self) -> dict[str, Any]:
        return {
            "tenants": {name: asdict(summary) for name, summary in self.tenants().items()},
            "total": asdict(self.result.summary()),
            "routes": {name: asdict(summary) for name, summary in self.routes().items()},
            "tiers": {name: asdict(summary) for name, summary in self.tiers().items()},
        }


@dataclass(frozen=True, slots=True)
class Comparison:
    scenario: Scenario
    seed: int
    cap: int
    late: int  # requests left out because they come after the scenario's end
    bare: Contender
    fixed: Contender
    spillgate: Contender

    @classmethod
    def of(cls, scenario: Scenario, seed: int) -> "Comparison":
        _check_callers(scenario)
        workload = draw(scenario, seed)
        bare = Contender("no_shedder", "no shedder", run(workload, inf))
        if not bare.result.summary(0).requests:
            raise InputError("no request is sent within the duration; check each route's rate and start")
        cap, result = fair_cap(workload)
        fixed = Contender("best_cap", f"best cap ({cap:,})", result)
        spillgate = Contender("spillgate", "Spillgate", run(workload))
        return cls(scenario, seed, cap, workload.late, bare, fixed, spillgate)

    @property
    def contenders(self) -> tuple[Contender, ...]:
        return self.bare, self.fixed, self.spillgate

    def warnings(self) -> list[str]:
        warnings = []
        if self.late:
            warnings.append(
                f"{self.late:,} requests come after the duration and were left out; "
                "if a trace's times are not in seconds, set time_scale"
            )
        if not self.bare.result.summary().requests:
            warnings.append("every request is sent before measure_from, so the figures describe none")
        return warnings

    def tables(self) -> Iterator[Table]:
        window = f"From {self.scenario.measure_from:,g} s to {self.scenario.duration:,g} s"
        totals = [(contender.name, contender.result.summary()) for contender in self.contenders]
        yield summary_table(window, "", totals, "p50 and p99 are of served requests alone.")
        for key, split in (
            ("route", Contender.routes),
            ("tier", Contender.tiers),
            ("tenant", Contender.tenants),
        ):
            parts = {contender.name: split(contender) for contender in self.contenders}
            if len(names := parts[self.bare.name]) > 1:
                rows = [(f"{name}: {who}", part[name]) for name in names for who, part in parts.items()]
                yield summary_table(f"By {key}", key, rows)

    def as_json(self) -> dict[str, Any]:
        settings = self.scenario.model_dump(include={"title", "duration", "measure_from"})
        return {
            "settings": {**settings, "seed": self.seed},
            "cap": self.cap,
            "contenders": {contender.key: contender.as_json() for contender in self.contenders},
            "limits": [
                {"at": at, "routes": change.routes, "limit": change.after}
                for at, change in self.spillgate.result.limits
            ],
            "warnings": self.warnings(),
        }


def _check_callers(scenario: Scenario) -> None:
    """Reject a scenario whose closed-loop callers could send too many requests.

    The search for the best cap tries caps that refuse nearly everyone. A refused caller sends again after
    only `think` seconds, so 100 callers with a `think` of 0.01 can send 10,000 requests a second.
    """
    rate = sum((route.callers or 0) / max(route.think, ROUND_TRIP) for route in scenario.routes)
    if rate * scenario.duration > MAX_REQUESTS:
        raise InputError(
            f"refused callers could send more than {MAX_REQUESTS:,} requests, which is the limit; "
            "raise think, or lower callers or duration"
        )
