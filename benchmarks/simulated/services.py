"""Random services, from 1 ms to 60 s and from 1 slot to 2,000, for judging the default on many at once."""

from dataclasses import dataclass
from math import exp, log
from random import Random

from spillgate.lab.sim.scenario import Bottleneck, Change, RouteSpec, Scenario

CALM = 40  # service times before a flood
FLOOD = 300
AFTER = 80


def log_uniform(random: Random, low: float, high: float) -> float:
    return exp(random.uniform(log(low), log(high)))


@dataclass(frozen=True, slots=True)
class Service:
    bottleneck: Bottleneck
    service_time: float
    spread: float
    timeout: float
    on_timeout: str
    calm: float  # loads, as multiples of capacity
    flood: float

    @classmethod
    def draw(cls, seed: int, largest: int = 2000) -> "Service":
        random = Random(seed)
        size = round(log_uniform(random, 1, largest))
        bottleneck = random.choice(
            [
                Bottleneck(kind="pool", size=size),
                Bottleneck(kind="pool", size=size),
                Bottleneck(kind="cpu", size=size, thrash=random.uniform(0, 0.1)),
                Bottleneck(kind="batch", size=size, slowdown=random.uniform(1.2, 3)),
            ]
        )
        service_time = log_uniform(random, 0.001, 60)
        return cls(
            bottleneck,
            service_time,
            spread=log_uniform(random, 0.1, 3),
            timeout=service_time * log_uniform(random, 5, 50),
            on_timeout=random.choice(["hang_up", "hang_up", "cancel", "unseen"]),
            calm=random.uniform(0.2, 0.7),
            flood=log_uniform(random, 1.05, 10),
        )

    @property
    def capacity(self) -> float:
        """Requests per second."""
        batched = self.bottleneck.kind == "batch" and self.bottleneck.size > 1
        return self.bottleneck.size / self.service_time / (self.bottleneck.slowdown if batched else 1)

    def scenario(self, *steps: tuple[float, float], measure_from: float = 0) -> Scenario:
        """Each step is a load and a length. Lengths and `measure_from` are in service times."""
        changes, at = [], 0.0
        for load, length in steps:
            changes.append(Change(at=at, route="work", rate=load * self.capacity))
            at += length * self.service_time
        keys = {key: getattr(self, key) for key in ("service_time", "spread", "timeout", "on_timeout")}
        return Scenario(
            duration=at,
            measure_from=measure_from * self.service_time,
            bottlenecks={"core": self.bottleneck},
            routes=[RouteSpec(name="work", bottleneck="core", rate=0, **keys)],
            changes=changes,
        )
