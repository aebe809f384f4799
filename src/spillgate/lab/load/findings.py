"""What a load test of one stream found, by step and by tier.

Findings go into reports, so they leave out what may be secret: the values of headers, the body, and the URL's
credentials and query.
"""

from collections.abc import Iterator
from dataclasses import asdict, dataclass
from typing import Any

from spillgate.lab.load.target import Target
from spillgate.lab.plan import Stream
from spillgate.lab.records import Run, Summary
from spillgate.lab.report.page import Table
from spillgate.lab.report.tables import summary_table


@dataclass(frozen=True, slots=True)
class StepResult:
    rate: float
    start: float
    summary: Summary
    tiers: dict[str, Summary]


@dataclass(frozen=True, slots=True)
class Findings:
    settings: dict[str, Any]
    steps: list[StepResult]
    tiers: dict[str, Summary]
    total: Summary
    run: Run

    @classmethod
    def of(cls, run: Run, url: str, stream: Stream, *, timeout: float, seed: int) -> "Findings":
        tiers = run.tiers()

        def by_tier(start: float, end: float) -> dict[str, Summary]:
            return {tier.label: run.summary(start, end, tier=tier) for tier in tiers}

        settings = {
            "url": str(Target.parse(url)),
            "method": stream.method,
            "header_names": [name for name, _ in stream.headers],
            "body_bytes": len(stream.body),
            "behaviour": stream.behaviour.value,
            "keep_alive": stream.keep_alive,
            "connections": stream.connections,
            "timeout": timeout,
            "seed": seed,
        }
        steps = [
            StepResult(rate, start, run.summary(start, end), by_tier(start, end))
            for rate, start, end in stream.windows()
            if start < run.seconds
        ]
        return cls(settings, steps, by_tier(0, run.seconds), run.summary(), run)

    def tables(self) -> Iterator[Table]:
        rows = [(f"{step.rate:,g}/s", step.summary) for step in self.steps]
        if len(rows) > 1:
            rows.append(("all", self.total))
        yield summary_table("By step", "step", rows, "p50 and p99 are of served requests alone.")
        if self.tiers:
            yield summary_table("By tier", "tier", self.tiers.items())
        if self.run.errors:
            causes = [(cause, f"{count:,}") for cause, count in self.run.errors.items()]
            yield Table("Errors", ("cause", "requests"), causes)

    def as_json(self) -> dict[str, Any]:
        return {
            "settings": self.settings,
            "total": asdict(self.total),
            "steps": [asdict(step) for step in self.steps],
            "tiers": {tier: asdict(summary) for tier, summary in self.tiers.items()},
            "errors": dict(self.run.errors),
            "warnings": list(self.run.warnings),
            "interrupted": self.run.interrupted,
        }
