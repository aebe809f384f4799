"""Helpers for the tests of a service that uses Spillgate."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf

from spillgate.config.checks import is_number, require
from spillgate.runtime.driver import Driver
from spillgate.runtime.shedder import Shedder
from spillgate.terms import Reason, Refusal


@contextmanager
def refusing(
    shedder: Shedder | None = None, *, reason: Reason | str = Reason.OVERLOAD, retry_after: float = 1.0
) -> Iterator[None]:
    """Refuse all but exempt work inside this block: on one shedder, or on every shedder in the process."""
    require(isinstance(shedder, Shedder | None), "shedder", "a Shedder", shedder)
    require(reason in list(Reason), "reason", f"one of {', '.join(Reason)}", reason)
    require(is_number(retry_after, 0) and retry_after < inf, "retry_after", "seconds from 0 up", retry_after)
    refusal = Refusal(Reason(reason), None if reason == Reason.EXPIRED else retry_after)
    target, name = (Driver, "forced_everywhere") if shedder is None else (shedder.driver, "forced")
    before = getattr(target, name)
    setattr(target, name, refusal)
    Driver.void_all_passes()
    try:
        yield
    finally:
        setattr(target, name, before)
