"""Runs a checkout of the A2A TCK against an agent."""

import subprocess
from pathlib import Path
from tempfile import TemporaryDirectory
from xml.etree import ElementTree


def add_tck_options(parser):
    for version in ("1.0", "0.3"):
        about = f"a checkout of the A2A TCK for protocol {version}, installed in its .venv"
        parser.add_argument(f"--tck-{version}", dest=version, metavar="FOLDER", type=Path, help=about)


def tck_results(checkout, version, url):
    """Each test's outcome, by its name."""
    with TemporaryDirectory() as folder:
        if version == "1.0":
            tests = ["tests/compatibility", f"--sut-host={url}", f"--compatibility-report={folder}/tck"]
        else:
            tests = ["tests/mandatory", "tests/optional", f"--sut-url={url}", "--test-scope=all"]
        command = [
            checkout / ".venv/bin/python",
            "-m",
            "pytest",
            "-q",
            *tests,
            f"--junitxml={folder}/tck.xml",
        ]
        subprocess.run(command, cwd=checkout, capture_output=True, timeout=1200, check=False)
        cases = ElementTree.parse(f"{folder}/tck.xml").iter("testcase")
    return {
        f"{case.get('classname')}.{case.get('name')}": next(
            (each.tag for each in case if each.tag in ("failure", "error", "skipped")), "passed"
        )
        for case in cases
    }


def compare(one, other):
    """How many passed in each, and the tests whose outcomes differ."""
    passed = [sum(each == "passed" for each in results.values()) for results in (one, other)]
    return passed, [name for name in one.keys() | other.keys() if one.get(name) != other.get(name)]
