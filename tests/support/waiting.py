"""For tests on real sockets, which wait for a fact and never for a time."""

import time

PATIENCE = 30  # seconds, after which a test has failed anyway


def eventually(check):
    give_up = time.monotonic() + PATIENCE
    while not (result := check()):
        assert time.monotonic() < give_up
        time.sleep(0.01)
    return result
