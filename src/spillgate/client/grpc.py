"""Client interceptors for grpcio, with the budget, throttle, breaker and propagation of the HTTP clients.

Only a unary call that is waited for is sent again, and only when the server says that it never began.
"""

import asyncio
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from math import inf
from types import SimpleNamespace
from typing import Any, NoReturn

from spillgate.backoff.call import Attempt, CallSpec, LocalRefusal
from spillgate.backoff.destinations import Address
from spillgate.client.backoff import Backoff
from spillgate.client.caller import NOTHING, Sender, finish
from spillgate.config.checks import require
from spillgate.extras import needs
from spillgate.runtime.context import current
from spillgate.system.chance import attempt_id
from spillgate.system.tasks import in_background
from spillgate.terms import Reply
from spillgate.wire.claims import write_claims
from spillgate.wire.grpc import read_metadata, read_status, refusal_trailers, status_name
from spillgate.wire.jobs import luck_of
from spillgate.wire.refusals import DETAILS

with needs("grpc"):
    import grpc

__all__ = ["aio_interceptors", "guard_channel"]


def guard_channel(channel: grpc.Channel, name: str, *, backoff: Backoff | None = None) -> grpc.Channel:
    """`name` is the destination's, for metrics and for `Backoff(shared=...)`."""
    return grpc.intercept_channel(channel, _Blocking(name, backoff))


def aio_interceptors(name: str, *, backoff: Backoff | None = None) -> list[Any]:
    """For `grpc.aio.insecure_channel(target, interceptors=...)`, which wants one for each shape of call."""
    backoff = backoff or Backoff()
    return [kind(name, backoff) for kind in (_UnaryUnary, _UnaryStream, _StreamUnary, _StreamStream)]


class _Sender(Sender[Any]):
    """Its answers are grpcio's call objects. A call that is still under way is reported when it ends."""

    def __init__(self, owner: "_Interceptor", send: Callable[[Any], Any], details: Any, waits: bool) -> None:
        self.context = context = current()
        self._backoff = owner.backoff
        self.blocking_sleep = owner.backoff.sleep if isinstance(owner, _Blocking) else None
        self._send = send
        self._details = details
        self._waits = waits
        self._attempt_id = ""
        self._reply = NOTHING
        claims = read_metadata(details.metadata, details.timeout)
        stated = claims.criticality if claims else None
        self._tier = stated if stated is not None else context.criticality if context.stated else None
        self._job = (claims.job if claims else None) or context.job
        self.spec = spec = CallSpec(Address(owner.name), replayable=waits, tenant=context.tenant, pinned=True)
        spec.criticality = context.criticality if self._tier is None else self._tier
        spec.deadline = self._backoff.caller.clock() + (claims.time_left if claims else inf)
        spec.luck = luck_of(self._job, time.time()) if self._job else None
        spec.kind = str(details.method)
        spec.vital = spec.kind.rstrip("'").endswith("A2AService/CancelTask")

    def _details_for(self, attempt: Attempt, time_left: float) -> dict[str, Any]:
        """An attempt's timeout and metadata. Our header repeats the deadline, as gRPC rounds its own up."""
        self._attempt_id = attempt_id()
        claims = write_claims(self._tier, time_left, attempt.number, self._attempt_id, self._job)
        ours = {name for name, _ in claims}
        metadata = [*(pair for pair in self._details.metadata or () if pair[0] not in ours), *claims]
        return {"timeout": None if time_left == inf else time_left, "metadata": metadata}

    def _read(self, code: Any, trailers: Any) -> Reply:
        return read_status(code.name, trailers, self._attempt_id)

    def _hear_late(self, code: Any, trailers: Any) -> None:
        self._backoff.caller.hear_late(self.spec, self.context, self._read(code, trailers))

    async def send(self, attempt: Attempt, time_left: float) -> Any:
        kept = {
            name: getattr(self._details, name, None)
            for name in ("method", "credentials", "wait_for_ready", "compression")
        }
        call = self._send(SimpleNamespace(**kept, **self._details_for(attempt, time_left)))
        if not hasattr(call, "trailing_metadata") or (
            call.done() and not isinstance(call.exception(), grpc.RpcError | None)
        ):
            self._reply = NOTHING  # the request could not even be sent
        elif self._waits and call.done():
            self._reply = self._read(call.code(), call.trailing_metadata())
        else:
            self._listen(weakref.ref(call))
        return call

    def _listen(self, reference: Callable[[], Any]) -> None:
        """Report the call when it ends. The reference is weak, so that grpcio can cancel a dropped call."""

        def hear() -> None:
            if (call := reference()) is not None:
                self._hear_late(call.code(), call.trailing_metadata())

        # The error of a blocking call that streamed its requests is done, and lacks `add_callback`.
        if reference().done() or not reference().add_callback(hear):
            hear()

    def read(self, answer: Any) -> Reply:
        return self._reply

    def refuse(self, local: LocalRefusal) -> Any:
        return _LocalError(*_status_of(local))


