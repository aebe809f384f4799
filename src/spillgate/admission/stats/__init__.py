"""What operators need to see. Only `tally` is kept before something asks to observe the gate.

`recorder` hears of every decision and keeps the counters. `demand` works out demand over capacity,
`early_retries` notices callers that come back early, and `usage` tracks the busiest tenants.
"""
