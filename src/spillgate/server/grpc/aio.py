"""The interceptor for `grpc.aio.server`. The server cancels a call's task when its caller leaves."""

import inspect
from collections.abc import AsyncIterator, Callable
from contextlib import aclosing, asynccontextmanager
from typing import Any

import grpc

from spillgate.admission.request import Permit
from spillgate.runtime.pacer import admit_paced
from spillgate.runtime.shedder import Shedder
from spillgate.server.grpc.calls import (
    Call,
    Details,
    Reception,
    Rules,
    behaviour_of,
    conclude,
    is_async,
    unfinished,
    with_behaviour,
)
from spillgate.server.identity import Identity


class AioShedInterceptor(grpc.aio.ServerInterceptor):
    """`grpc.aio.server(interceptors=[AioShedInterceptor()])`.

    The options are those of `ShedMiddleware`, with functions of the call's `HandlerCallDetails`.
    """

    def __init__(
        self,
        *,
        shedder: Shedder | None = None,
        rules: Rules | None = None,
        trust: bool | Callable[[Details], bool] = False,
        tenant: Identity[Details] | None = None,
    ) -> None:
        self._reception = Reception(shedder, rules, trust, tenant)
        self.shedder = self._reception.shedder

    async def intercept_service(self, continuation: Any, handler_call_details: Details) -> Any:
        details, handler = handler_call_details, await continuation(handler_call_details)
        if (rule := self._reception.rule_for(details, handler)) is None:
            return handler
        behaviour = behaviour_of(handler)

        def call_in(context: Any) -> Call:
            return self._reception.call(details, rule, context.time_remaining())

        def on_a_thread(argument: Any, context: Any) -> Any:
            return call_in(context).run(behaviour, handler.response_streaming, argument, context)

        async def guarded(argument: Any, context: Any) -> Any:
            async with _admitted(call_in(context), context):
                if not inspect.isasyncgenfunction(behaviour):
                    return await behaviour(argument, context)
                # Written from here, since the server would leave a generator of ours unclosed.
                async with aclosing(behaviour(argument, context)) as responses:
                    async for response in responses:
                        await context.write(response)
            return None

        return with_behaviour(handler, guarded if is_async(behaviour) else on_a_thread)


@asynccontextmanager
async def _admitted(call: Call, context: Any) -> AsyncIterator[None]:
    call.answer = await admit_paced(call.driver, call.request)
    if not isinstance(call.answer, Permit):
        await context.abort(*call.refusal())
    serving = call.serving()
    try:
        with serving:
            yield
    except Exception:
        if serving.refusal is None:
            raise
        await context.abort(*unfinished(serving.refusal))
    finally:
        conclude(serving, context)
