"""Real programs that some tests need. Without one its tests are skipped, except in CI."""

import os
import shutil

import pytest


def program(name):
    return shutil.which(name) or shutil.which(name, path="/usr/sbin") or missing(name)


def missing(name):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
