"""A shedder's policy, from its options and the environment."""

import os
from collections.abc import Mapping
from math import inf
from typing import Literal, cast, get_args

from spillgate.admission.policy import Policy
from spillgate.runtime.checks import is_count, is_number, require
from spillgate.runtime.tenants import Tenant, plans_from

Mode = Literal["enforce", "shadow", "off"]


def choose_mode(mode: Mode) -> Mode:
    """The environment overrules the code, or it would be no off switch."""
    allowed = "'enforce', 'shadow' or 'off'"
    require(mode in get_args(Mode), "mode", allowed, mode)
    text = os.environ.get("SPILLGATE_MODE", "").strip()
    require(text.lower() in ("", *get_args(Mode)), "SPILLGATE_MODE", allowed, text)
    return cast(Mode, text.lower() or mode)


def choose_policy(
    limit: int | None,
    lanes: Mapping[str, int] | None,
    max_wait: float | None,
    max_queue: int,
    tenants: Mapping[str, Tenant] | None,
    mode: Mode,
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
    return Policy(limit, dict(lanes or {}), max_wait, max_queue, mode == "shadow", plans_from(tenants))
