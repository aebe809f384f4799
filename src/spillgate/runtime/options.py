"""Checks on options. Each error names the option, the value and what is allowed."""

import inspect
import os
from collections.abc import Mapping
from math import inf
from typing import Any, Literal, cast, get_args

from spillgate.admission.policy import Policy
from spillgate.terms import Criticality

Mode = Literal["enforce", "shadow", "off"]


def require(holds: bool, name: str, allowed: str, value: object) -> None:
    if not holds:
        raise ValueError(f"{name} must be {allowed}, got {value!r}")


def is_count(value: object, least: int = 1) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def is_number(value: Any, least: float = -inf) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool) and value >= least


def is_plain_function(value: object) -> bool:
    return callable(value) and not inspect.iscoroutinefunction(value)


def tier(value: Criticality | str) -> Criticality:
    return value if isinstance(value, Criticality) else Criticality.parse(str(value))


def choose_mode(mode: Mode) -> Mode:
    """The environment overrules the code, or it would be no off switch."""
    allowed = "'enforce', 'shadow' or 'off'"
    require(mode in get_args(Mode), "mode", allowed, mode)
    text = os.environ.get("SPILLGATE_MODE", "").strip()
    require(text.lower() in ("", *get_args(Mode)), "SPILLGATE_MODE", allowed, text)
    return cast(Mode, text.lower() or mode)


def choose_policy(
    limit: int | None, lanes: Mapping[str, int] | None, max_wait: float | None, max_queue: int, mode: Mode
) -> Policy:
    count = "a whole number from 1 up"
    text = os.environ.get("SPILLGATE_LIMIT", "").strip()
    if limit is None and text and mode != "off":
        require(text.isdecimal() and int(text) > 0, "SPILLGATE_LIMIT", f"{count}, or unset to learn it", text)
        limit = int(text)
    require(limit is None or is_count(limit), "limit", f"{count}, or None to learn it", limit)
    require(lanes is None or isinstance(lanes, Mapping), "lanes", "a mapping of names to limits", lanes)
    for name, value in (lanes or {}).items():
        require(isinstance(name, str), "a name in lanes", "a string", name)
        require(is_count(value), f"lanes[{name!r}]", count, value)
    finite = max_wait is None or (is_number(max_wait, 0) and max_wait < inf)
    require(finite, "max_wait", "seconds from 0 up, or None to choose by itself", max_wait)
    require(is_count(max_queue), "max_queue", f"{count}; for no queue, pass max_wait=0", max_queue)
    return Policy(limit, dict(lanes or {}), max_wait, max_queue, shadow=mode == "shadow")
