import sys

import pytest

from benchmarks.soak import PROCESSES, soak
from tests.support.programs import program


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_the_mesh_comes_to_rest_after_waves_and_faults_and_serves_again():
    struck, last = soak(waves=2, seconds=5, redis_program=program("redis-server"))

    for wave in (struck, last):
        assert [(state["in_flight"], state["open_tasks"]) for state in wave.states.values()] == [
            (0, 0)
        ] * PROCESSES
    assert last.goodput > 0 and last.orders > 0
