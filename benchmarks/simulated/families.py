"""Workloads for the simulator. Each is built from a seed, so that no figure rests on one lucky case."""

from dataclasses import replace
from random import Random

from benchmarks.simulated.services import AFTER, CALM, FLOOD, Service, log_uniform
from spillgate import Criticality
from spillgate.lab.sim.scenario import Bottleneck, Change, RouteSpec, Scenario, Trace


def flood(service):
    return service.scenario((service.calm, CALM), (service.flood, FLOOD), measure_from=CALM)


def cold_flood(service):
    return service.scenario((service.flood, FLOOD))


def calm(service):
    return service.scenario((service.calm, FLOOD))


def recovery(service):
    steps = (service.calm, CALM), (service.flood, FLOOD), (service.calm, 4 * AFTER)
    return service.scenario(*steps, measure_from=CALM + FLOOD)


def tight(seed):
    random = Random(seed)
    service = Service.draw(seed)
    pool = Bottleneck(kind="pool", size=random.randint(1, 3))
    return flood(replace(service, bottleneck=pool, timeout=3 * service.service_time))


def unbounded(seed, disturb):
    """A service with no bottleneck, disturbed after 100 service times. Its callers are very patient."""
    random = Random(seed)
    time = log_uniform(random, 0.005, 10)
    rate = log_uniform(random, 2, 200) / time
    spread = log_uniform(random, 0.1, 2)
    route = RouteSpec(name="work", service_time=time, spread=spread, rate=rate, timeout=max(2, 200 * time))
    return Scenario(duration=600 * time, routes=[route], changes=disturb(100 * time, time, rate))


def slower(factor, over=0):
    return lambda at, time, rate: [Change(at=at, over=over * time, route="work", service_time=factor * time)]


def flapping(at, time, rate):
    return [
        Change(at=at + 50 * n * time, route="work", service_time=time * (1, 5)[n % 2]) for n in range(1, 10)
    ]


def tenfold(at, time, rate):
    return [Change(at=at, route="work", rate=10 * rate)]


def pauses(at, time, rate):
    return [Change(at=at + n * max(1, 50 * time), pause=0.2) for n in range(10)]


DISTURBANCES = {
    "3x slower": slower(3),
    "10x slower": slower(10),
    "creeps to 10x": slower(10, over=400),
    "flaps": flapping,
    "tenfold traffic": tenfold,
    "200 ms pauses": pauses,
}


def middling(seed):
    """A service with 10 to 100 slots, for the long runs."""
    random = Random(seed)
    service = Service.draw(seed)
    bottleneck = service.bottleneck.model_copy(update={"size": round(log_uniform(random, 10, 100))})
    time = log_uniform(random, 0.5, 5)
    timeout = time * service.timeout / service.service_time
    return replace(service, bottleneck=bottleneck, service_time=time, timeout=timeout)


def hour(seed):
    service = middling(seed)
    return service.scenario((0.5, CALM), (2, 3600 / service.service_time), measure_from=CALM)


def changed(scenario, change):
    return scenario.model_copy(update={"changes": [*scenario.changes, change]})


def slow_ramp(seed):
    service = middling(seed)
    time = service.service_time
    ramp = Change(at=CALM * time, over=1500 * time, route="work", rate=2 * service.capacity)
    return changed(service.scenario((0.5, CALM + 1500), measure_from=CALM), ramp)


def resized(seed, load, factor):
    service = middling(seed)
    size = round(service.bottleneck.size * factor)
    scenario = service.scenario((0.5, CALM), (load, 100 + 2 * FLOOD), measure_from=CALM + 100)
    return changed(scenario, Change(at=scenario.measure_from, bottleneck="core", size=size))


LONG_RUNS = {
    "an hour at 2x": hour,
    "a slow ramp to 2x": slow_ramp,
    "capacity falls to a third, at 0.7x": lambda seed: resized(seed, 0.7, 1 / 3),
    "capacity falls to a third, at 2x": lambda seed: resized(seed, 2, 1 / 3),
    "capacity quadruples, at 6x": lambda seed: resized(seed, 6, 4),
}


def flooded(routes, pool, time, factor, bystanders=(), changes=()):
    """`routes` on one pool, calm at half of its capacity and then flooded."""
    rates = [Change(at=CALM * time, route=route.name, rate=2 * factor * route.rate) for route in routes]
    return Scenario(
        duration=(CALM + FLOOD) * time,
        measure_from=CALM * time,
        bottlenecks={"pool": Bottleneck(kind="pool", size=pool)},
        routes=[*routes, *bystanders],
        changes=[*rates, *changes],
    )


