"""A call fails as it would without the interceptors."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from spillgate.client.grpc import aio_interceptors, guard_channel


def test_a_blocking_call_that_streams_its_requests_raises_the_servers_error():
    server = grpc.server(ThreadPoolExecutor(1))
    target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
    server.start()
    try:
        with guard_channel(grpc.insecure_channel(target), "test") as channel:
            upload = channel.stream_unary("/s/m")
            with pytest.raises(grpc.RpcError) as raised:
                upload(iter([b""]), timeout=10)
    finally:
        server.stop(None)

    assert raised.value.code() == grpc.StatusCode.UNIMPLEMENTED


def test_a_call_with_illegal_metadata_raises_and_does_not_hang():
    async def call():
        server = grpc.aio.server()
        target = f"127.0.0.1:{server.add_insecure_port('127.0.0.1:0')}"
        await server.start()
        try:
            async with grpc.aio.insecure_channel(target, interceptors=aio_interceptors("test")) as channel:
                await asyncio.wait_for(channel.unary_unary("/s/m")(b"", metadata=[("Upper-Case", "1")]), 10)
        finally:
            await server.stop(None)

    with pytest.raises(Exception, match=r"execute_batch|INVALID_METADATA"):
        asyncio.run(call())
