"""Counts by fixed bounds, in the form that both Prometheus and OpenTelemetry export."""

from bisect import bisect_left

# In seconds.
BOUNDS = (0.001, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 0.75, 1, 1.5, 2, 3, 5, 10, 20, 30, 60, 120, 300)


class Histogram:
    def __init__(self) -> None:
        self.counts = [0] * (len(BOUNDS) + 1)
        self.total = 0.0

    def add(self, seconds: float) -> None:
        self.counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += seconds

    def add_all(self, times: list[float]) -> None:
        counts = self.counts
        for seconds in times:
            counts[bisect_left(BOUNDS, seconds)] += 1
        self.total += sum(times)

    def absorb(self, other: "Histogram") -> None:
        self.counts = [mine + theirs for mine, theirs in zip(self.counts, other.counts, strict=True)]
        self.total += other.total
