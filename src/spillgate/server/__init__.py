"""Adapters that put a shedder in front of a server. They translate; the core decides."""