def pooled(name, time, rate, timeout, **more):
    return RouteSpec(name=name, service_time=time, rate=rate, timeout=timeout, bottleneck="pool", **more)


def bystander(time=0.005, rate=50):
    return RouteSpec(name="bystander", service_time=time, rate=rate, timeout=max(2, 10 * time))


def agent():
    return flooded([pooled("work", 10, 1, 60)], 20, 10, 3, [bystander(0.001, 60)])


def many_routes(count):
    random = Random(count)
    times = [log_uniform(random, 0.02, 0.2) for _ in range(count)]
    routes = [pooled(f"work {n}", time, 10 / sum(times), 2) for n, time in enumerate(times)]
    return flooded(routes, 20, 0.1, 4, [bystander()])


def streams_beside():
    return flooded([pooled("work", 0.05, 100, 2)], 10, 0.1, 4, [bystander(10, 10)])


def streams_within():
    routes = [pooled("work", 0.1, 100, 2), pooled("work streams", 5, 2, 30)]
    return flooded(routes, 40, 0.5, 3, [bystander()])


def hung_route():
    hangs = RouteSpec(name="hangs", service_time=0.05, rate=50, timeout=2)
    change = Change(at=10, route="hangs", service_time=1000)
    return flooded([pooled("work", 0.05, 100, 2)], 10, 0.1, 3, [bystander(), hangs], [change])


def stalling(time, seed=0):
    """The host stops the process for a quarter of the time, about 30 ms at once."""
    random = Random(seed)
    stalls = [Change(at=random.uniform(0, 33), pause=random.expovariate(1 / 0.03)) for _ in range(280)]
    return flooded([pooled("work", 0.05, 100, 2)], 10, 0.1, 4, [bystander(time, 200)], stalls)


MIXES = {
    "agent tasks among polls": (agent, 0.9),
    "8 routes on one pool": (lambda: many_routes(8), 0.85),
    "40 routes on one pool": (lambda: many_routes(40), 0.85),
    "long streams beside the pool": (streams_beside, 0.85),
    "long streams in the pool": (streams_within, 0.85),
    "one route hangs": (hung_route, 0.85),
    "the process stalls a quarter of the time": (lambda: stalling(0.005), 0.85),
}


def fan_out(pool, warm):
    """1,000 calls of 100 ms that can all finish in half of their stated deadline."""
    shape = {"name": "work", "service_time": 0.1, "spread": 0.2, "bottleneck": "pool", "send_deadline": True}
    timeout = 2 * (0.1 * 1000 / pool + 0.1)
    routes = [RouteSpec(**shape, timeout=timeout, at_once=1000, start=5)]
    routes += [RouteSpec(**shape, timeout=timeout, rate=10)] if warm else []
    pools = {"pool": Bottleneck(kind="pool", size=pool)}
    return Scenario(duration=5.1, measure_from=5, bottlenecks=pools, routes=routes)


def closed_loop(time):
    route = RouteSpec(name="work", service_time=time, callers=50, timeout=30 * time, bottleneck="pool")
    return Scenario(
        duration=FLOOD * time, bottlenecks={"pool": Bottleneck(kind="pool", size=10)}, routes=[route]
    )


BURSTS = {
    "1,000 at once on 10 slots, cold": lambda: fan_out(10, warm=False),
    "1,000 at once on 10 slots, warm": lambda: fan_out(10, warm=True),
    "1,000 at once on 1,000 slots, warm": lambda: fan_out(1000, warm=True),
    "50 closed-loop callers, 50 ms": lambda: closed_loop(0.05),
    "50 closed-loop callers, 2 s": lambda: closed_loop(2),
}


def long_sheddable(critical_time, same_route):
    low = pooled("work", 60, 1.4, 300, criticality=Criticality.SHEDDABLE)
    name = "work" if same_route else "urgent"
    high = pooled(name, critical_time, 10 / critical_time, 10 * critical_time)
    pools = {"pool": Bottleneck(kind="pool", size=20)}
    return Scenario(duration=7200, measure_from=1800, bottlenecks=pools, routes=[low, high])


TIERS = {
    "critical 1 s, its own route": lambda: long_sheddable(1, same_route=False),
    "critical 1 s, the same route": lambda: long_sheddable(1, same_route=True),
    "critical 60 s, the same route": lambda: long_sheddable(60, same_route=True),
}


def llm_trace(path):
    """The trace holds no latency, so a request takes 0.5 s plus its generated tokens at 40 a second."""
    trace = Trace(file=path, work="GeneratedTokens", work_scale=1 / 40)
    return Scenario(
        duration=3600, routes=[RouteSpec(name="work", service_time=0.5, spread=0, timeout=600, trace=trace)]
    )
