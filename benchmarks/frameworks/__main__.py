"""Guard each agent framework as the manual says, and check it: python -m benchmarks.frameworks

It installs the current release of each into an environment of its own, and needs uv for that.
"""

import argparse
import asyncio
import json
import os
import re
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from uuid import uuid4

import httpx

from benchmarks.frameworks.callers import TIME_LEFT
from benchmarks.frameworks.model import HINT, SLOTS
from benchmarks.support.rig import LOAD_CORE, SERVER_CORE, mark, show
from benchmarks.support.tck import add_tck_options, compare, tck_results
from spillgate.lab.load import run_load
from spillgate.lab.plan import UNIQUE, Step, Stream
from spillgate.lab.process import pinned, serve, serve_asgi

ROOT = Path(__file__).parents[2]
IN_TIME = 5.0  # seconds
CALM, SETTLE, FLOOD = 5, 10, 35
QUIET = {
    "OTEL_SDK_DISABLED": "true",
    "FASTMCP_CHECK_FOR_UPDATES": "off",
    "PYDANTIC_AI_NO_BANNER": "1",
    "PYTHONWARNINGS": "ignore",
    "PYTHONDONTWRITEBYTECODE": "",
}


class Framework(NamedTuple):
    heading: str  # in the manual
    packages: list[str]
    protocol: str
    caller: str


FRAMEWORKS = {
    "adk": Framework("Google ADK", ["google-adk[a2a,mcp]", "openai"], "1.0", "adk"),
    "adk-0.3": Framework("Google ADK", ["google-adk[a2a,mcp]", "openai", "a2a-sdk<1"], "0.3", "adk"),
    "strands": Framework("Strands", ["strands-agents[a2a,openai]"], "0.3", "strands"),
    "maf": Framework(
        "Microsoft Agent Framework",
        ["agent-framework-a2a>=1.0.0b0", "agent-framework-openai", "a2a-sdk[http-server]", "mcp", "tenacity"],
        "1.0",
        "maf",
    ),
    "pydantic": Framework(
        "Pydantic AI", ["pydantic-ai-slim[openai,mcp]", "fasta2a[pydantic-ai]", "httpx"], "1.0", "pydantic"
    ),
    "fastmcp": Framework("FastMCP", ["fastmcp[tasks]", "openai"], "mcp", "fastmcp"),
}


def request_for(protocol, script, how, message_id=None):
    """A call's path, headers and body. `how` is "background", or "wait" for an answer with the result."""
    headers = {"Content-Type": "application/json", "Accept": "application/json, text/event-stream"}
    message = {"messageId": message_id or str(uuid4())}
    if protocol == "mcp":
        version, prefix = "2026-07-28", "io.modelcontextprotocol/"
        able = {"extensions": {prefix + "tasks": {}}} if how == "background" else {}
        meta = {prefix + "protocolVersion": version, prefix + "clientCapabilities": able}
        method, params = "tools/call", {"name": "ask", "arguments": {"question": script}, "_meta": meta}
        headers |= {"MCP-Protocol-Version": version, "Mcp-Method": method, "Mcp-Name": "ask"}
    elif protocol == "0.3":
        message |= {"role": "user", "parts": [{"kind": "text", "text": script}]}
        method = "message/send" if how == "background" else "message/stream"
        params = {"message": message, "configuration": {"blocking": how != "background"}}
    else:
        message |= {"role": "ROLE_USER", "parts": [{"text": script}]}
        method = "SendMessage" if how == "background" else "SendStreamingMessage"
        params = {"message": message, "configuration": {"returnImmediately": how == "background"}}
        headers["A2A-Version"] = protocol
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
    return "/mcp" if protocol == "mcp" else "/", headers, body.encode()


def fault_in(answer):
    done = b'"TASK_STATE_COMPLETED"' in answer or b'"completed"' in answer or b'"isError":false' in answer
    return None if done else "it did not complete"


