"""Counts of the gate's decisions, and the spells of shedding that they fall into."""

from math import inf

from spillgate.admission.events import SheddingStopped
from spillgate.terms import Criticality, Reason

_EXPIRED = Reason.EXPIRED
JUST_NOW = 0.25  # seconds
QUIET = 5.0  # seconds without a refusal that end a spell


class Tally:
    def __init__(self) -> None:
        self.admitted = [0] * len(Criticality)
        self.refused = [dict.fromkeys(Reason, 0) for _ in Criticality]
        self.spell_began = 0.0
        self.spell_ends = inf  # finite during a spell
        self._spell_refused = 0

    def refuse(self, tier: Criticality, reason: Reason, now: float) -> bool:
        """Count a refusal; true when it begins a spell."""
        self.refused[tier][reason] += 1
        if reason is _EXPIRED:  # the caller's doing, and no sign of load
            return False
        begins = self.spell_ends == inf
        if begins:
            self.spell_began = now
            self._spell_refused = 0
        self._spell_refused += 1
        self.spell_ends = now + QUIET
        return begins

    def refusing(self, now: float) -> bool:
        """Whether something was refused for load just now."""
        return now - JUST_NOW < self.spell_ends - QUIET < inf

    def end_spell(self) -> SheddingStopped:
        lasted = self.spell_ends - QUIET - self.spell_began
        self.spell_ends = inf
        return SheddingStopped(self._spell_refused, lasted)
