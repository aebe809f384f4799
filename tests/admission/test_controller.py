"""The controller's transitions, on readings that are made by hand."""

from spillgate.admission.limit.controller import Controller, State
from spillgate.admission.limit.readings import Reading, Sight, Usual
from spillgate.admission.limit.timing import Measure

USUAL = Usual(service_time=1.0, spread=0.2, weight=200, age=1000, loss=0.0, busy=6.0)


def reading(now, in_flight=40, slowdown=None, **signs):
    cohort = Measure() if slowdown is None else Measure(slowdown, True, slowdown, True, count=30, served=30)
    return Reading(now, now, USUAL, cohort, in_flight, busy=10.0, last_start=now, last_end=now, **signs)


def states(*readings):
    controller = Controller(enforcing=True)
    return [controller.review(each).state for each in readings]


def test_a_surge_in_which_all_are_late_gets_a_limit_past_the_knee():
    step = Controller(enforcing=True).review(reading(0, all_late=True, surged=True))

    assert (step.state, step.limit) == (State.HOLD, 16) and "demand rose" in step.reason


def test_a_queue_that_is_seen_directly_needs_no_other_sign():
    step = Controller(enforcing=True).review(reading(0, in_flight=50, late=False, sight=Sight(30, True)))

    assert (step.state, step.limit) == (State.SEEN, 30)


def test_a_backlog_that_levels_off_is_a_slower_service():
    controller = Controller(enforcing=True)

    steps = [controller.review(reading(now, slowdown=4.0)) for now in range(0, 60, 5)]

    assert steps[-1].state is State.OPEN and all(step.limit is None for step in steps)
    assert controller.unloaded == 4


def test_a_backlog_that_keeps_growing_is_a_bottleneck():
    growing = [
        reading(now, in_flight=10 * now, slowdown=now, demand_rose=True, served=now) for now in (3, 4, 5, 9)
    ]

    assert states(*growing) == [State.WATCH, State.WATCH, State.WATCH, State.HOLD]


def test_a_limit_is_let_go_when_fresh_requests_pass_the_slow_ones():
    assert states(reading(0, all_late=True), reading(1, overtaken=True)) == [State.HOLD, State.WATCH]


def test_a_limit_ends_after_a_calm():
    calm = [reading(now, in_flight=3, slowdown=1.0) for now in range(1, 30)]

    assert State.OPEN in states(reading(0, all_late=True), *calm)[16:]


def test_processes_that_began_to_hold_at_different_times_dip_together():
    def dips(began):
        controller, found = Controller(enforcing=True), []
        controller.review(reading(began, all_late=True))
        for tick in range(began * 4 + 1, 4000):
            before = controller.decision.state
            dipped = before is State.DIP and tick / 4 > found[-1] + 2
            now = reading(tick / 4, 8 if before is State.DIP else 15, 1.0 if dipped else 1.5, pressed=True)
            if before is State.DIP and not dipped:
                now.cohort = Measure()
            if controller.review(now).state is State.DIP and before is not State.DIP:
                found.append(tick / 4)
        return [each for each in found if each > 300]

    assert dips(3) == dips(41) != []
