"""Criticality decides which kind of work is refused; tenancy decides whose.

`plans` holds what the operator said of tenants. A lane's `ledger` counts what each has used of it, and `fair`
orders the lane's queue by that. `quotas` keeps a `bucket` for each tenant and resource. `accounting` joins
them to the permits that come and go.
"""
