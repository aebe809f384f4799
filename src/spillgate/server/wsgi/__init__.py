"""The adapter for WSGI apps, such as Flask and Django.

On gunicorn, use it with `spillgate.server.gunicorn`.
"""

from spillgate.server.wsgi.middleware import ShedMiddleware

__all__ = ["ShedMiddleware"]
