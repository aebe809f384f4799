"""The caller's decisions: whether to send, where, and when to try again.

`call` is one call's way through its attempts. It consults a `channel` for each destination, which holds a
retry `budget`, a `throttle`, and a `breaker` for each of its `scopes`. `places` knows what the user said
about destinations.
"""
