"""Clients that back off: `spillgate.client.httpx`, `.httpx2` and `.requests`. They only translate."""

from spillgate.client.threads import ThreadPoolExecutor

__all__ = ["ThreadPoolExecutor"]
