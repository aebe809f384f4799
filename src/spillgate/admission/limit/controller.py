"""The states of routes that are late, and the law of their limit. Nothing else decides a learned limit.

    WATCH  no limit                  --> OPEN   on time again, or slower but level
                                     --> TRIAL  there are signs of a queue
    TRIAL  a limit, whose backlog    --> HOLD   the limit is seen to work; at once, if the signs are sure
           is not shed for its size
    HOLD   a limit, and refusals     --> OPEN   demand stays below any limit, or most pass a seen queue by
                                     --> WATCH  fresh requests pass the slow ones; or, once, it only does harm
    DIP    a far lower limit         <-> TRIAL or HOLD, at instants that all processes share

The law is TCP Vegas's: the gain, times throughput, times the baseline. 200 requests a second at a baseline of
50 ms are a knee of 10, and a limit of 1.5 * 10 + 0.7. Each of many processes on one bottleneck applies it to
its own throughput, and their limits add up to the gain times the shared knee.

With a baseline that is far too low the law would cut for ever, as each cut lowers throughput. So the knee has
a *floor*, which falls only at dips, and most when a dip has shown that a cut brings relief.
"""

from enum import Enum
from math import inf, sqrt
from typing import NamedTuple

from spillgate.admission.events import Inputs
from spillgate.admission.limit.baseline import LEAP
from spillgate.admission.limit.dip import DEPTH, FEWEST, SELDOM, Dip
from spillgate.admission.limit.measure import LATE, MARGIN, SLIGHT
from spillgate.admission.limit.onset import MOST_LOSS, PLAIN, Onset
from spillgate.admission.limit.reading import Reading
from spillgate.admission.request import FEW

GAIN = 1.5  # the limit over the knee, and so the latency over the baseline
SPARE = 0.7  # slots on top, which pull the shares of several processes towards each other
BELOW = 0.75  # safely below a knee: where the floor lies, and what a dip aims at
FIRST_CUT = 6  # the first floor is at most one in this many of those in flight, or else a full pool
SETTLED = 12  # latencies after which a level latency is the baseline, and a limit with room to spare ends

State = Enum("State", "OPEN WATCH TRIAL HOLD DIP")


class Decision(NamedTuple):
    state: State
    reason: str
    slower: float = 1.0  # the work is shown to take this many times its baseline with no queue


