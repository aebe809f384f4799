"""The learned limit.

`timing` measures requests, and `route_stats` judges each route's against its own baseline, which
begins in `first_baseline`. `route_watch`
hears of a route's requests. `learner` puts the routes that are late into a `group`, by the rules of
`membership`. The group takes readings for its `controller`, which decides the limit with what `dips` finds
of the baseline.

Direct evidence of a queue comes from a look, which `sight` judges and `seeing` acts on, or from a stream's
`first_pieces`.

`in_force` is what a lane sees of the result, under any `ceiling` that a shared upstream has set.

docs/how-it-decides.md defines knee, baseline, look, dip, ramp and pass. These modules also use:

- slowdown: a latency divided by its baseline. 150 ms on a baseline of 50 ms is a slowdown of 3.
- cohort: a sample of requests that began in one window of time, and are measured together.
- quick end: the slowdown that the quickest fifth of a cohort beat. A queue raises even that.
- a latency, as a unit of time: the usual service time multiplied by the present slowdown.
- pile: the requests that were already in flight when a limit began.
- mark: a snapshot of a route's counts and rates.
- prompt: served about as quickly as usual, but not so quickly as to be a cache hit.
- stuck: running for so long, while later requests are served, that it no longer counts against a limit.
- review: one periodic update of a route or a group.
"""
