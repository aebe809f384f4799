"""Fair shares and quotas on real servers and a real Redis: python -m benchmarks.tenants"""

import json
import resource
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from random import Random
from statistics import median

import redis

from benchmarks.apps.tenanted import SLOTS
from benchmarks.support.redis_server import RedisServer
from benchmarks.support.rig import chosen, mark, offer, server, show, stream
from spillgate import Shedder, Tenant
from spillgate.admission.request import Request
from spillgate.lab.load import run_load

TOKEN_QUOTA = {"*": {"quotas": {"tokens": 1000}}}  # 100 requests a second


def service(tenants=None, fleet=None):
    env = {"TENANTS": json.dumps(tenants or {})} | ({"FLEET": fleet} if fleet else {})
    return server("benchmarks.apps.tenanted:app", env=env)


def calls(tenant, route, *steps, connections=20):
    return stream(route, *steps, name=tenant, headers=[("X-Tenant", tenant)], connections=connections)


def near(name, value, target, tolerance):
    return name, mark(f"{value:.3g}", abs(value / target - 1) <= tolerance), f"{target:.3g} ± {tolerance:.0%}"


def runaway():
    """The polite tenants count from the flood's first moment, and goodput from 3 s into it."""
    for route in ("pool", "cpu"):
        polite = [calls(f"polite {n}", route, (10, 15)) for n in range(9)]
        with service() as guarded:
            run = offer(guarded.url, calls("runaway", route, (0, 3), (2000, 12), connections=1500), *polite)
        served = sum(run.summary(3, stream=each.name).served for each in polite) / len(polite)
        goodput = run.summary(6).goodput / 200
        yield f"{route}: polite tenants served", mark(f"{served:.2%}", served >= 0.995), "99.5%"
        yield "  goodput, of the nominal 200/s", mark(f"{goodput:.0%}", goodput >= 0.95), "95%"


def shares():
    """Each of two tenants asks for twice the pool, in requests of 20 ms and of 400 ms."""
    costs = {"cheap": 0.02, "dear": 0.4}
    for cheap, dear in ((1, 1), (3, 1), (1, 3)):
        with service({"cheap": {"weight": cheap}, "dear": {"weight": dear}}) as guarded:
            loads = (calls(name, f"slots/{cost}", (2 * SLOTS / cost, 25)) for name, cost in costs.items())
            run = offer(guarded.url, *loads)
        used = {name: run.summary(8, stream=name).goodput * cost for name, cost in costs.items()}
        yield near(
            f"slot-seconds, cheap to dear, at weights {cheap}:{dear}",
            used["cheap"] / used["dear"],
            cheap / dear,
            0.1,
        )


def cpu():
    """Use is the 5 ms that each served request burns; the framework's own time is charged on top of that."""
    for route in ("cpu", "cpu-def"):
        with service({"*": {"quotas": {"cpu_seconds": 0.2}}}) as guarded:
            run = offer(guarded.url, calls("a", route, (150, 12)))
        yield near(f"CPU-seconds a second on /{route}", run.summary(2).goodput * 0.005, 0.2, 0.15)


def _goodput(url, rate):
    return run_load(url, [calls("a", "tokens", (rate, 30))]).summary().goodput


def fleet():
    with ExitStack() as stack:
        store = stack.enter_context(RedisServer())
        urls = [stack.enter_context(service(TOKEN_QUOTA, store.url)).url for _ in range(4)]
        with ProcessPoolExecutor(4) as testers:
            used = 10 * sum(testers.map(_goodput, urls, [340, 20, 20, 20]))
    yield near("tokens a second, 4x load skewed 85/5/5/5", used, 1000, 0.1)


def outages():
    """Three rounds of four 3 s phases. Each figure is the median round's."""
    phases = "up", "frozen", "killed", "restarted empty"
    with RedisServer() as store, service(TOKEN_QUOTA, store.url) as guarded:

        def disturb():
            for step in (store.freeze, store.kill, store.start, lambda: None) * 3:
                time.sleep(3)
                step()

        disturbing = threading.Thread(target=disturb)
        disturbing.start()
        run = offer(guarded.url, calls("a", "tokens", (300, 36)))
        disturbing.join()
    p99 = {
        name: median(run.summary(at, at + 3).p99 for at in range(3 * n, 36, 12))
        for n, name in enumerate(phases)
    }
    yield "errors", mark(run.summary().error, not run.summary().error), "0"
    for name in phases[1:]:
        ratio = p99[name] / p99["up"]
        yield f"p99 with Redis {name}, to before", mark(f"{ratio:.2f}x", ratio <= 1.1), "1.1x"


def decision_time(tenants):
    """Seconds for one request to queue and another to be released and replaced, with every tenant waiting."""
    gate, random = Shedder(limit=10, max_wait=1e6).driver.gate, Random(0)
    requests = [Request(tenant=str(n % tenants)) for n in range(10_010)]
    running = [gate.offer(request, 0.0) for request in requests][:10]
    began = time.perf_counter()
    for step in range(1, 20_001):
        permit = running.pop(random.randrange(10))
        gate.offer(permit.request, step / 1000)
        gate.release(permit, step / 1000)
        running.append(gate.outbox.pop().answer)
    return (time.perf_counter() - began) / 20_000


def _added_memory():
    gate = Shedder(tenants={"*": Tenant(quotas={"tokens": 1, "slot_seconds": 1})}).driver.gate
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    for number in range(1_000_000):
        gate.release(gate.offer(Request(tenant=f"tenant-{number:029}"), number / 1e4), number / 1e4)
    return (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024


def many():
    with ProcessPoolExecutor(1) as fresh:
        added = fresh.submit(_added_memory).result()
    yield "memory added by a million tenants with two quotas", mark(f"{added:.0f} MB", added < 50), "50 MB"
    pairs = [(decision_time(10), decision_time(10_000)) for _ in range(5)]
    ratio = median(crowd / few for few, crowd in pairs)
    figure = f"{ratio:.2f}x of {median(few for few, _ in pairs) * 1e6:.0f} µs"
    yield "a decision at 10,000 active tenants, to 10", mark(figure, ratio <= 2), "2x"


def commands():
    """What one process's exchange for 2,000 active tenants asks of Redis."""
    with RedisServer() as store:
        shedder = Shedder(tenants={"*": Tenant(quotas={"requests": 5})}, fleet=store.url)
        shedder.driver.fleet_sync.periodic.running, client = True, redis.Redis(port=store.port)
        for _ in range(2):  # the first loads the script
            client.config_resetstat()
            for number in range(2000):
                with shedder.admit(tenant=f"tenant-{number}"):
                    pass
            shedder.driver.fleet_sync.exchange()
        stats, size = (
            client.info("commandstats"),
            client.memory_usage("spillgate:1:default:requests:tenant-7"),
        )
    for name in ("evalsha", "get", "set"):
        yield f"{name.upper()} calls", stats[f"cmdstat_{name}"]["calls"], ""
    yield "Redis's time for each bucket", f"{stats['cmdstat_evalsha']['usec'] / 2000:.1f} µs", ""
    yield "Redis's memory for each bucket", f"{size} bytes", ""


def main():
    for part in chosen(__doc__, runaway, shares, cpu, fleet, outages, many, commands):
        show(part.__name__, ["", "measured", "target"], list(part()))


if __name__ == "__main__":
    main()
