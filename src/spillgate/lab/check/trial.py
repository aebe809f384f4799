"""Runs the whole check.

It finds the service's capacity, and then offers half of that for one step, twice that for six steps, and half
again for three. Health probes run beside the load until the overload ends.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from spillgate.lab.check.survey import Survey, survey, unloaded
from spillgate.lab.load import Progress, run_load
from spillgate.lab.plan import LoadError, Step, Stream
from spillgate.lab.records import Run

OVERLOAD, CALM = 2.0, 0.5  # times capacity
HEALTH_PATHS = ("/healthz", "/health", "/livez", "/ping")
HEALTH_RATE = 5.0
HEALTH = ""  # the name of the probes' stream, which no request of a mix can have


@dataclass(frozen=True, slots=True)
class Trial:
    survey: Survey
    mix: Sequence[Stream] = ()
    run: Run | None = None  # None if it could not be overloaded
    probes: Run | None = None
    health_path: str | None = None

    @property
    def flood(self) -> tuple[float, float]:
        """The start and end of the part of the overload that is judged, in seconds.

        The overload begins 2.5 steps earlier, which gives the service time to notice it.
        """
        return 3.5 * self.survey.step, 7 * self.survey.step

    @property
    def calm(self) -> tuple[float, float]:
        """The start and end of the time in which recovery is judged, from one step after the overload."""
        return 8 * self.survey.step, 10 * self.survey.step


def try_service(
    url: str,
    mix: Sequence[Stream],
    *,
    max_rate: float,
    timeout: float | None,
    health: str | None,
    verify: bool,
    on_progress: Callable[[Progress], None] | None = None,
) -> Trial:
    """`mix` has the requests to send. The rate of each one's first step is its share of the load."""

    def offer(steps: Sequence[Step], timeout: float, *others: Stream, mix: Sequence[Stream] = mix) -> Run:
        load = [
            replace(each, steps=[Step(rate * each.steps[0].rate, seconds) for rate, seconds in steps])
            for each in mix
        ]
        run = run_load(url, [*load, *others], timeout=timeout, verify=verify, on_progress=on_progress)
        if run.interrupted:
            raise KeyboardInterrupt
        return run

    def probe(path: str) -> Stream:
        return Stream(steps=[Step(1, 1)], name=HEALTH, path=path, headers=mix[0].headers, keep_alive=False)

    def served(path: str) -> float:
        rate = min(40.0, max_rate)
        return offer([Step(rate, 8 / rate)], 2.0, mix=[probe(path)]).summary().served

    if health and not served(health):
        raise LoadError(f"the health check at {health} fails with no load on the service")
    path = health or next((each for each in HEALTH_PATHS if served(each) == 1), None)
    alone = {each.name: partial(offer, mix=[replace(each, steps=[Step(1, 1)])]) for each in mix}
    shares = [each.steps[0].rate for each in mix]
    found = survey(offer, unloaded(alone, shares, max_rate, timeout), max_rate)
    if found.capacity is None:
        return Trial(found)
    if OVERLOAD * found.capacity > max_rate:
        found.obstacle = f"twice its capacity of {found.capacity:,.0f}/s is more than --max-rate allows"
        return Trial(found)
    step = found.step
    steps = [
        Step(load * found.capacity, length * step) for load, length in ((CALM, 1), (OVERLOAD, 6), (CALM, 3))
    ]
    probes = [replace(probe(path), steps=[Step(HEALTH_RATE, 7 * step)])] if path else []
    run = offer(steps, found.timeout, *probes)
    if run.lagged:
        found.obstacle = f"the tester could not keep up at {OVERLOAD * found.capacity:,.0f}/s"
        return Trial(found)
    load = replace(run, records=[each for each in run.records if each.stream != HEALTH])
    return Trial(found, mix, load, run, path)