class Controller:
    def __init__(self, wall: float, enforcing: bool) -> None:
        """If `enforcing` is false, the limit holds no request back, so it can be neither tried nor dipped."""
        self.state = State.WATCH
        self.limit: int | None = None
        self.law = 0.0  # what the law gives: the limit outside a dip, before it is rounded
        self.inputs = Inputs()  # those that decided the limit
        self.onset, self.dip = Onset(), Dip(wall)
        self.slowdown = LATE  # of the latest cohorts
        self.latency = 0.0  # seconds for which the work in the slots stays there
        self.pause = 0.0  # the most seconds for which no request may begin
        self.knee, self.wasted, self._target = 0.0, 0.0, GAIN  # the last is the slowdown that the law aims at
        self.proven = not enforcing  # the limit has been seen to work
        self._enforcing = enforcing
        self.in_sight = False  # the knee is counted, and not inferred
        self._may_let_go = self._may_adopt = True  # each is a guess that the work is slower, allowed once
        self._began = self._last_full = inf  # when the limit began, and when it was last reached
        self._floor = self._best = 0.0  # the best is the most slots that are known to have been busy
        self._loss = 0.0  # the share of admitted requests that failed lately

    def review(self, reading: Reading) -> Decision:
        """Take one step, and set `limit` for it."""
        is_clear = reading.now > self.dip.ends + self.latency  # the last dip explains no backlog any more
        self._follow_latency(reading, is_clear)
        self.onset.observe(reading, self.slowdown, self._began)
        if self.state is State.WATCH:
            decision = self._watch(reading)
        else:
            decision = self._ending(reading, is_clear) or self._dearer_work(reading) or self._hold(reading)
        if decision.state in (State.OPEN, State.WATCH):
            self.limit, self._began = None, inf
        else:
            self._set_limit(reading, decision.state)
        self.state = decision.state
        return decision

    def _follow_latency(self, reading: Reading, is_clear: bool) -> None:
        cohort, time = reading.cohort, reading.service_time
        if cohort.size and not reading.stalled and (cohort.complete or cohort.slowdown > self.slowdown):
            self.slowdown = sqrt(self.slowdown * cohort.slowdown)
        if self.limit is not None and reading.busy and is_clear:  # Little's law is quicker
            self.slowdown = min(self.slowdown, MARGIN * (reading.in_flight + 1) / reading.busy)
        self.latency = time + reading.mean_time * max(0.0, self.slowdown - 1)
        # Only fresh work can show that the slow ones block nothing, so some is let in even at the limit.
        self.pause = max(2 * time * max(1.0, min(reading.pace, self.slowdown)), self.latency / FEW)

    def _watch(self, reading: Reading) -> Decision:
        if reading.counted is not None:
            return self._limited(reading, "the queue is in sight")
        if not reading.late and (self._may_let_go or self.slowdown < LATE):  # else the proof would be lost
            return Decision(State.OPEN, "requests are on time again")
        if sign := self.onset.sign_of_a_queue(reading, GAIN):
            return self._limited(reading, sign)
        if self.onset.level_for(reading) > SETTLED * self.latency:
            return Decision(State.OPEN, "it is slower, but its backlog is level", self.slowdown)
        return Decision(State.WATCH, "nearly all requests are late")

    def _limited(self, reading: Reading, reason: str) -> Decision:
        self.proven |= self.onset.rose or (reading.counted is not None and reading.served > 0)
        return Decision(State.HOLD if self.proven else State.TRIAL, reason)

    def _ending(self, reading: Reading, is_clear: bool) -> Decision | None:
        now = reading.now
        if (reading.shedding or reading.in_flight + reading.queued > self.law + 1) and is_clear:
            self._last_full = now
        # While latency is high, spare room ends no limit: others may fill the queue, and need us to dip too.
        if now - self._last_full > SETTLED * self.latency and (self.slowdown < MARGIN or self.in_sight):
            return Decision(State.OPEN, "demand has stayed below the limit")
        if reading.stalled and now >= self.dip.ends:  # nothing can be learned until it is back
            return self._limited(reading, "nothing is being served")
        if 2 * reading.passed > max(reading.served, FEW) and not (self.in_sight or reading.late):
            self.onset, self.proven = Onset(), not self._enforcing
            return Decision(State.WATCH, "fresh requests pass the slow ones")
        return Decision(State.OPEN, "most pass that queue by") if reading.line.passed_by > 1 / 2 else None

    def _dearer_work(self, reading: Reading) -> Decision | None:
        """No request waited for longer than the quickest took. So if that was prompt, the rest is work."""
        cohort = reading.cohort
        work = cohort.slowdown - cohort.quickest if cohort.complete and cohort.quickest < 1 else 0.0
        is_plain = work > SLIGHT if reading.young else reading.late and work > PLAIN
        self._best = max(self._best, reading.busy) if reading.young else reading.usual_busy
        starves = work > GAIN and 2 * reading.busy < self._best
        is_uneven = reading.young or (LEAP * reading.pace < cohort.slowdown and not self.onset.rose)
        if is_uneven and (starves or (is_plain and self._may_adopt)):
            self._may_adopt, self.slowdown = False, 1.0
            return Decision(self.state, "some requests are prompt, so the others are dearer", work)
        return None

    def _hold(self, reading: Reading) -> Decision:
        """Learn from what the limit has done, and go on with it or dip."""
        cohort, onset, unrelieved = reading.cohort, self.onset, None
        if cohort.complete and cohort.began >= self._began and self._enforcing:
            self._loss += (cohort.loss - self._loss) / 2
            self._floor = max(self._floor, BELOW * self.knee)
            if cohort.size and not (onset.worked or (self.proven and (reading.shedding or not onset.rose))):
                unrelieved = onset.judge_limit(reading, self._target)
                self.proven |= onset.worked
        if (dipped := reading.dipped) is not None:
            self._may_adopt &= not reading.young
            self._floor *= DEPTH if dipped.slowdown < LEAP else BELOW
            self.proven |= dipped.slowdown < min(MARGIN, self.slowdown / LATE) or not self._may_let_go
            self._may_let_go &= dipped.slowdown > max(LEAP, self.slowdown / LATE)
            unrelieved = self.slowdown if dipped.size > FEWEST and dipped.quickest < LEAP else None
        if unrelieved and self._may_let_go and reading.is_cut and not self.in_sight:
            self.onset, self._may_let_go, self.proven = Onset(unrelieved), False, False
            return Decision(State.WATCH, "the limit has cut throughput, and not latency")
        if reading.now < self.dip.ends or self._begins_a_dip(reading):
            return Decision(State.DIP, "measuring the baseline again")
        return self._limited(reading, "the queue is in sight" if self.in_sight else "following throughput")

    def _begins_a_dip(self, reading: Reading) -> bool:
        """Begin a dip if one is due. The less sure the baseline is, the sooner and the deeper."""
        now, limit = reading.now, self.limit or 1
        in_doubt = self.slowdown > MARGIN * self._target or reading.least < 1 / 2
        due = self.dip.is_due(reading.wall, self.latency, in_doubt and not self.in_sight) and self._enforcing
        # Behind a queue in sight, a dip can only reveal a second one, whose wait is in the baseline.
        needless = self.in_sight and (reading.least == 1 or now - self._began < SELDOM * self.latency)
        is_idle = self.slowdown < MARGIN and now - self._last_full > self.latency
        is_ready = self.proven or reading.young or not self._may_let_go  # else a dip would spoil the trial
        if begins := due and is_ready and reading.in_flight <= 2 * limit + FEW and not (needless or is_idle):
            share = BELOW * reading.least / self.slowdown  # at which even the least baseline has no queue
            self.dip.begin(min(limit, reading.in_flight + 1), share, self.latency, now)
        return begins

    def _set_limit(self, reading: Reading, state: State) -> None:
        """Apply the law. The limit follows it only by steps that matter, so that each can be logged."""
        if self.limit is None:
            self._began = self._last_full = reading.now
            self._floor = max(min(reading.usual_busy, reading.in_flight / FIRST_CUT), reading.line.knee or 0)
        self.in_sight = reading.counted is not None
        self.knee = reading.busy if reading.counted is None else reading.counted
        if self.onset.rose and not self._enforcing:  # a pile may go on to waste slots that are seen to serve
            work, lasted = reading.served * reading.mean_time, reading.lasted
            self._floor = max(self._floor, work * (1 - 1 / sqrt(reading.served + 1)) / lasted)
            self.wasted = max(0.0, self._floor * lasted - work)
        self._floor = min(self._floor, self.knee if self.in_sight else inf)  # a counted knee needs none
        self._target = GAIN + SPARE / max(self.knee, 2)
        felt = reading.line.first_piece * self.in_sight  # users feel every wait before the first piece
        room = max(-1 / 2, 1 - 2 * self._loss / MOST_LOSS)  # as work fails, the gain falls to 1 and below
        gain = 1 + (GAIN - 1) * min(room, felt / reading.service_time or 1.0)
        wanted = self.law = gain * max(self.knee, self._floor) + SPARE * max(0.0, room)
        if state is State.DIP:
            way_back = self.law / GAIN * min(1, 2 * reading.least)
            wanted = max(self.dip.limit, way_back * (reading.now >= self.dip.until))
        least_step = max(SPARE, (gain - 1) * self.knee / FEW)
        if state is not self.state or abs(wanted - (self.limit or 0)) > least_step:
            self.limit = max(1, round(wanted))
            rates = reading.busy / reading.mean_time, reading.mean_time, reading.mean_time * self.slowdown
            self.inputs = Inputs(reading.in_flight, reading.queued, *rates, self.knee, gain, self._floor)
