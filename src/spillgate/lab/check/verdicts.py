"""Passes or fails a trial, and recommends a cap on the requests in flight."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from math import ceil
from typing import Any

import numpy as np

from spillgate.admission.limit.controller import GAIN
from spillgate.lab.check.trial import HEALTH, Trial
from spillgate.lab.records import Fate, Record, Run, Summary
from spillgate.lab.report.page import Table
from spillgate.lab.report.tables import duration, number, percent, summary_table

QUICK_REFUSAL = 0.1  # seconds
# The default latency objective is 3 times the unloaded p95, plus 0.1 s.
OBJECTIVE, OBJECTIVE_MARGIN = 3.0, 0.1
FLAT = 0.8  # under overload, goodput must stay at this share of capacity or more
NEARLY_ALL = 0.95


@dataclass(frozen=True, slots=True)
class Verdict:
    name: str
    passed: bool | None  # None: it could not be tried
    detail: str

    @property
    def word(self) -> str:
        return "skipped" if self.passed is None else "pass" if self.passed else "FAIL"


@dataclass(frozen=True, slots=True)
class CheckResult:
    trial: Trial
    verdicts: list[Verdict]
    refusal_cost: float | None  # the p10 latency of refusals, divided by the mean latency with no load

    @classmethod
    def of(cls, trial: Trial, objective: float | None) -> "CheckResult":
        if trial.run is None:
            return cls(trial, [], None)
        start, end = trial.flood
        flood = [each for each in trial.run.records if start <= each.at < end]
        refusals = [each for each in flood if each.fate is Fate.REFUSED]
        objective = objective or OBJECTIVE * trial.survey.p95 + OBJECTIVE_MARGIN
        latency = _latency(flood, objective, trial.survey.timeout)
        verdicts = [*_refusals(refusals), latency, *_goodput_health_and_recovery(trial, trial.run)]
        return cls(trial, verdicts, _percentile(refusals, 10) / trial.survey.latency if refusals else None)

    @property
    def result(self) -> str:
        if self.trial.run is None:
            return "could not overload it"
        return "fail" if any(each.passed is False for each in self.verdicts) else "pass"

    @property
    def cap(self) -> int | None:
        knee = self.trial.survey.knee
        return None if knee is None else ceil(GAIN * knee)

    def figures(self) -> list[tuple[str, str]]:
        survey = self.trial.survey
        cost = "-" if self.refusal_cost is None else percent(self.refusal_cost)
        return [
            ("capacity, per second", number(survey.capacity)),
            ("latency with no load", duration(survey.latency)),
            ("knee, in flight", number(survey.knee)),
            ("the cap to set, for all workers together", str(self.cap or "-")),
            ("a refusal's time, against a success's", cost),
        ]

    def tables(self) -> Iterator[Table]:
        rows: list[tuple[str, ...]] = [
            (
                number(each.offered),
                number(each.throughput),
                percent(each.summary.refused),
                duration(each.summary.p50),
            )
            for each in self.trial.survey.points
        ]
        yield Table("Steps", ("offered/s", "answered/s", "refused", "p50"), rows)
        if self.verdicts:
            checks = [(each.name, each.detail, each.word) for each in self.verdicts]
            yield Table("At twice capacity", ("check", "found", "verdict"), checks)
        if len(routes := self.routes()) > 1:
            table = summary_table("By route, at twice capacity", "route", routes.items())
            alone = self.trial.survey.latencies
            rows = [(*row, number(1000 * alone[row[0]])) for row in table.rows]
            yield Table(table.title, (*table.columns, "unloaded ms"), rows)

    def routes(self) -> dict[str, Summary]:
        """How each request of the mix fared in the overload."""
        run, mix = self.trial.run, self.trial.mix
        return {each.name: run.summary(*self.trial.flood, stream=each.name) for each in mix if run}

    def as_json(self) -> dict[str, Any]:
        survey = self.trial.survey
        return {
            "result": self.result,
            "obstacle": survey.obstacle or None,
            "capacity": survey.capacity,
            "latency": survey.latency,
            "knee": survey.knee,
            "cap": self.cap,
            "refusal_cost": self.refusal_cost,
            "checks": [asdict(each) for each in self.verdicts],
            "routes": {
                name: asdict(each) | {"latency": survey.latencies[name]}
                for name, each in self.routes().items()
            },
            "steps": [{"offered": each.offered, "answered": each.throughput} for each in survey.points],
        }


def _percentile(records: list[Record], rank: float) -> float:
    return float(np.percentile([each.latency for each in records], rank))


def _refusals(refusals: list[Record]) -> Iterator[Verdict]:
    quick, hinted = "refusals within 100 ms", "refusals carry Retry-After"
    if not refusals:
        yield from (Verdict(name, False, "nothing was refused") for name in (quick, hinted))
        return
    slow, share = _percentile(refusals, 95), sum(each.hinted for each in refusals) / len(refusals)
    yield Verdict(quick, slow <= QUICK_REFUSAL, f"p95 {duration(slow)}")
    yield Verdict(hinted, share >= NEARLY_ALL, f"{percent(share)} do")


def _latency(flood: list[Record], objective: float, timeout: float) -> Verdict:
    """Judge the p95 latency of the requests that were served or timed out.

    A request that timed out is recorded with the timeout as its latency, though it would have taken longer.
    So a p95 at the timeout fails, even if the objective is longer than that.
    """
    name = "served within the objective"
    admitted = [each for each in flood if each.fate in (Fate.SERVED, Fate.NO_ANSWER)]
    if not any(each.fate is Fate.SERVED for each in admitted):
        return Verdict(name, False, "nothing was served")
    slow = _percentile(admitted, 95)
    if slow >= timeout:
        return Verdict(name, False, f"p95 past the timeout of {duration(timeout)}")
    return Verdict(name, slow <= objective, f"p95 {duration(slow)}, of {duration(objective)}")


def _goodput_health_and_recovery(trial: Trial, run: Run) -> Iterator[Verdict]:
    share = run.summary(*trial.flood).goodput / (trial.survey.capacity or 1)
    yield Verdict("goodput stays flat", share >= FLAT, f"{share:.0%} of capacity")
    if trial.health_path is None or trial.probes is None:
        yield Verdict("health answers", None, "no health path found; give --health")
    else:
        served = trial.probes.summary(*trial.flood, stream=HEALTH).served
        yield Verdict("health answers", served >= NEARLY_ALL, f"{percent(served)} of {trial.health_path}")
    served = run.summary(*trial.calm).served
    yield Verdict("recovers with no restart", served >= NEARLY_ALL, f"{percent(served)} served")
