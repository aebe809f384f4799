"""How long a kind of work takes when nothing delays it, and how sure that is.

High latency has two causes that one process cannot tell apart: the work has become slower, or other processes
are filling the queue. A baseline that guesses "slower" too readily ratchets a fleet up, as each learns the
others' queue. So once its first requests `start` it, it rises in only three ways:

- `learn`: with no limit, it creeps towards the latency of requests that met no unusual crowd.
- `adopt`: there is shown to be no queue, as latency stands level with no limit, or some requests are prompt.
- `remeasure`: a dip, which all processes share, has drained the queue.
"""

from math import copysign, exp, inf, log, sqrt

from spillgate.admission.request import FEW

SURE = 32  # requests: a baseline that rests on fewer is never held to be known
MEMORY = 200  # requests over which the recent latency is averaged, or SURE service times if that is more
CREEP = 0.1  # the speed at which a known baseline follows a rise in that average
OUTLIER = 6  # a request counts for at most this many baselines; one this many times quicker is a cache hit
DRIFT = 0.12  # the share by which a baseline may well have moved from one dip to the next
LEAP = 1.5  # a dip that reads over this many baselines is believed only if the one before it was high
LEAST = 0.3  # of a baseline that may include a queue: the least that it may truly be
UP, DOWN = 1.08, 0.76  # the steps of an estimate of the lower quartile: three up undo one down
SHORTEST = 1e-6  # seconds: a coarse clock gives 0, and baselines are divisors


class Baseline:
    def __init__(self) -> None:
        self.value = 0.0  # mean seconds; 0 until known
        self.count = 0.0  # how many requests it is worth
        self.variance = 1 / 2  # of one request's latency, as a share of the mean; at first a guess
        self.least = LEAST  # the share of `value` that it is at the least
        self.rate = self.done = 0.0  # requests that end in a second; and have ended since the last review
        self._mean = self._low = 0.0  # of the last `SURE` requests or so: the mean, and the lower quartile
        self._quartile = 1 / 2  # that quartile with no queue, as a share of `value`
        self._recent = 0.0  # of the requests that it has learned from lately
        self._highs = 0  # dips in a row that have not read low
        self.prior = inf, 0.0, 0.0, 0.0  # a remembered `value`, `count`, `variance` and `least`

    @property
    def error(self) -> float:
        """The standard error, as a share of the value."""
        return sqrt(self.variance / (self.count or 1))

    @property
    def latency(self) -> float:
        """Seconds that this work takes at present, queue and all."""
        return min(self._mean, self.value * max(1.0, self.pace))

    @property
    def wait(self) -> float:
        """Seconds that this work waits at the bottleneck at present."""
        return max(0.0, self.latency - self.value) if self.value else 0.0

    @property
    def pace(self) -> float:
        """The slowdown of the quicker requests. A queue delays those too, where long polls do not."""
        return self._low / (self._quartile * self.value or inf)

    def note(self, took: float, count: int) -> None:
        """Take in the `count`th request to be served."""
        self._mean += (took - self._mean) / (count if count < SURE else SURE)
        if took * OUTLIER > self.value:  # a cache hit passes a queue
            low = self._low or took
            self._low = max(took, low * DOWN) if took < low else min(took, low * UP)

    def start(self, mean: float, quickest: float, count: float) -> None:
        """Begin from the first requests. None of them waited for longer than the quickest took."""
        self._set(mean, count)
        self._mean = self.value
        self.least = max(LEAST, 1 - quickest / self.value)
        self._quartile = max(1 / OUTLIER, quickest / self.value)
        value, worth, variance, least = self.prior  # taken if chance explains it; a few may read very low
        if -2 * sqrt(log(1 + variance) / count + DRIFT**2) < log(value / self.value) < -log(LEAST):
            self.variance, self.least = variance, least
            self._set(value, worth)

    def _set(self, seconds: float, count: float) -> None:
        self.value = self._recent = max(seconds, SHORTEST)
        self.count = count

    def learn(self, took: float, throughput: float) -> None:
        """Take in a request that ran under no limit and met no unusual crowd."""
        value, memory = self.value, max(MEMORY, SURE * throughput * self.value)
        count = self.count = self.count + 1 if self.count < memory else memory
        took = took if took < OUTLIER * value else OUTLIER * value
        self.variance += ((took / value - 1) ** 2 - self.variance) / (count + 2)
        if count >= MEMORY and self.least < 2 * LEAST:  # a queue that has stood level for so long is short
            self.least = 2 * LEAST
        self._quartile += (self._low / value - self._quartile) / count
        recent = self._recent = self._recent + (took - self._recent) / count
        if count >= SURE and count * DRIFT**2 > self.variance:  # it is known: only a fall is followed at once
            recent = min(value + (recent - value) * CREEP / count, recent * (1 + 2 * self.error))
        self.value = recent if recent > SHORTEST else SHORTEST

    def adopt(self, slowdown: float, is_least: bool) -> None:
        """Take the present latency as the baseline, until a dip says otherwise."""
        self._set(self.value * slowdown, min(SURE, 2 * self.count) if is_least else 2 * FEW)
        self._mean = self.value
        self.least = self.least if is_least else max(LEAST, self.least / slowdown)

    def remeasure(self, slowdown: float, quickest: float, count: float) -> None:
        """Move towards the `slowdown` that a dip has found in `count` requests, by a step of Kalman's filter.

        The highest baseline in a fleet sets everybody's latency, so only a rise beyond chance counts. It may
        also come of processes that did not dip, so a leap takes two high dips, and at most doubles. But no
        queue explains more of it than the `quickest` request took. A fall counts whole, unless the baseline
        is sure to hold no queue.
        """
        noise = log(1 + self.variance + DRIFT**2) / count
        gap = log(slowdown) + noise / 2  # a few requests usually miss the long tail, and so read low
        self._highs = (self._highs + 1) * (gap > 0)
        chance = 2 * sqrt(noise / self._highs) if gap > 0 else sqrt(noise) * (self.least == 1)
        gap = max(copysign(max(0.0, abs(gap) - chance), gap), log(LEAST) + noise / 2)  # cache hits read lower
        surprise = gap**2 - (2 * sqrt(noise)) ** 2
        doubt = max(self.error**2 + DRIFT**2, surprise, (log(self.least) / 2) ** 2 if gap < 0 else 0.0)
        trust = doubt / (doubt + noise)
        factor = exp(trust * gap)
        if slowdown > LEAP:
            factor = min(factor, max(min(2, self._highs), (slowdown - quickest) * (quickest < LEAP)))
            self.least = max(LEAST, self.least / factor)
        elif factor > 1 - 2 * DRIFT:  # confirmed
            self.least = min(1.0, 2 * self.least)
        else:  # the dip may not have reached the bottom
            self.least = max(LEAST, min(self.least, factor))
        self._set(self.value * factor, (self.variance + DRIFT**2) / doubt / (1 - trust))
