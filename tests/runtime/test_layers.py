"""A rule that import-linter cannot see, as the gate can be reached without importing it."""

import re
from pathlib import Path

import spillgate

SOURCE = Path(spillgate.__file__).parent
MAY_USE_THE_GATE = {"runtime/driver.py", "runtime/pacer.py", "runtime/snapshot.py"}
USES_THE_GATE = re.compile(r"\.gate\b|driver\.call\b|import gate\b")


def test_adapters_reach_the_gate_only_through_the_methods_of_the_driver():
    files = [*SOURCE.glob("runtime/**/*.py"), *SOURCE.glob("server/**/*.py")]

    users = {file.relative_to(SOURCE).as_posix() for file in files if USES_THE_GATE.search(file.read_text())}

    assert "runtime/driver.py" in users and users <= MAY_USE_THE_GATE
