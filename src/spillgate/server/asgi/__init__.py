"""The adapter for ASGI apps. It imports no framework."""
