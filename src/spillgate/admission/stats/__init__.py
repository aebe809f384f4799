"""What operators need to see. None of it is kept until something asks to observe the gate.

`recorder` hears of every decision and keeps the counters. `demand` works out demand over capacity, `returns`
notices callers that come back early, and `usage` tracks the busiest tenants.
"""
