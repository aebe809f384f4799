"""Guards an MCP server's streamable HTTP app: `app = ShedMiddleware(server.streamable_http_app())`."""

from spillgate.server.mcp.middleware import ShedMiddleware

__all__ = ["ShedMiddleware"]
