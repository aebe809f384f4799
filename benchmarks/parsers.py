"""Time and memory of each parser at a usual size and at ten times that: python -m benchmarks.parsers"""

import json
import timeit
import tracemalloc
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.support.rig import mark, show
from spillgate.config.file import read_file
from spillgate.lab.sim.files import read_scenario
from spillgate.lab.sim.scenario import Trace
from spillgate.lab.sim.trace import read_trace
from spillgate.wire.a2a import kind_of
from spillgate.wire.claims import read_claims
from spillgate.wire.mcp import read_envelope
from spillgate.wire.replies import retry_after


def saved(path, head, line, size):
    path.write_text(head + "".join(line.format(n=n, s=n % 60) for n in range(size)))
    return path


def body(size):
    return json.dumps(
        {"id": 1, "method": "tools/call", "params": {"name": "a", "rows": [[1]] * size}}
    ).encode()


def cases(path):
    """A name, the usual size, and what makes a call of a given size."""
    tenant = "[tenants.t{n}]\nweight = 2\nquotas = {{ tokens = 5 }}\n"
    route = '[[routes]]\nname = "r{n}"\nservice_time = 1\ntimeout = 5\nrate = 1\n'
    scenario, row = "format = 1\nduration = 10\n", "2024-01-13 10:00:{s:02}.{n},{n}\n"
    yield "headers", 20, lambda size: partial(read_claims, [(b"spillgate-attempt", b"2")] * size)
    yield "Retry-After, digits", 10, lambda size: partial(retry_after, {"retry-after": "1" * size}.get, 0)
    yield "MCP body, rows", 2_000, lambda size: partial(read_envelope, body(size))
    yield "A2A body, rows", 2_000, lambda size: partial(kind_of, "POST", "/", body(size))
    yield "settings, tenants", 1_000, lambda size: partial(read_file, saved(path, "", tenant, size))
    yield "scenario, routes", 20, lambda size: partial(read_scenario, saved(path, scenario, route, size))
    yield (
        "trace, rows",
        5_000,
        lambda size: partial(read_trace, Trace(file=saved(path, "time,n\n", row, size), work="n")),
    )


def measure(call):
    seconds = min(timeit.repeat(call, number=1, repeat=3))
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return seconds, peak


def main():
    rows = []
    with TemporaryDirectory() as folder:
        for name, size, make in cases(Path(folder, "input")):
            usual, large = measure(make(size)), measure(make(10 * size))
            growth = [more / less for more, less in zip(large, usual, strict=True)]
            rows.append((name, size, f"{usual[0] * 1000:.3f}", *(mark(f"{x:.1f}x", x < 12) for x in growth)))
    show("parsers", ["input", "usual size", "ms", "time at 10x", "memory at 10x"], rows)


if __name__ == "__main__":
    main()
