"""Stores through which the processes of a fleet share their tenants' quotas."""
