"""An agent with OpenTelemetry's instrumentation. It asks the one at NEXT, and adds its spans to SPANS."""

import os
from pathlib import Path

from opentelemetry import trace
from opentelemetry.instrumentation.asgi import OpenTelemetryMiddleware
from opentelemetry.instrumentation.httpx import HTTPXClientInstrumentor
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import ConsoleSpanExporter, SimpleSpanProcessor

from spillgate import Backoff, Shedder
from spillgate.client.a2a import connect, overload_in
from spillgate.server.a2a import protect
from tests.support import sdk
from tests.support.agents import unguarded

provider, file = TracerProvider(), Path(os.environ["SPANS"]).open("a")  # noqa: SIM115
exporter = ConsoleSpanExporter(out=file, formatter=lambda span: span.to_json(indent=None) + "\n")
provider.add_span_processor(SimpleSpanProcessor(exporter))
trace.set_tracer_provider(provider)
HTTPXClientInstrumentor().instrument()


async def ask_the_next():
    client = await connect(os.environ["NEXT"], backoff=Backoff(attempts=2))
    async for event in client.send_message(sdk.types.SendMessageRequest(message=sdk.message_of("next"))):
        if overload := overload_in(event):
            raise overload


agent, handler = unguarded(os.environ["URL"])
handler.agent_executor.steps = {"next": ask_the_next}
app = OpenTelemetryMiddleware(protect(agent, shedder=Shedder(), trust=True))
