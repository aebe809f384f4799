"""A fork while other threads are at work."""

import subprocess
import sys

import pytest

FORK = """
import os, signal, threading
from spillgate import Backoff, Shedder

shedder, stop = Shedder(limit=2), threading.Event()

@shedder.admit(wait=True)
@Backoff().guard("upstream")
def work():
    pass

def keep_busy():
    while not stop.is_set():
        work()

threads = [threading.Thread(target=keep_busy) for _ in range(4)]
for thread in threads:
    thread.start()
children = []
for _ in range(10):
    if not (child := os.fork()):
        signal.alarm(20)
        work()
        snapshot = shedder.snapshot()
        os._exit(snapshot.in_flight + snapshot.queued)
    children.append(child)
stop.set()
print(*{os.waitpid(child, 0)[1] for child in children})
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_child_inherits_no_held_lock_and_no_slot_of_another_thread():
    result = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True, timeout=60)

    assert result.stdout.split() == ["0"], result.stderr
