"""`spillgate proxy` before real programs: python -m benchmarks.proxy

It needs Linux, Node, wrk, HAProxy and nss_wrapper. Envoy and LiteLLM are compared where they are on PATH.
"""

import argparse
import asyncio
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from itertools import product
from pathlib import Path
from statistics import median
from tempfile import NamedTemporaryFile, TemporaryDirectory

import aiohttp
import uvloop

from benchmarks.proxy.agents import Caller, agents, tck
from benchmarks.proxy.fleet import ailing, prefixes, scaling
from benchmarks.proxy.models import model, real_model
from benchmarks.proxy.replicas import CHAT
from benchmarks.support import fronts
from benchmarks.support.rig import LOAD_CORE, SERVER_CORE, capacity, mark, offer, server, show, stream
from benchmarks.support.tck import add_tck_options
from spillgate.lab.process import free_port, pinned
from spillgate.recent import MOST_NAMES

BARE, AGENT = "benchmarks.proxy.upstreams:bare", "benchmarks.proxy.upstreams:agent"
CALM, SETTLE, FLOOD = 3, 4, 16  # seconds


def cpu(options):
    """The load shares the proxy's core."""
    ways = {"bare": nullcontext, "ours": fronts.ours, "HAProxy": fronts.haproxy_with_cap}
    ways |= {"Envoy": fronts.envoy} if shutil.which("envoy") else {}
    with server("benchmarks.apps.services:bare") as bare:
        most = capacity(bare.url, "cpu", 200)
    for times, kept in product((4, 10), (True, False)):
        figures = {}
        for name, front_of in ways.items():
            with server("benchmarks.apps.services:bare") as bare, front_of(bare) as front:
                load = stream("cpu", (0.5 * most, CALM), (times * most, FLOOD), keep_alive=kept)
                run = offer(front.url, load, seed=options.seed)
            early, late = run.summary(CALM, CALM + SETTLE), run.summary(CALM + SETTLE)
            text = f"{late.goodput / most:.0%} ({early.goodput / most:.0%}), {(late.p50 or 0) * 1000:.0f} ms"
            figures[name] = mark(text, name != "ours" or late.goodput >= 0.95 * most)
        label = f"{times}x, {'kept' if kept else 'new'}: goodput (first {SETTLE} s), p50"
        peers = "; ".join(f"{name} {figures[name]}" for name in list(ways)[2:])
        yield label, figures["bare"], figures["ours"], f"95%; {peers}"


def wrk(url, connections, body=None):
    """Answers a second, and their median latency in ms."""
    with NamedTemporaryFile("w", suffix=".lua") as script, pinned(SERVER_CORE):
        if body is not None:
            script.write(f"wrk.method = 'POST'; wrk.body = [=[{body}]=]")
            script.write("; wrk.headers['content-type'] = 'application/json'")
            script.write("; wrk.headers['authorization'] = 'Bearer sk-benchmark-on-loopback-only'")
            script.flush()
        command = ["wrk", "-t1", f"-c{connections}", "-d2s", "--latency", "-s", script.name, url]
        output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert "Non-2xx" not in output, output
    time, unit = re.search(r"50%\s+([\d.]+)(us|ms|s)", output).groups()
    return float(re.search(r"Requests/sec:\s+([\d.]+)", output)[1]), float(time) * {
        "us": 1e-3,
        "ms": 1,
        "s": 1e3,
    }[unit]


def cost(options):
    """The proxy has a core to itself. Medians of five alternating runs."""

    def chat(size):
        return json.dumps({"messages": [{"role": "user", "content": "a" * size}], "model": "mock"})

    calls = {"GET": ("/cheap", None), "chat": (CHAT, chat(200)), "chat of 100 kB": (CHAT, chat(100_000))}
    with ExitStack() as stack:
        bare, ways = _contenders(stack, BARE, options)
        for (name, (path, body)), connections in product(calls.items(), (1, 32)):
            own = {way: front for way, front in ways.items() if body or way != "LiteLLM"}
            urls = [each.url + path for each in (bare, *own.values())]
            rounds = [[wrk(url, connections, body)[connections == 1] for url in urls] for _ in range(6)][1:]
            base, *figures = map(median, zip(*rounds, strict=True))
            if connections == 1:
                yield _cost_row(
                    f"{name}, latency", f"{base:.2f} ms", own, [f"+{each - base:.2f} ms" for each in figures]
                )
            else:
                yield _cost_row(
                    f"{name}, rate", f"{base:,.0f}/s", own, [f"{each:,.0f}/s" for each in figures]
                )


def _contenders(stack, app, options):
    bare = stack.enter_context(server(app))
    ways = {"ours": fronts.ours(bare), "HAProxy": fronts.in_turn(bare)}
    if options.earlier:
        ways["earlier"] = fronts.ours(bare, python=("env", "-i", f"{options.earlier}/.venv/bin/python"))
    if shutil.which("litellm"):
        ways["LiteLLM"] = fronts.litellm(bare, LOAD_CORE)
    return bare, {name: stack.enter_context(way) for name, way in ways.items()}


def _cost_row(label, bare, ways, figures):
    return label, bare, figures[0], "; ".join(map(" ".join, list(zip(ways, figures, strict=True))[1:]))


