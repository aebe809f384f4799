"""The learned limit. It refuses nothing without evidence, and gets evidence by experiment.

A route's way through it:

1. `watch` times the route against its own `baseline`, while a `ramp` keeps it from piling up work.
2. When it slows down, `learner` puts it in a `bottleneck`, with the routes that `grouping` says belong there.
3. The bottleneck runs a `dip`: it lowers the concurrency to see whether latency follows. If not, it ends.
4. If so, a `hold` keeps the limit a little past the knee, and a `lift` now and then tries a higher one.

`cohort`, `round`, `flood`, `mix` and `estimate` are the instruments that these measure with.
"""
