"""A lane's queue: its `order`, its `wait_policy`, `headroom` for upper tiers, and the `lottery` of jobs."""
