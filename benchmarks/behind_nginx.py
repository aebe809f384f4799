"""The manual's set-ups behind nginx, untuned: python -m benchmarks.behind_nginx"""

import asyncio
import os
import re
import signal
import sys
from collections import Counter
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

import aiohttp

from benchmarks.apps.lasting import SECONDS
from benchmarks.apps.others import WORK
from benchmarks.support.rig import LOAD_CORE, SERVER_CORE, chosen, mark, offer, show, stream
from spillgate.lab.process import HOST, free_port, serve

PYTHON = sys.executable, "-m"
APPS = "benchmarks.apps.lasting"
WORKERS, CALM, FLOOD, RUNS = 4, 3, 20, 3
STAMP = 'proxy_set_header X-Request-Start "t=${msec}";'


@contextmanager
def nginx(ports, more="", cap=2000):
    """The recipe of docs/balancers.md."""
    (config,) = re.findall(r"```nginx\n(.*?)```", Path("docs/balancers.md").read_text(), re.DOTALL)
    moved = {"8000": ports[0], "8001": ports[-1]}
    config = re.sub(r"\b800[01]\b", lambda found: str(moved[found[0]]), config)
    config = config.replace(" 8080;", f" {HOST}:{(port := free_port())}; {more}")
    if len(ports) == 1:  # there is no other server to try
        config = config.replace("proxy_intercept_errors on;", "")
    config = config.replace("everyone 2000", f"everyone {cap}")
    config = config.replace("http {", "http { access_log off; client_body_temp_path .; proxy_temp_path .;")
    with TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(f"daemon off; master_process off; pid nginx.pid; {config}")
        with serve(
            ["nginx", "-p", folder, "-c", "nginx.conf", "-e", "stderr"], core=LOAD_CORE, port=port
        ) as front:
            yield front


def _django(app, more, cap=2000):
    command = [
        *PYTHON,
        "gunicorn",
        "-b",
        f"{HOST}:{{port}}",
        "-w",
        str(WORKERS),
        f"benchmarks.apps.others:{app}()",
    ]
    with serve(command, core=SERVER_CORE) as service, nginx([service.port], more, cap) as front:
        steps = (0.7 * WORKERS / WORK, CALM), (3 * WORKERS / WORK, FLOOD)
        return offer(front.url, stream("work", *steps, keep_alive=False)).summary(CALM)


def sync_django():
    yield "sync Django at 3x, in each run", "goodput/s", "of the cap's", "unanswered"
    caps = {cap: _django("django_app", "", cap) for cap in (WORKERS + 2, 3 * WORKERS, 8 * WORKERS)}
    best = max(caps, key=lambda cap: caps[cap].goodput)
    runs = [("bare", _django("django_app", "")), (f"nginx's cap of {best}", caps[best])]
    for name, each in [*runs, *(("Spillgate", _django("guarded_django", STAMP)) for _ in range(RUNS))]:
        share = each.goodput / caps[best].goodput
        yield (
            name,
            f"{each.goodput:.1f}",
            mark(f"{share:.0%}", share >= 0.9 or name == "bare"),
            f"{1 - each.served - each.refused:.1%}",
        )


def _start(kind, port, env, stack):
    """One node. The proxy's upstream runs on, so only what SIGTERM is sent to is returned."""
    if kind == "gunicorn":
        options = "-k", "spillgate.server.gunicorn.Worker", "--threads", "100", "-b", f"{HOST}:{port}"
        command = [*PYTHON, "gunicorn", *options, f"{APPS}:wsgi"]
    elif kind == "spillgate run":
        command = [*PYTHON, "spillgate", "run", f"{APPS}:agent", "--factory", "--port", "{port}"]
    else:
        bare = [*PYTHON, "uvicorn", f"{APPS}:agent", "--factory", "--port", "{port}"]
        upstream = stack.enter_context(serve(bare, env=env | {"SPILLGATE_MODE": "off"}))
        command = [*PYTHON, "spillgate", "proxy", upstream.url, "--port", "{port}"]
    return stack.enter_context(serve(command, env=env, port=port))


