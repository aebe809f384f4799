"""Tools for measuring a service: the load generator, the demo and their reports."""
