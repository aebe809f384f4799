"""Waves of load and faults on the example mesh, for 30 minutes: python -m benchmarks.soak

The proxy stands before two replicas of the planner, which also serve a plain route behind the door. Callers
hang up, upload slowly and meet handler errors throughout. In every fifth wave, one planner is killed and
started again, and so is Redis, empty. Every wave has the same arrivals.
"""

import argparse
import json
import os
import signal
import socket
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from benchmarks.support.redis_server import RedisServer
from benchmarks.support.rig import DOOR, mark, show
from examples.agent import MODEL_SLOTS
from examples.planner import CARD, FAN_OUT, WORKERS
from spillgate import Criticality
from spillgate.lab.agents import agent_stream
from spillgate.lab.load import run_load
from spillgate.lab.plan import UNIQUE, Step, Stream
from spillgate.lab.process import HOST, free_port, serve

CAPACITY = WORKERS * MODEL_SLOTS / FAN_OUT  # jobs a second, of subtasks that take 1 s
WAVE = (0.5, 2, 10, 4, 0.5)  # times capacity
TENANTS = {"paying": 0.2, "plain": 0.3, "free": 0.5}  # shares of the load
TIERS = {Criticality.CRITICAL: 1, Criticality.SHEDDABLE: 3}
PLANNERS, ORDERS = 2, 20  # the second is how many a second one planner's plain route can serve
PROCESSES = WORKERS + PLANNERS + 1
USED = "megabytes", "descriptors", "threads"
REST = 6  # seconds after a wave, in which idle connections and the copies of listening sockets are closed
PATIENCE = 90  # seconds, for the mesh to start or to come to rest


@dataclass
class Wave:
    goodput: float
    orders: float  # served a second
    unanswered: float
    states: dict  # by process id, once the mesh has come to rest


def is_running(pid):
    with suppress(FileNotFoundError):
        return "zombie" not in Path(f"/proc/{pid}/status").read_text()
    return False


def states_in(folder):
    """Of the processes that are alive."""
    states = {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}
    return {pid: state for pid, state in states.items() if is_running(pid)}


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


def strike(planner, start_planner, redis, delay):
    time.sleep(delay)
    os.kill(planner.pid, signal.SIGKILL)
    redis.kill()
    time.sleep(delay / 4)
    redis.start()
    return start_planner(planner.port)


def streams_for(url, seconds):
    for tenant, share in TENANTS.items():
        steps = [Step(load * CAPACITY * share, seconds / len(WAVE)) for load in WAVE]
        yield agent_stream(url, "1", headers=[("X-Tenant", tenant)], name=tenant, steps=steps, tier=TIERS)
    yield agent_stream(url, "raise", name="errors", steps=[Step(0.5, seconds)])
    steps = [Step(load * PLANNERS * ORDERS, seconds / len(WAVE)) for load in WAVE]
    yield Stream(name="orders", path="/orders", steps=steps)
    yield Stream(name="scrapes", path="/metrics/", steps=[Step(0.2, seconds)])


def start_mesh(stack, folder, redis):
    """The proxy, one of the planners, and a function that starts a planner on a port."""

    def start(role, port, *options, **env):
        metrics = stack.enter_context(TemporaryDirectory())
        env |= {"SOAK_FOLDER": str(folder), "SOAK_REDIS": redis.url, "PROMETHEUS_MULTIPROC_DIR": metrics}
        command = [sys.executable, "-m", "uvicorn", f"benchmarks.apps.soaked:{role}", "--factory", *options]
        command += ["--port", "{port}", "--no-access-log", "--log-level", "warning"]
        return stack.enter_context(serve(command, env=env, ready_path=CARD, port=port))

    def urls(ports):
        return " ".join(f"http://{HOST}:{port}" for port in ports)

    workers, planners = ([free_port() for _ in range(count)] for count in (WORKERS, PLANNERS))
    start_planner = partial(start, "planner", WORKER_URLS=urls(workers))
    bounded = "--http", "spillgate.server.uvicorn.bounded:BoundedDoor", "--no-proxy-headers"
    with ThreadPoolExecutor(PROCESSES) as threads:
        starts = [threads.submit(start, "worker", port) for port in workers]
        starts += [threads.submit(start_planner, port, *DOOR) for port in planners]
        planner = [each.result() for each in starts][-1]
    proxy = start("proxy", None, *bounded, "--timeout-keep-alive", "75", PLANNER_URLS=urls(planners))
    return proxy, planner, lambda port: start_planner(port, *DOOR)


def soak(waves, seconds, redis_program="redis-server", rest=0):
    """Yields each wave `rest` seconds after its end."""
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        redis = stack.enter_context(RedisServer(redis_program))
        proxy, planner, start_planner = start_mesh(stack, folder, redis)
        streams = list(streams_for(proxy.url, seconds))
        at_rest(folder)
        for number in range(waves):
            done = threading.Event()
            with ThreadPoolExecutor() as threads:
                faults = [threads.submit(misbehave, proxy.port, streams[0].body, done)]
                if number % 5 == min(2, (waves - 1) // 2):
                    faults.append(threads.submit(strike, planner, start_planner, redis, seconds / 2))
                try:
                    run = run_load(proxy.url, streams, timeout=10)
                finally:
                    done.set()
                for fault in faults:
                    planner = fault.result() or planner
            time.sleep(rest)
            goodput = sum(run.summary(stream=tenant).goodput for tenant in TENANTS)
            yield Wave(
                goodput, run.summary(stream="orders").goodput, run.summary().no_answer, at_rest(folder)
            )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--waves", type=int, default=15)
    parser.add_argument("--seconds", type=float, default=120, help="of each wave")
    options = parser.parse_args()
    rows, first = [], None
    for number, wave in enumerate(soak(options.waves, options.seconds, rest=REST), 1):
        first = first or wave
        states = sorted(wave.states.items(), key=lambda item: (item[1]["role"], item[0]))
        left = [sum(state[key] for _, state in states) for key in ("in_flight", "open_tasks")]
        used = [", ".join(f"{state[key]:.0f}" for _, state in states) for key in USED]
        shares = wave.goodput / first.goodput, wave.orders / first.orders
        holds = number < options.waves or min(shares) >= 0.95
        goodput = [
            mark(f"{now:.2f} ({share:.1%})", holds)
            for now, share in zip((wave.goodput, wave.orders), shares, strict=True)
        ]
        rows.append((number, *goodput, f"{wave.unanswered:.2%}", *(mark(n, not n) for n in left), *used))
        print(*rows[-1], sep=" | ", flush=True)
    columns = ["wave", "whole jobs/s", "orders/s", "unanswered", "in flight", "open tasks"]
    columns += [f"{key}: planners, proxy, workers" for key in USED]
    show("soak", columns, rows)


if __name__ == "__main__":
    main()
