"""A busy event loop hides a queue. `pacing` says when requests may start, and `parking` holds them."""
