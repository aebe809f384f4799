"""What is known of one destination, for one tier and tenant. The table of them is bounded."""

from collections import OrderedDict
from collections.abc import Hashable
from math import inf
from typing import NamedTuple

from spillgate.backoff.breaker import Breaker
from spillgate.backoff.budget import RATIO, RESERVE, Earnings, Reserve
from spillgate.backoff.throttle import Throttle
from spillgate.terms import Criticality, Heard, Reply

MAX_CHANNELS = 4096  # the one used longest ago is forgotten
WELL = 0.9  # of recent attempts accepted
SMOOTHING = 1 / 16
FAIR_TIME = 0.25  # seconds
MEMORY = 60.0  # seconds
QUIET = 10.0  # seconds without a refusal that end an overload
BURST = 0.5  # seconds: calls that begin this soon after an overload's first refusal belong to its burst
LATECOMERS = 20  # refused calls that began after the burst, and show that the overload is here to stay


class Key(NamedTuple):
    destination: str
    tier: Criticality
    tenant: Hashable
    kind: str  # reads and writes often have separate fates


class Channel:
    def __init__(self, reserve: Reserve, now: float) -> None:
        self.throttle = Throttle(now)
        self.breaker = Breaker()
        self.earnings = Earnings(now)
        self.reserve = reserve
        self.in_flight = 0
        self.last_refusal: Reply | None = None  # a local refusal takes after it
        self.last_accept = -inf
        self._accepting = 1.0
        self._retries_fail = False
        self._refused_at = self._troubled_at = self._burst_ends = -inf
        self._slowest = 0.0
        self._latecomers = 0

    def sent(self, first: bool, now: float) -> None:
        self.in_flight += 1
        self.throttle.sent(now)
        self.breaker.sent(now)
        if first:
            self.earnings.add(RATIO, now)

    def note_latency(self, seconds: float) -> None:
        self._slowest = max(seconds, self._slowest * (1 - SMOOTHING))

    def is_hasty(self, waited: float) -> bool:
        """Whether a deadline left an attempt too little time for its failure to be the destination's."""
        return waited < max(FAIR_TIME, 2 * self._slowest)

    def troubled(self, now: float) -> bool:
        """Retries can make no storm at a destination that accepts everything."""
        return now - self._troubled_at < MEMORY

    def budget(self, now: float) -> float:
        self.earnings.add(0, now)
        return self.earnings.tokens + self.reserve.left(now)

    def pay(self, now: float) -> bool:
        """For a retry. One whose retries do not help leaves half of the reserve to the others."""
        return self.earnings.spend(now) or self.reserve.spend(now, self._retries_fail * RESERVE / 2)

    def hear(self, reply: Reply, epoch: int, first: bool, began: float, now: float, chance: float) -> None:
        """`began` is when the call did, and `first` says that this was its first attempt here."""
        heard = reply.heard
        if heard is Heard.NOTHING:
            self.breaker.abandoned(epoch, now)
            return
        accepted = heard is Heard.ACCEPTED
        self._accepting += (accepted - self._accepting) * SMOOTHING
        if not accepted:
            self._troubled_at = now
        if not first:
            self._retries_fail = not accepted
        if accepted:
            self.last_accept = now
            self.throttle.accepted()
            self.breaker.answered(epoch)
            if not first and self._accepting > WELL:  # it added to no overload, so it is free
                self.earnings.add(1, now)
        elif heard is Heard.REFUSED:
            self.last_refusal = reply
            self.throttle.refused(self._accepting)
            self.breaker.answered(epoch)
            if now - self._refused_at > QUIET:
                self._burst_ends, self._latecomers = now + BURST, 0
            self._refused_at = now
            self._latecomers += first and began > self._burst_ends
        else:
            self.breaker.failed(epoch, first, now, chance)

    def in_burst(self, began: float) -> bool:
        """Whether a call is part of a crowd that came at once, with no flood behind it."""
        return began <= self._burst_ends and self._latecomers < LATECOMERS


class Channels:
    def __init__(self) -> None:
        self.table: OrderedDict[Key, Channel] = OrderedDict()
        self._reserves: OrderedDict[tuple[str, Criticality], Reserve] = OrderedDict()

    def find(self, key: Key, now: float) -> Channel:
        if (channel := self.table.get(key)) is not None:
            self.table.move_to_end(key)
            return channel
        reserve = self._reserves.setdefault(key[:2], Reserve(now))
        self._reserves.move_to_end(key[:2])
        channel = self.table[key] = Channel(reserve, now)
        for table in (self.table, self._reserves):
            if len(table) > MAX_CHANNELS:
                table.popitem(last=False)
        return channel
