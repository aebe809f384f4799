"""The learned limit.

`timing` measures requests, and `route_stats` judges each route's against its own baseline. `learner` puts the
routes that are late into a `group`, which takes readings for its `controller`. That decides the limit, with
what `dips` finds of the baseline. `in_force` is what a lane sees of the result, under any `ceiling` that a
shared upstream has set.
"""
