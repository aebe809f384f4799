"""Keeps the state of each simulated request whose caller may retry, from one attempt to the next."""

from dataclasses import dataclass
from random import Random

from spillgate.lab.behaviour import Behaviour, Callers, Course
from spillgate.lab.sim.result import SERVED
from spillgate.lab.sim.scenario import Scenario
from spillgate.terms import Heard, Reason, Refusal, Reply


@dataclass(slots=True)
class Retrying:
    course: Course
    stream: int
    sent: float  # when the request arrived, before any retry
    work: float


class Retries:
    def __init__(self, scenario: Scenario, seed: int) -> None:
        self.open: dict[int, Retrying] = {}
        self._routes = scenario.routes
        chance = Random(f"callers {seed}").random
        self.callers = [
            None if route.behaviour is Behaviour.ONCE else Callers(route.behaviour, True, chance)
            for route in scenario.routes
        ]

    def begin(self, index: int, stream: int, sent: float, work: float, now: float) -> None:
        route, callers = self._routes[stream], self.callers[stream]
        assert callers is not None
        course = callers.begin(route.criticality, sent + route.timeout, now)
        self.open[index] = Retrying(course, stream, sent, work)

    def refused(self, index: int, refusal: Refusal, now: float) -> bool:
        """Tell the caller that its attempt was refused. Return True if it may try again."""
        heard = Heard.NOTHING if refusal.reason is Reason.EXPIRED else Heard.REFUSED
        reply = Reply(heard, heard is Heard.REFUSED, True, refusal.retry_after, refusal.reason)
        if self.open[index].course.heard(reply, now):
            return True
        del self.open[index]
        return False

    def end(self, index: int, fate: int, now: float) -> None:
        self.open.pop(index).course.heard(Reply(Heard.ACCEPTED if fate == SERVED else Heard.FAILED), now)
