"""Randomness for jitter. It leaves the program's own generator alone, and differs in each forked worker."""

import os
from random import Random

_generator = Random()
chance = _generator.random

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_generator.seed)
