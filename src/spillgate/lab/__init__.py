"""Tools for measuring a service: the load generator, the demo and their reports."""

from spillgate.extras import needs

with needs("cli"):
    import httptools  # noqa: F401
    import numpy  # noqa: F401
