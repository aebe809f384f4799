"""The learned limit. It refuses nothing without evidence, and gets evidence by experiment.

- `watch` times each route against its own baseline, and suspects it when it slows down.
- `dip` is the experiment: lower the concurrency, and see whether latency comes back.
- `hold` keeps a proven bottleneck just past its knee.
- `bottleneck` takes a set of routes through dips and holds under one shared limit.
- `learner` decides which routes share a bottleneck.
"""
