"""A request's topic: the model or MCP tool that its body names. Topics on one path can fail apart."""

import re

from spillgate.wire.mcp import is_rpc, read_envelope
from spillgate.wire.streams import object_in

# Inside a JSON string the quotes would be escaped, so a prompt cannot be mistaken for this.
_MODEL = re.compile(rb'"model"\s*:\s*"([^"]{1,128})"')


def topic_of(body: bytes) -> str:
    if is_rpc(body):
        envelope = read_envelope(body)
        return f"{envelope.method} {envelope.tool}"
    if len(found := _MODEL.findall(body)) < 2:
        return found[0].decode("latin-1") if found else ""
    return str(object_in(body).get("model", ""))[:128]  # the others are in a tool's arguments, or the like
