"""Notes decisions and calls in OpenTelemetry's traces, once the program has imported its SDK."""

import sys
import time
from collections.abc import Awaitable, Callable, Iterable, Mapping
from functools import cache
from typing import Any, TypeVar
from urllib.parse import urlsplit

from spillgate.admission.lane import Ticket
from spillgate.admission.request import Request
from spillgate.terms import Reason, Refusal, Reply

T = TypeVar("T")

SDK = "opentelemetry.sdk.trace"  # `SDK in sys.modules` is all that a request pays while tracing is off


@cache
def _library() -> tuple[Any, Any, Any]:
    from opentelemetry import propagate, trace

    return trace, propagate, trace.get_tracer("spillgate")


def note_decision(
    request: Request,
    offered: object,
    answer: object,
    clock: Callable[[], float],
    headers: Iterable[tuple[bytes, bytes]] = (),
) -> None:
    """Put a decision on the current span. `offered` is the gate's first answer, and `answer` its last.

    Where the app's instrumentation lies further in, there is no span yet, and a refusal will have none.
    The decision then gets a span of its own, under the caller's that the `headers` name.
    """
    if SDK not in sys.modules or (request.from_admit and request.inner):
        return
    trace, propagate, tracer = _library()
    decision = "refused" if type(answer) is Refusal else "abandoned" if answer is None else "admitted"
    queued = clock() - offered.since if type(offered) is Ticket else 0.0
    notes: dict[str, object] = {"decision": decision, "queue.duration": queued, "route": request.route}
    notes["criticality"] = request.criticality.label
    if type(answer) is Refusal:
        notes |= {"refusal.reason": answer.reason.value, "refusal.id": answer.id}
    if (span := trace.get_current_span()).get_span_context().is_valid:
        span.set_attributes(_ours(notes))
        return
    parent = propagate.extract(
        {name.decode("latin-1").lower(): value.decode("latin-1") for name, value in headers}
    )
    if trace.get_current_span(parent).get_span_context().is_valid:
        arrived = time.time_ns() - int(queued * 1e9)
        tracer.start_span("spillgate admission", parent, attributes=_ours(notes), start_time=arrived).end()


def note_failure(reason: Reason, origin: str | None) -> None:
    """The work had begun, and has failed as a call that it made was refused."""
    if SDK in sys.modules:
        notes = {"refusal.reason": reason.value, "refusal.origin": origin}
        _library()[0].get_current_span().set_attributes(_ours(notes))


async def in_a_span(call: Awaitable[T], destination: str) -> T:
    """Give a client's call, with all its attempts, a span in the trace that is being recorded, if any."""
    trace, _, tracer = _library()
    if not trace.get_current_span().is_recording():
        return await call
    url = urlsplit(destination)
    server = {"server.address": url.hostname or destination} | ({"server.port": url.port} if url.port else {})
    with tracer.start_as_current_span("spillgate call", attributes=server):
        return await call


def note_attempt(number: int, endpoint: str, reply: Reply) -> None:
    """An attempt of the current call has ended. A lone one that is accepted need not be noted."""
    if SDK in sys.modules:
        span, status = _library()[0].get_current_span(), reply.status
        notes = {"endpoint": endpoint, "heard": reply.heard.value, "refusal.id": reply.id}
        span.add_event(
            "spillgate.attempt", _ours(notes) | ({"http.response.status_code": status} if status else {})
        )
        if number > 1:
            span.set_attribute("http.request.resend_count", number - 1)


def note_refused_call(origin: str | None, local_cause: str | None = None) -> None:
    """The current call has ended in a refusal, which is our own if it has a `local_cause`."""
    if SDK in sys.modules:
        span = (trace := _library()[0]).get_current_span()
        span.set_attributes(
            _ours({"refusal.origin": origin, "refusal.local": local_cause}) | {"error.type": "refused"}
        )
        span.set_status(trace.StatusCode.ERROR)


def _ours(notes: Mapping[str, object]) -> dict[str, object]:
    return {f"spillgate.{name}": value for name, value in notes.items() if value is not None}