class _AioSender(_Sender):
    async def send(self, attempt: Attempt, time_left: float) -> Any:
        changes = self._details_for(attempt, time_left)
        changes["metadata"] = grpc.aio.Metadata(*changes["metadata"])
        call = await self._send(self._details._replace(**changes))
        if not self._waits:
            in_background(self._hear_when_done(call))
            return call
        try:
            with suppress(grpc.RpcError):
                await call  # one that could not even be sent raises here, and never gets a code
            self._reply = self._read(await call.code(), await call.trailing_metadata())
        except asyncio.CancelledError:
            call.cancel()
            raise
        return call

    async def _hear_when_done(self, call: Any) -> None:
        self._hear_late(await call.code(), await call.trailing_metadata())

    def refuse(self, local: LocalRefusal) -> NoReturn:
        code, details, trailers = _status_of(local)
        raise grpc.aio.AioRpcError(code, grpc.aio.Metadata(), grpc.aio.Metadata(*trailers), details)


def _status_of(local: LocalRefusal) -> tuple[Any, str, tuple[Any, ...]]:
    trailers = *refusal_trailers(local.refusal, None), ("spillgate-local", local.cause.value)
    return grpc.StatusCode[status_name(local.refusal)], DETAILS[local.refusal.reason], trailers


class _LocalError(grpc.RpcError):
    """A local refusal. Like grpcio's own errors, it also acts as the finished call, future and stream."""

    def __init__(self, code: Any, details: str, trailers: tuple[Any, ...]) -> None:
        super().__init__(code, details)
        facts = {
            "code": code,
            "details": details,
            "trailing_metadata": trailers,
            "initial_metadata": (),
            "done": True,
        }
        facts |= dict.fromkeys(("cancel", "cancelled", "running", "is_active", "add_callback"), False)
        for name, value in (facts | {"exception": self, "time_remaining": None, "traceback": None}).items():
            setattr(self, name, lambda *_, value=value, **__: value)

    def result(self, timeout: float | None = None) -> NoReturn:
        raise self

    __next__ = result

    def __iter__(self) -> "_LocalError":
        return self

    def add_done_callback(self, function: Callable[[Any], object]) -> None:
        function(self)


class _Interceptor:
    def __init__(self, name: str, backoff: Backoff | None) -> None:
        require(isinstance(name, str), "name", 'the destination\'s, such as "inventory"', name)
        require(isinstance(backoff, Backoff | None), "backoff", "a Backoff", backoff)
        self.name = name
        self.backoff = backoff or Backoff()

    def _run(
        self, kind: type[_Sender], continuation: Any, details: Any, request: Any, waits: bool = False
    ) -> Any:
        sender = kind(self, lambda details: continuation(details, request), details, waits)
        return self.backoff.caller.run(sender.spec, sender.context, sender)


class _Blocking(
    _Interceptor,
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        waits = ".future." not in continuation.__qualname__
        return finish(self._run(_Sender, continuation, details, request, waits))

    def intercept_unary_stream(self, continuation: Any, details: Any, request: Any) -> Any:
        return finish(self._run(_Sender, continuation, details, request))

    intercept_stream_unary = intercept_stream_stream = intercept_unary_stream


class _UnaryUnary(_Interceptor, grpc.aio.UnaryUnaryClientInterceptor):
    async def intercept_unary_unary(self, continuation: Any, details: Any, request: Any) -> Any:
        return await self._run(_AioSender, continuation, details, request, waits=True)


class _Streaming(_Interceptor):
    async def intercept_unary_stream(self, continuation: Any, details: Any, request: Any) -> Any:
        return await self._run(_AioSender, continuation, details, request)

    intercept_stream_unary = intercept_stream_stream = intercept_unary_stream


class _UnaryStream(_Streaming, grpc.aio.UnaryStreamClientInterceptor): ...


class _StreamUnary(_Streaming, grpc.aio.StreamUnaryClientInterceptor): ...


class _StreamStream(_Streaming, grpc.aio.StreamStreamClientInterceptor): ...
