"""The caller's decisions: whether to send, where, and when to try again.

`call` takes one call through its attempts. It consults a `channel`: the record of one destination, for one
tier, tenant and kind of call. A channel holds a retry `budget`, a `throttle`, and a `breaker` for each of its
`scopes`, which are groups of paths. `destinations` holds what the user said about destinations, and `balance`
orders the proxy's upstreams.
"""
