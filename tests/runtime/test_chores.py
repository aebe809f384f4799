"""Background threads and forks."""

import subprocess
import sys

import pytest

FORK = """
import os
from contextlib import contextmanager
from spillgate.runtime.chores import Chore

events = []

@contextmanager
def lock(name):
    events.append(f"take-{name}")
    yield
    events.append(f"free-{name}")

chores = [Chore("test", 3600, list, lock("shedder"), own_lock=lock("own")) for _ in range(2)]
for chore in chores:
    chore.in_child = lambda: events.append("restart")
    chore.start()
if os.fork():
    os.wait()
print(*events)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs fork")
def test_a_fork_takes_every_own_lock_before_any_shedders_and_frees_all_on_both_sides():
    result = subprocess.run([sys.executable, "-c", FORK], capture_output=True, text=True, timeout=30)

    held = "take-own take-own take-shedder take-shedder free-shedder free-shedder free-own free-own"
    assert result.stdout.splitlines() == [f"{held} restart restart", held], result.stderr
