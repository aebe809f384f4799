"""The caller's decisions: whether to send, where, and when to try again.

`call` is one call's way through its attempts. It consults a `channel` for each destination, which holds a
`throttle`, a `breaker` and a retry `budget`. `places` knows what the user said about destinations.
"""
