"""Server interceptors for grpcio: `AioShedInterceptor` for `grpc.aio`, and `ShedInterceptor` for threads."""

from spillgate.extras import needs

with needs("grpc"):
    from spillgate.server.grpc.aio import AioShedInterceptor
    from spillgate.server.grpc.threaded import ShedInterceptor

__all__ = ["AioShedInterceptor", "ShedInterceptor"]
