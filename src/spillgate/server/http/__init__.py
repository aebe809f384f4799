"""What the ASGI and WSGI adapters share. A request is seen here as an ASGI scope."""