def pieces(options):
    """Pieces for each second of the proxy's CPU time, as the mock cannot send enough to fill its core."""

    def busy(process):
        fields = Path(f"/proc/{process.pid}/stat").read_text().rpartition(")")[2].split()
        return (int(fields[11]) + int(fields[12])) / os.sysconf("SC_CLK_TCK")

    async def rate(front, streams, each, pause):
        async def listen():
            messages = [{"role": "user", "content": "Talk."}]
            call = {"model": "mock", "messages": messages, "stream": True, "user": f"{each} {pause}"}
            headers = {"authorization": "Bearer sk-benchmark-on-loopback-only"}
            async with session.post(front.url + CHAT, json=call, headers=headers) as answer:
                assert answer.ok, await answer.text()
                return (await answer.read()).count(b"word")

        async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
            before, counts = busy(front), await asyncio.gather(*(listen() for _ in range(streams)))
        assert sum(counts) == streams * each, f"{front.url} passed {sorted(counts)} of {each} each"
        return sum(counts) / (busy(front) - before)

    with ExitStack() as stack, pinned(SERVER_CORE):
        _, ways = _contenders(stack, "benchmarks.proxy.upstreams:talker", options)
        for name, shape in (("at 50 a second on 100 streams", (100, 100, 0.02)), ("in a rush", (8, 2500, 0))):
            rounds = [[uvloop.run(rate(each, *shape)) for each in ways.values()] for _ in range(4)][1:]
            figures = [f"{median(each):,.0f}/s" for each in zip(*rounds, strict=True)]
            yield _cost_row(f"pieces {name}", "", ways, figures)


def weight(options):
    """An environment with only the proxy's extra, with its modules compiled."""

    def seconds_to_listen(command, upstream):
        began = time.monotonic()
        with subprocess.Popen([*command, upstream.url, "--port", str(port := free_port())]) as process:
            while socket.socket().connect_ex(("127.0.0.1", port)):
                assert process.poll() is None
                time.sleep(0.005)
            process.kill()
            return time.monotonic() - began

    with TemporaryDirectory() as folder, server(BARE) as bare:
        subprocess.run(["uv", "venv", "-q", "--python", sys.executable, folder], check=True)
        subprocess.run(
            ["uv", "pip", "install", "-q", "--compile-bytecode", "-p", folder, ".[proxy]"], check=True
        )
        size = sum(each.stat().st_size for each in Path(folder, "lib").rglob("*") if each.is_file()) / 1e6
        yield "installed", "", mark(f"{size:.0f} MB", size < 70), "70 MB"
        command = "env", "UVICORN_LOG_LEVEL=warning", f"{folder}/bin/spillgate", "proxy"
        seconds = median(seconds_to_listen(command, bare) for _ in range(9))
        yield "until it listens", "", mark(f"{seconds:.2f} s", seconds <= 0.5), "0.5 s"


def megabytes(process, field):
    return int(re.search(rf"{field}:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) / 1024


def memory(options):
    async def pieces():
        for _ in range(1024):
            yield bytes(2**20)

    async def transfer(session):
        async with session.post("/upload", data=pieces()) as answer:
            assert await answer.json() == 2**30
        async with session.get("/download/1024") as answer:
            await asyncio.sleep(2)  # a reader that is slow at first
            assert sum([len(piece) async for piece in answer.content.iter_any()]) == 2**30

    async def streams(session):
        async def listen(number):
            await asyncio.sleep(number / 400)
            async with session.request("POST" if number % 2 else "GET", "/ticks") as answer:
                for _ in range(2 * 15):
                    assert answer.status == 200 and await answer.content.readline()

        await asyncio.gather(*map(listen, range(2000)))

    async def run(url, work):
        async with aiohttp.ClientSession(url, connector=aiohttp.TCPConnector(limit=0)) as session:
            await work(session)

    for label, work in (("1 GB up and down", transfer), ("2,000 open streams", streams)):
        with server(BARE) as bare, fronts.ours(bare) as front, pinned(SERVER_CORE):
            uvloop.run(run(front.url, work))
            peak = megabytes(front, "VmHWM")
        yield f"{label}: peak resident", "", mark(f"{peak:.0f} MB", peak < 200), "200 MB"


def many_tasks(options):
    """Before two agents, the proxy remembers where each task is, until its tables are full."""

    async def send(url):
        async def one_by_one(caller):
            return sum([bool(await caller.send(0, False)) for _ in range(MOST_NAMES // 20)])

        async with aiohttp.ClientSession() as session:
            return sum(await asyncio.gather(*(one_by_one(Caller(session, url)) for _ in range(20))))

    with server(AGENT) as one, server(AGENT) as other, fronts.ours(one, other) as front, pinned(SERVER_CORE):
        tasks, sizes = 0, [megabytes(front, "VmRSS")]
        yield "resident at the start", "", f"{sizes[0]:.0f} MB", ""
        for turn in range(4):
            tasks += uvloop.run(send(front.url))
            sizes.append(megabytes(front, "VmRSS"))
            size = mark(f"{sizes[-1]:.0f} MB", turn < 3 or sizes[-1] <= 1.02 * sizes[-2])
            yield f"after {tasks:,} tasks", "", size, "within 2% of the last" if turn == 3 else ""


def main():
    parts = {
        part.__name__: part
        for part in (
            agents,
            tck,
            model,
            real_model,
            cpu,
            prefixes,
            scaling,
            ailing,
            cost,
            pieces,
            weight,
            memory,
            many_tasks,
        )
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--seed", type=int, default=0)
    about = "a real one on loopback: its URL and model, the callers that fill it, and an answer's seconds"
    parser.add_argument("--model-server", nargs=4, metavar=("URL", "MODEL", "CALLERS", "SECONDS"), help=about)
    parser.add_argument(
        "--earlier", metavar="FOLDER", help="another checkout, synced, whose costs stand beside"
    )
    add_tck_options(parser)
    options = parser.parse_args()
    for name in options.parts:
        show(name, ["", "bare", "through the proxy", "target"], list(parts[name](options)))


if __name__ == "__main__":
    main()
