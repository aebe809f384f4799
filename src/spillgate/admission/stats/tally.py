"""Counts of the gate's decisions, and of *spells*: runs of refusals with no long pause between them."""

from collections import Counter, deque
from math import inf

from spillgate.admission.events import Explanation, Ranking, SheddingContinues, SheddingStopped
from spillgate.admission.lane import Lane
from spillgate.admission.request import Request
from spillgate.terms import Criticality, Reason

_EXPIRED, _DRAINING, _STALE, _OVERLOAD = Reason.EXPIRED, Reason.DRAINING, Reason.STALE, Reason.OVERLOAD
JUST_NOW = 0.25  # seconds
QUIET = 5.0  # seconds without a refusal that end a spell (30 service times, if longer)
QUIET_SERVICE_TIMES = 30
SUMMARY = 30.0  # seconds between summaries of a spell
NAMED = 3  # names in a ranking
MOST_EXPLAINED = 10_000  # explanations that are kept


class Tally:
    def __init__(self, shadow: bool) -> None:
        self.shadow = shadow
        self.admitted = [0] * len(Criticality)
        self.refused = [dict.fromkeys(Reason, 0) for _ in Criticality]
        self.would_refuse = [dict.fromkeys(Reason, 0) for _ in Criticality]
        self.delayed = 0  # admitted, but only after a wait
        self.parked = 0  # held back for a busy event loop, and then let go
        self.abandoned = 0  # waiters whose callers left
        self._rate, self._counted, self._counted_at = 0.0, 0, -inf
        self.spell_began = 0.0
        self._last_refusal = -inf
        self.spell_ends = self.summary_due = inf  # finite during a spell
        self._spell_refused = self._summarised = 0
        self._causes: dict[Reason, float] = {}  # of this spell, each with when it is taken to have ended
        self.explained: deque[Explanation] = deque(maxlen=MOST_EXPLAINED)
        self._alike: dict[object, Explanation] = {}  # those that further refusals may share
        self._alike_until = -inf

    def rate(self, now: float) -> float:
        """The requests that have been admitted in a second, lately."""
        if (elapsed := now - self._counted_at) > JUST_NOW:
            admitted = sum(self.admitted)
            self._rate, self._counted, self._counted_at = (admitted - self._counted) / elapsed, admitted, now
        return self._rate

    def refuse(
        self, request: Request, lane: Lane, reason: Reason, luck: float, now: float
    ) -> tuple[Explanation, bool]:
        """Count a refusal, and say whether its cause is news. `luck`, from 0 to 1, makes a new id."""
        pretends, tier = self.shadow and reason is not _DRAINING, request.criticality
        (self.would_refuse if pretends else self.refused)[tier][reason] += 1
        if now >= self._alike_until:
            self._alike, self._alike_until = {}, now + 1
        if (found := self._alike.get(key := (reason, request.route, tier, request.tenant))) is None:
            load = lane.limit.named, lane.in_flight, lane.queue.size, lane.limit.bottleneck
            found = self._alike[key] = Explanation(f"{int(luck * 16**12):012x}", now, *key, lane.name, *load)
            self.explained.append(found)
        found.count += 1
        if reason is _EXPIRED:  # which is the caller's doing, and no sign of load
            return found, False
        if self.spell_ends == inf:
            self.summary_due, self._spell_refused, self._summarised = now + SUMMARY, 0, 0
            self.spell_began, self._causes = now, {}
        self._spell_refused += 1
        self._last_refusal, quiet = now, QUIET_SERVICE_TIMES * lane.waits.service_time
        is_news = now >= self._causes.get(cause := _OVERLOAD if reason is _STALE else reason, now)
        self.spell_ends = self._causes[cause] = now + (quiet if quiet > QUIET else QUIET)
        return found, is_news

    def refusing(self, now: float) -> bool:
        """Whether something was refused for load just now."""
        return now - self._last_refusal < JUST_NOW

    def summarise(self, now: float) -> SheddingContinues:
        refused, self._summarised = self._spell_refused - self._summarised, self._spell_refused
        lasted = now - self.summary_due + SUMMARY
        return SheddingContinues(refused, lasted, *self._most_refused(now + SUMMARY))

    def end_spell(self) -> SheddingStopped:
        lasted, self.spell_ends = self._last_refusal - self.spell_began, inf
        return SheddingStopped(self._spell_refused, lasted, *self._most_refused(inf))

    def _most_refused(self, next_due: float) -> tuple[Ranking, Ranking]:
        """Since the last summary, as far as the explanations go back."""
        routes: Counter[str] = Counter()
        tenants: Counter[str] = Counter()
        for each in self.explained:
            if each.at + SUMMARY >= self.summary_due and each.reason is not _EXPIRED:
                routes[each.route] += each.count
                if each.tenant is not None:
                    tenants[each.tenant] += each.count
        self.summary_due, self._alike_until = next_due, -inf
        return tuple(routes.most_common(NAMED)), tuple(tenants.most_common(NAMED))
