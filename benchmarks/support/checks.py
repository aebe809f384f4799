"""Runs `spillgate check`, and makes a row of what it found."""

import json
import subprocess
import sys
from tempfile import TemporaryDirectory

from benchmarks.support.rig import LOAD_CORE, mark
from spillgate.lab.process import pinned


def run_check(url):
    with TemporaryDirectory() as folder, pinned(LOAD_CORE):
        command = [
            sys.executable,
            "-m",
            "spillgate",
            "check",
            url,
            "--json",
            "--report",
            f"{folder}/report.html",
        ]
        return json.loads(subprocess.run(command, capture_output=True).stdout)


def check_row(name, found, truth, expected):
    failed = "; ".join(
        f"{each['name']}: {each['detail']}" for each in found["checks"] if each["passed"] is False
    )
    share = (found["capacity"] or 0) / truth
    figure = (
        mark(found["result"], found["result"] == expected),
        mark(f"capacity {share:.0%}", abs(share - 1) <= 0.1),
    )
    return name, ", ".join(figure), failed or found["obstacle"] or ""
