"""Waves of load and faults on the example mesh, for 20 minutes: python -m benchmarks.soak

Callers hang up, upload slowly and meet handler errors throughout. In the middle, one of the planner's two
processes is killed and Redis is restarted empty. Every wave has the same arrivals.
"""

import argparse
import json
import os
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from benchmarks.support.redis_server import RedisServer
from benchmarks.support.rig import mark, show
from examples.agent import MODEL_SLOTS
from examples.planner import CARD, FAN_OUT, WORKERS
from spillgate import Criticality
from spillgate.lab.agents import agent_stream
from spillgate.lab.load import run_load
from spillgate.lab.plan import UNIQUE, Step, Stream
from spillgate.lab.process import HOST, serve_asgi

CAPACITY = WORKERS * MODEL_SLOTS / FAN_OUT  # jobs a second, of subtasks that take 1 s
WAVE = (0.5, 2, 10, 4, 0.5)  # times capacity
TENANTS = {"paying": 0.2, "plain": 0.3, "free": 0.5}  # shares of the load
TIERS = {Criticality.CRITICAL: 1, Criticality.SHEDDABLE: 3}
PROCESSES = WORKERS + 2
PATIENCE = 90  # seconds, for the mesh to start or to come to rest


@dataclass
class Wave:
    goodput: float
    unanswered: float
    states: dict  # by process id, once the mesh has come to rest


def states_in(folder):
    """Of the processes that are alive."""
    states = {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}
    return {pid: state for pid, state in states.items() if Path("/proc", str(pid)).exists()}


def at_rest(folder):
    """The states once every process is idle, or else when patience ends."""
    asked = time.time()
    while True:
        time.sleep(0.2)
        states = states_in(folder)
        idle = [s for s in states.values() if s["at"] > asked and not s["in_flight"] + s["open_tasks"]]
        if len(idle) == PROCESSES or time.time() > asked + PATIENCE:
            return states


def misbehave(port, body, done):
    """In turn: hang up on a running job, send a body slowly, and leave in the middle of one."""
    for turn in count():
        message = body.replace(UNIQUE.encode(), uuid4().hex.encode())
        head = f"POST / HTTP/1.1\r\nHost: {HOST}\r\nA2A-Version: 1.0\r\nX-Tenant: stray-{turn % 100}\r\n"
        head += f"Content-Type: application/json\r\nContent-Length: {len(message)}\r\n\r\n"
        pieces = ([message], [message[:50], message[50:100], message[100:]], [message[:50]])[turn % 3]
        with suppress(OSError), socket.create_connection((HOST, port), timeout=5) as caller:
            caller.sendall(head.encode())
            for piece in pieces:
                caller.sendall(piece)
                if done.wait(0.6):
                    return
        if done.is_set():
            return


def strike(folder, redis, delay):
    time.sleep(delay)
    os.kill(
        next(pid for pid, state in states_in(folder).items() if state["role"] == "planner"), signal.SIGKILL
    )
    redis.kill()
    time.sleep(delay / 4)
    redis.start()


def streams_for(url, seconds):
    for tenant, share in TENANTS.items():
        steps = [Step(load * CAPACITY * share, seconds / len(WAVE)) for load in WAVE]
        yield agent_stream(url, "1", headers=[("X-Tenant", tenant)], name=tenant, steps=steps, tier=TIERS)
    yield agent_stream(url, "raise", name="errors", steps=[Step(0.5, seconds)])
    yield Stream(name="scrapes", path="/metrics/", steps=[Step(0.2, seconds)])


def start_mesh(stack, folder, redis):
    def agent(role, *options, **env):
        metrics = stack.enter_context(TemporaryDirectory())
        env |= {"SOAK_FOLDER": str(folder), "SOAK_REDIS": redis.url, "PROMETHEUS_MULTIPROC_DIR": metrics}
        start = serve_asgi(f"benchmarks.apps.soaked:{role}", "--factory", *options, env=env, ready_path=CARD)
        return stack.enter_context(start)

    return agent(
        "planner", "--workers", "2", WORKER_URLS=" ".join(agent("worker").url for _ in range(WORKERS))
    )


def soak(waves, seconds, redis_program="redis-server"):
    """Yields each wave as it ends."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(redis_program))
        planner = start_mesh(stack, folder, redis)
        streams = list(streams_for(planner.url, seconds))
        at_rest(folder)
        for number in range(waves):
            done = threading.Event()
            with ThreadPoolExecutor() as threads:
                faults = [threads.submit(misbehave, planner.port, streams[0].body, done)]
                if number == (waves - 1) // 2:
                    faults.append(threads.submit(strike, folder, redis, seconds / 2))
                try:
                    run = run_load(planner.url, streams, timeout=10)
                finally:
                    done.set()
                for fault in faults:
                    fault.result()
            goodput = sum(run.summary(stream=tenant).goodput for tenant in TENANTS)
            yield Wave(goodput, run.summary().no_answer, at_rest(folder))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waves", type=int, default=10)
    parser.add_argument("--seconds", type=float, default=120, help="of each wave")
    options = parser.parse_args()
    rows, first = [], None
    for number, wave in enumerate(soak(options.waves, options.seconds), 1):
        first = first or wave.goodput
        states = sorted(wave.states.items(), key=lambda item: (item[1]["role"], item[0]))
        left = [sum(state[key] for _, state in states) for key in ("in_flight", "open_tasks")]
        memory = ", ".join(f"{state['megabytes']:.1f}" for _, state in states)
        goodput = f"{wave.goodput:.2f} ({wave.goodput / first:.1%})"
        rows.append((number, goodput, f"{wave.unanswered:.2%}", *(mark(n, not n) for n in left), memory))
        print(*rows[-1], sep=" | ", flush=True)
    columns = ["wave", "whole jobs/s", "unanswered", "in flight", "open tasks", "MB: planners, then workers"]
    show("soak", columns, rows)


if __name__ == "__main__":
    main()
