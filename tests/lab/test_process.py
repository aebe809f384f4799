import os
import sys

import pytest

from spillgate.lab import process
from spillgate.lab.process import ServerError, serve

STUBBORN = """
import http.server, os, signal, sys
signal.signal(signal.SIGTERM, signal.SIG_IGN)
print(os.environ["GREETING"])
http.server.HTTPServer(("127.0.0.1", int(sys.argv[1])), http.server.BaseHTTPRequestHandler).serve_forever()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="pins to a core")
def test_a_server_is_pinned_and_is_ended_even_if_it_will_not_stop(monkeypatch):
    monkeypatch.setattr(process, "STOP_TIMEOUT", 0.05)
    cores = os.sched_getaffinity(0)

    with serve([sys.executable, "-c", STUBBORN, "{port}"], env={"GREETING": "hi"}, core=min(cores)) as server:
        assert server.output().startswith("hi")
        assert os.sched_getaffinity(server.pid) == {min(cores)}
        assert os.sched_getaffinity(0) == cores

    with pytest.raises(ProcessLookupError):
        os.kill(server.pid, 0)


def test_a_server_that_cannot_start_is_reported_with_its_output():
    command = [sys.executable, "-c", "raise SystemExit('no database')"]

    with pytest.raises(ServerError, match="no database"), serve(command):
        pass
