"""Guards an agent built on a2a-sdk. Its work outlives the HTTP request, so the permit spans the execution.

`plugin` admits each call before anything is stored. `execution` holds the permit while the executor runs.
`http` and `grpc` word a refusal for their bindings.
"""

from spillgate.extras import needs

with needs("a2a"):
    from spillgate.server.a2a.setup import extension, protect

__all__ = ["extension", "protect"]