class Callers:
    """They resend only what was refused with the promise that no work began."""

    def __init__(self, client):
        self.client, self.counts = client, Counter()

    async def _post(self, path, **options):
        for _ in range(30):
            async with self.client.post(path, **options) as answer:
                if "spillgate-refused" not in answer.headers:
                    return answer.raise_for_status() or await answer.read()
            self.counts["resent"] += 1
        raise aiohttp.ClientError

    async def stream(self):
        return (await self._post(f"/stream?{uuid4().hex}")).count(b"word") == SECONDS

    async def task(self):
        message = {"messageId": uuid4().hex, "role": "ROLE_USER", "parts": [{"text": uuid4().hex}]}
        params = {"message": message, "configuration": {"returnImmediately": True}}
        call = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
        return b'"task"' in await self._post("/", json=call, headers={"a2a-version": "1.0"})

    async def subscribe(self):
        async with self.client.get("/events") as answer:
            return b"tick" in await answer.read()

    async def talk(self):
        async with self.client.ws_connect("/talk", heartbeat=20) as link:
            return (await link.receive()).data == 1012

    async def count(self, call):
        try:
            is_right = await call()
        except (aiohttp.ClientError, OSError):
            is_right = False
        self.counts["lasting" if call in (self.subscribe, self.talk) else "work", is_right] += 1


async def _roll(kind):
    with TemporaryDirectory() as folder, ExitStack() as stack:
        env, ports = {"NOTES": f"{folder}/notes"}, (free_port(), free_port())
        nodes = [await asyncio.to_thread(_start, kind, port, env, stack) for port in ports]
        front, has_agent = stack.enter_context(nginx(ports, "proxy_buffering off;")), kind != "gunicorn"
        unlimited = {
            "connector": aiohttp.TCPConnector(limit=0),
            "timeout": aiohttp.ClientTimeout(10 * SECONDS),
        }
        async with aiohttp.ClientSession(front.url, **unlimited) as client, asyncio.TaskGroup() as calls:
            callers = Callers(client)
            for call in [callers.subscribe] * 2 + [callers.talk] * 2 * has_agent:
                calls.create_task(callers.count(call))
                await asyncio.sleep(0.2)

            async def keep_calling():
                for number in count():
                    calls.create_task(
                        callers.count(callers.task if has_agent and number % 3 == 0 else callers.stream)
                    )
                    await asyncio.sleep(1)

            calling = calls.create_task(keep_calling())
            for old in nodes:
                await asyncio.sleep(10)
                os.kill(old.pid, signal.SIGTERM)
                await asyncio.to_thread(os.waitid, os.P_PID, old.pid, os.WEXITED | os.WNOWAIT)
                await asyncio.to_thread(_start, kind, old.port, env, stack)
            calling.cancel()
            await asyncio.sleep(SECONDS + 2)
        notes, counts = Counter(Path(env["NOTES"]).read_text().splitlines()), callers.counts
    sent = counts["work", True] + counts["work", False]
    lost = max(counts["work", False], sent - sum(note.startswith("ended") for note in notes))
    doubled, unclean = sum(each > 1 for each in notes.values()), counts["lasting", False]
    return kind, sent, *(mark(str(each), not each) for each in (lost, doubled, unclean)), counts["resent"]


def rolling_restart():
    """The three mostly wait, so they run side by side."""
    yield "two nodes", "calls", "lost", "done twice", "subscriptions not closed cleanly", "refused and resent"

    async def roll_all():
        return await asyncio.gather(*map(_roll, ("spillgate run", "spillgate proxy", "gunicorn")))

    yield from asyncio.run(roll_all())


def main():
    for part in chosen(__doc__, sync_django, rolling_restart):
        columns, *rows = part()
        show(part.__name__, columns, rows)


if __name__ == "__main__":
    main()
