"""Randomness for jitter. It leaves the program's own generator alone, and differs in each forked worker."""

import os
from random import Random

_generator = Random()
chance = _generator.random

at_fork = getattr(os, "register_at_fork", lambda **hooks: None)  # Windows has no fork
at_fork(after_in_child=_generator.seed)


def attempt_id() -> str:
    """A random id for an attempt. It need only differ from other attempts' ids, and is no secret."""
    return _generator.randbytes(8).hex()
