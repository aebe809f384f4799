"""The learned limit.

`timing` measures requests, and `route_stats` judges each route's against its own baseline. `route_watch`
hears of a route's requests. `learner` puts the routes that are late into a `group`, by the rules of
`membership`. The group takes readings for its `controller`, which decides the limit with what `dips` finds
of the baseline.

Direct evidence of a queue comes from a look, which `sight` judges and `seeing` acts on, or from a stream's
`first_pieces`.

`in_force` is what a lane sees of the result, under any `ceiling` that a shared upstream has set.
"""
