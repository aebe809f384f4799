"""A refusal over gRPC, with the `google.rpc` details that A2A's errors carry."""

from collections.abc import Callable
from typing import Any, NoReturn

import grpc
from google.protobuf.json_format import ParseDict
from google.rpc import error_details_pb2, status_pb2  # noqa: F401 (it registers the details' types)

from spillgate.admission.lane import Permit
from spillgate.admission.request import Request
from spillgate.runtime.driver import Driver
from spillgate.server.a2a.bindings import Binding
from spillgate.server.grpc.calls import load_trailers
from spillgate.terms import Refusal
from spillgate.wire.a2a import error_details
from spillgate.wire.claims import Claims
from spillgate.wire.grpc import read_metadata, refusal_trailers, status_name
from spillgate.wire.refusals import DETAILS


class GrpcBinding(Binding):
    """The server cancels the call's task when its caller leaves, which also ends a wait in the queue."""

    def __init__(self, context: Any) -> None:
        self._context = context
        self._load: tuple[tuple[str, str], ...] = ()

    def claims(self) -> Claims | None:
        return read_metadata(self._context.invocation_metadata(), self._context.time_remaining())

    async def admit(self, driver: Driver, request: Request, paced: bool) -> Permit | Refusal | None:
        if load := load_trailers(driver):
            self._load = load
            self._context.set_trailing_metadata(load)
        return await super().admit(driver, request, paced)

    def on_hang_up(self, callback: Callable[[], None]) -> None:
        self._context.add_done_callback(lambda context: callback() if context.cancelled() else None)

    async def refuse(self, refusal: Refusal, attempt_id: bytes | None, context: Any) -> NoReturn:
        code, message = grpc.StatusCode[status_name(refusal)], DETAILS[refusal.reason]
        fields = {"code": code.value[0], "message": message, "details": error_details(refusal)}
        status = ParseDict(fields, status_pb2.Status()).SerializeToString()
        own = refusal_trailers(refusal, attempt_id, self._context.time_remaining())
        trailers = *own, ("grpc-status-details-bin", status), *self._load
        await self._context.abort(code, message, trailers)
        raise AssertionError("abort() raises")
