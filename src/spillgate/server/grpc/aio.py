"""The interceptor for `grpc.aio.server`. The server cancels a call's task when its caller leaves."""

import asyncio
import inspect
import threading
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Generator, Iterator
from contextlib import aclosing
from typing import Any

import grpc

from spillgate.admission.lane import Permit
from spillgate.runtime.serving import Serving
from spillgate.runtime.waiting import admit
from spillgate.server.grpc.calls import (
    Admissions,
    Behaviour,
    Details,
    ServerCall,
    behaviour_of,
    conclude,
    unfinished,
    with_behaviour,
)
from spillgate.system.tasks import in_background


class AioShedInterceptor(Admissions, grpc.aio.ServerInterceptor):
    """`grpc.aio.server(interceptors=[AioShedInterceptor()])`."""

    async def intercept_service(self, continuation: Any, handler_call_details: Details) -> Any:
        details, handler = handler_call_details, await continuation(handler_call_details)
        if (rule := self.rule_for(details, handler)) is None:
            return handler
        behaviour = behaviour_of(handler)

        def call_in(context: Any) -> ServerCall:
            return self.call(details, rule, context.time_remaining())

        async def awaited(argument: Any, context: Any) -> Any:
            async with _Admitted(call_in(context), context):
                return await behaviour(argument, context)

        async def generated(argument: Any, context: Any) -> AsyncGenerator[Any, None]:
            async with (
                _Admitted(call_in(context), context) as serving,
                aclosing(behaviour(argument, context)) as responses,
            ):
                async for response in responses:
                    serving.note_piece(response)
                    yield response

        if inspect.iscoroutinefunction(behaviour):
            return with_behaviour(handler, awaited)
        if inspect.isasyncgenfunction(behaviour):
            return with_behaviour(handler, _closed_with_the_call(generated))

        # A plain function runs on a pool whose queue we cannot see, so admit the call before it gets there.
        call, claim = self.early_call(details, rule), threading.Lock()
        permit = call.answer = await admit(call.driver, call.request, call.driver.paced)

        async def refuse(argument: Any, context: Any) -> None:
            await context.abort(*call.refusal(context))

        def plain(argument: Any, context: Any) -> Any:
            if not claim.acquire(blocking=False):
                raise grpc.aio.AbortError  # its caller has left
            call.learn_deadline(context.time_remaining())
            return call.run(behaviour, handler.response_streaming, argument, context)

        if not isinstance(permit, Permit):
            return with_behaviour(handler, refuse)
        _when_the_call_ends(lambda: call.driver.vacate(permit) if claim.acquire(blocking=False) else None)
        return with_behaviour(handler, _on_a_thread(plain) if handler.response_streaming else plain)


def _when_the_call_ends(function: Callable[[], object]) -> None:
    """Call `function` when the call's task ends.

    The server neither closes the generator of a cancelled call nor tells its thread.
    """
    task = asyncio.current_task()
    assert task is not None
    task.add_done_callback(lambda _: function())


def _closed_with_the_call(behaviour: Behaviour) -> Behaviour:
    async def stream(argument: Any, context: Any) -> AsyncIterator[Any]:
        responses = behaviour(argument, context)

        def close() -> None:
            if responses.ag_frame is not None:
                in_background(responses.aclose())

        _when_the_call_ends(close)
        async for response in responses:
            yield response

    return stream


def _on_a_thread(behaviour: Behaviour) -> Behaviour:
    """Defer a plain streaming handler to its first iteration, which the server runs on a thread.

    The server would otherwise call the handler on its event loop.
    """

    def start(argument: Any, context: Any) -> Iterator[Any]:
        def pieces() -> Generator[Any, None, None]:
            yield from behaviour(argument, context)

        responses, stepping = pieces(), threading.Lock()

        def step() -> Any:
            with stepping:
                return next(responses, None)

        def close() -> None:
            with stepping:
                responses.close()

        def close_if_open() -> None:
            if inspect.getgeneratorstate(responses) != inspect.GEN_CLOSED:
                threading.Thread(target=close, daemon=True).start()

        _when_the_call_ends(close_if_open)
        return iter(step, None)

    return start


class _Admitted:
    """Admits a call and serves it, or aborts it with its refusal."""

    __slots__ = ("_call", "_context", "_serving")

    def __init__(self, call: ServerCall, context: Any) -> None:
        self._call, self._context = call, context

    async def __aenter__(self) -> Serving:
        call = self._call
        call.answer = await admit(call.driver, call.request, call.driver.paced)
        if not isinstance(call.answer, Permit):
            await self._context.abort(*call.refusal(self._context))
        self._serving = call.serving(self._context)
        self._serving.__enter__()
        return self._serving

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        serving = self._serving
        try:
            serving.__exit__(kind, error, trace)
            if isinstance(error, Exception) and serving.refusal is not None:
                await self._context.abort(*unfinished(serving.refusal))
        finally:
            conclude(serving, self._context)
