"""Rules that the contracts of import-linter do not cover."""

import re
from graphlib import TopologicalSorter
from pathlib import Path

import grimp

import spillgate

SOURCE = Path(spillgate.__file__).parent
MAY_USE_THE_GATE = {"runtime/driver.py", "runtime/pacer.py", "runtime/snapshot.py"}
USES_THE_GATE = re.compile(r"\.gate\b|driver\.call\b|import gate\b")


def test_adapters_reach_the_gate_only_through_the_methods_of_the_driver():
    files = [*SOURCE.glob("runtime/**/*.py"), *SOURCE.glob("server/**/*.py")]

    users = {file.relative_to(SOURCE).as_posix() for file in files if USES_THE_GATE.search(file.read_text())}

    assert "runtime/driver.py" in users and users <= MAY_USE_THE_GATE


def test_the_admission_core_has_no_import_circle_even_for_types():
    graph = grimp.build_graph("spillgate", cache_dir=None)
    core = graph.find_descendants("spillgate.admission")

    order = TopologicalSorter({each: graph.find_modules_directly_imported_by(each) for each in core})

    assert len(list(order.static_order())) > 20  # it raises CycleError if there is one
