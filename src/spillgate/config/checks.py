"""Checks on options. Each error names the option, the value and what is allowed."""

import inspect
from math import inf
from typing import Any


def require(holds: bool, name: str, allowed: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{name} must be {allowed}, got {value!r}")


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def is_number(value: Any, least: float = -inf) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= least


def is_plain_function(value: object) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)