class Trial:
    """One framework, installed. Each of its checks yields rows of a name, a figure and a target."""

    def __init__(self, framework, folder, options):
        self.framework, self.folder, self.options = framework, folder, options
        self.python = str(folder / "bin/python")
        subprocess.run(["uv", "venv", "--quiet", "--clear", folder], check=True)
        self._install(*framework.packages, "uvicorn[standard]")
        self.before = self._versions()
        self._install("--editable", ROOT if framework.caller in ("pydantic", "fastmcp") else f"{ROOT}[a2a]")

    def _install(self, *packages):
        subprocess.run(["uv", "pip", "install", "--quiet", "--python", self.python, *packages], check=True)

    def _versions(self):
        listed = subprocess.check_output(
            ["uv", "pip", "list", "--quiet", "--python", self.python, "--format=json"]
        )
        return {each["name"]: each["version"] for each in json.loads(listed)}

    @contextmanager
    def serving(self, set_up):
        """Yields the agent's URL and the model's."""
        with serve_asgi("benchmarks.frameworks.model:app", core=LOAD_CORE) as model:
            command = [self.python, "-m", "benchmarks.frameworks.served", self.framework.heading, set_up]
            with serve(
                [*command, "{port}", str(model.port)], env=QUIET, core=SERVER_CORE, ready_path="/counts"
            ) as agent:
                try:
                    yield f"http://localhost:{agent.port}", model.url  # as its card has it
                except Exception:
                    print(agent.output()[-3000:])
                    raise

    def call(self, url, script, count, client):
        command = [self.python, "-m", "benchmarks.frameworks.callers", self.framework.caller, url, script]
        ran = subprocess.run(
            [*command, str(count), client], env=os.environ | QUIET, capture_output=True, timeout=120
        )
        if ran.returncode:
            raise RuntimeError(ran.stderr.decode()[-3000:])
        answers = json.loads(ran.stdout.splitlines()[-1])
        if not any("Fine." in each for each in answers):
            print(f"no call was served: {answers[0][:1000]}")
        return answers

    def post(self, url, script, how, count=1):
        async def together():
            async with httpx.AsyncClient(timeout=20) as client:
                requests = (request_for(self.framework.protocol, script, how) for _ in range(count))
                return await asyncio.gather(
                    *(
                        client.post(url + path, headers=headers, content=body)
                        for path, headers, body in requests
                    )
                )

        return asyncio.run(together())

    def install(self):
        after = self._versions()
        main = self.framework.packages[0].partition("[")[0].partition(">")[0]
        yield (
            "versions",
            ", ".join(f"{name} {after[name]}" for name in (main, "a2a-sdk", "fasta2a") if name in after),
            "",
        )
        changed = [name for name, version in self.before.items() if after.get(name) != version]
        yield "packages that installing ours changed", mark(len(changed), not changed), "0"

    def limit(self):
        with self.serving("bare") as (url, model):
            self.post(url, "3", "background", 24)
            time.sleep(3)
            yield (
                "bare, 24 background tasks: most at the model",
                httpx.get(model + "/healthz").json()["most"],
                "",
            )
        with self.serving("four") as (url, model):
            answers = self.post(url, "3", "background", 24)
            time.sleep(10)
            counts, most = httpx.get(url + "/counts").json(), httpx.get(model + "/healthz").json()["most"]
            own = self.call(url, "3", 24, "stock")
            own_most, left = httpx.get(model + "/healthz").json()["most"], httpx.get(url + "/counts").json()
        admitted = sum(each.status_code == 200 for each in answers)
        status = 503 if self.framework.protocol == "mcp" else 429
        hinted = sum(each.status_code == status and "retry-after" in each.headers for each in answers)
        served = sum("Fine." in each for each in own)
        refused = sum(bool(re.search(r"\b429\b|overload", each)) for each in own if "Fine." not in each)
        yield "limit 4, 24 background tasks: most at the model", mark(most, most == 4), "4"
        yield (
            "  stored; admitted",
            mark(f"{counts['stored']}; {admitted}", counts["stored"] == admitted),
            "equal",
        )
        yield f"  {status} with a hint", mark(hinted, hinted == 24 - admitted > 0), "all others"
        yield "  in flight afterwards", mark(counts["in_flight"], not counts["in_flight"]), "0"
        good = own_most <= 4 and served + refused == 24 and served and not left["in_flight"]
        yield (
            "  24 by its own client: most; served; refused",
            mark(f"{own_most}; {served}; {refused}", good),
            "4; 24 in all",
        )

    def context(self):
        cases = [("trusting", "model"), ("trusting", "tool"), ("trusting, mcp", "mcp")]
        for set_up, callee in cases[:1] if self.framework.protocol == "mcp" else cases:
            with self.serving(set_up) as (url, model):
                self.post(url, "0 tool", "wait")  # a shared session might keep this first call's context
                httpx.get(model + "/healthz")
                answers = self.call(url, "0.1 tool" if callee != "model" else "0.1", 5, "ours")
                record, counts = httpx.get(model + "/healthz").json(), httpx.get(url + "/counts").json()
            tier, left = record["seen"].get(callee, (None, None))
            good = (
                tier == "sheddable_plus"
                and 0 < (left or 0) < TIME_LEFT
                and all("Fine." in each for each in answers)
            )
            yield (
                f"tier and deadline at the {callee}",
                mark(f"{tier}, {left and round(left)} s", good),
                "the caller's",
            )
            equal = counts["tokens"] == record["tokens"] > 0
            yield (
                "  tokens charged; counted by the model",
                mark(f"{counts['tokens']}; {record['tokens']}", equal),
                "equal",
            )

    def failure(self):
        with self.serving("default") as (url, _):
            text = self.post(url, "refuse", "wait")[0].text
        told = f"overloaded. Try again in {HINT} s." in text and "retryAfterMs" in text
        yield "a refused model call: the caller is told", mark("yes" if told else "no", told), "yes"

    def flood(self):
        sizes = [("", SLOTS), *([(", one worker", 1)] if self.framework.caller == "pydantic" else [])]
        for workers, capacity in sizes:
            for guard, runs in (("bare", 1), ("default", self.options["runs"])):
                shares = [self._flood(guard + workers, capacity, seed) for seed in range(runs)]
                early, settled = (", ".join(f"{each[column]:.0%}" for each in shares) for column in (0, 1))
                yield f"3x, {guard}{workers}: in time, first {SETTLE} s", early, ""
                met = guard == "bare" or min(each[1] for each in shares) >= 0.9
                yield "  afterwards", mark(settled, met), "" if guard == "bare" else "90%"

    def _flood(self, set_up, capacity, seed):
        path, headers, body = request_for(self.framework.protocol, "1", "wait", UNIQUE)
        steps = [Step(0.7 * capacity, CALM), Step(3 * capacity, FLOOD * (2 if capacity == 1 else 1))]
        load = Stream(
            method="POST", path=path, headers=[*headers.items()], body=body, judge=fault_in, steps=steps
        )
        with self.serving(set_up) as (url, _):
            self.post(url, "0", "wait")  # frameworks load much at their first task
            with pinned(LOAD_CORE):
                run = run_load(url, [load], timeout=IN_TIME, seed=seed)
        return [run.summary(*span).goodput / capacity for span in ((CALM, CALM + SETTLE), (CALM + SETTLE,))]

    def tck(self):
        if (folder := self.options.get(self.framework.protocol)) is None:
            return
        results = []
        for guard in ("bare", "default"):
            with self.serving(guard) as (url, _):
                results.append(tck_results(folder, self.framework.protocol, url))
        passed, different = compare(*results)
        yield f"TCK, {len(results[0])} tests: passed bare; guarded", f"{passed[0]}; {passed[1]}", ""
        yield "  with another result", mark(", ".join(different) or "0", passed[0] and not different), "0"


def main():
    parts = ["install", "limit", "context", "failure", "flood", "tck"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=FRAMEWORKS, default=list(FRAMEWORKS))
    parser.add_argument("--parts", nargs="+", choices=parts, default=parts)
    parser.add_argument("--runs", type=int, default=2, help="of each guarded flood")
    add_tck_options(parser)
    options, missed = vars(parser.parse_args()), False
    for name in options["only"]:
        with TemporaryDirectory(prefix="spillgate-") as folder:
            trial = Trial(FRAMEWORKS[name], Path(folder), options)
            rows = [row for part in options["parts"] for row in getattr(trial, part)()]
        show(name, ["", "measured", "target"], rows)
        missed |= any("MISS" in str(figure) for _, figure, _ in rows)
    raise SystemExit(missed)


if __name__ == "__main__":
    main()
