"""Services with real semaphores behind the real middleware, in virtual time. Each is built from a seed."""

import asyncio
import logging
from collections import defaultdict
from dataclasses import dataclass
from math import inf
from random import Random
from statistics import median

from benchmarks.apps import counter
from benchmarks.simulated.services import log_uniform
from spillgate import Shedder, ShedMiddleware
from tests.support.virtual import VirtualLoop, now

BARE, GUARDED = inf, None  # a guard is one of these, or a cap for each worker


@dataclass(slots=True)
class Visit:
    at: float
    path: str
    status: int = 0  # 0 if its caller gave up first
    heard: float = inf  # seconds to its first piece, its answer or its refusal


class Stage:
    """Callers, and the workers that they call. As on uvicorn, a hang-up cancels no handler."""

    def __init__(self, guard, seed, workers=1, **options):
        self.visits, self.seed = [], seed
        self.shedders = [Shedder(clock=now, **options) for _ in range(workers)]
        self._apps = [self._guarded(guard, shedder) for shedder in self.shedders]
        self._balancer, self._tasks = Random(seed), set()

    def _guarded(self, guard, shedder):
        async def app(scope, receive, send):
            await scope["handler"](receive, send)

        if guard is GUARDED:
            return ShedMiddleware(
                app, shedder=shedder, tenant="header:X-Tenant" if shedder.policy.tenants else None
            )
        return app if guard == BARE else counter.capped(app, guard)

    async def flow(self, path, steps, handler_for, patience, headers=()):
        """Poisson arrivals, by steps of (a second, seconds). Callers wait `patience` to hear something."""
        random, end = Random(f"{self.seed} {path} {headers}"), now()
        for rate, seconds in steps:
            end += seconds
            while rate and (gap := random.expovariate(rate)) < end - now():
                await asyncio.sleep(gap)
                self.call(path, handler_for(random), patience, headers)
            await asyncio.sleep(end - now())
        await asyncio.sleep(patience)

    def call(self, path, handler, patience, headers=()):
        self.visits.append(visit := Visit(now(), path))
        unread, status = [{"type": "http.request"}], []

        async def receive():
            if unread:
                return unread.pop()
            await asyncio.sleep(visit.at + patience - now())
            return await asyncio.Future() if visit.status else {"type": "http.disconnect"}

        async def send(message):
            status.extend([message["status"]] if "status" in message else [])
            is_news = "status" not in message and not message.get("body", b"").startswith(b":")
            if is_news and not visit.status and now() - visit.at <= patience:
                visit.status, visit.heard = status[0], now() - visit.at

        scope = {"type": "http", "method": "POST", "path": path, "headers": list(headers), "handler": handler}
        self._tasks.add(task := asyncio.create_task(self._balancer.choice(self._apps)(scope, receive, send)))
        task.add_done_callback(self._tasks.discard)

    def since(self, start, path=""):
        return [each for each in self.visits if each.at >= start and each.path.startswith(path)]

    def share(self, status=200, start=0, path=""):
        visits = self.since(start, path)
        return sum(each.status == status for each in visits) / len(visits)


def play(scene):
    logging.getLogger("spillgate").setLevel(logging.ERROR)
    try:
        with asyncio.Runner(loop_factory=VirtualLoop) as runner:
            return runner.run(scene)
    finally:
        logging.getLogger("spillgate").setLevel(logging.NOTSET)


def about(random, mean, sigma):
    return mean * random.lognormvariate(-(sigma**2) / 2, sigma)


def answering(work):
    async def handler(receive, send):
        await work()
        await send({"type": "http.response.start", "status": 200, "headers": []})
        await send({"type": "http.response.body", "body": b"done"})

    return handler


async def hold(slots, seconds):
    async with slots:
        await asyncio.sleep(seconds)


def holding(slots, time, sigma=0.5):
    def handler_for(random):
        seconds = about(random, time, sigma)
        return answering(lambda: hold(slots, seconds))

    return handler_for


async def onset(guard, seed, warm):
    """4x for 20 S on work of 2 to 20 s; callers wait 6 S. Gives the first refusal in S, the share unanswered,
    and the answers in time. `guard` may be a function of the pool's size."""
    random = Random(seed)
    time, size = log_uniform(random, 2, 20), round(log_uniform(random, 8, 100))
    sigma, calm, start = random.uniform(0.1, 0.7), random.uniform(0.3, 0.7), 60 * time * warm
    stage, capacity = Stage(guard(size) if callable(guard) else guard, seed), size / time
    steps = (calm * capacity, start), (4 * capacity, 20 * time)
    await stage.flow("/work", steps, holding(asyncio.Semaphore(size), time, sigma), 6 * time)
    flood = stage.since(start)
    first = min((each.at + each.heard for each in flood if each.status == 503), default=inf)
    ends = [each.at + each.heard for each in stage.visits if each.status == 200]
    return (
        (first - start) / time,
        stage.share(0, start),
        sum(start <= end < start + 20 * time for end in ends),
    )


async def own_semaphores(stage, random, time, patience):
    """Each request fans out under a semaphore of its own, and demand rises fivefold."""

    def handler_for(random):
        slots, times = asyncio.Semaphore(2), [about(random, time / 4, 0.5) for _ in range(8)]
        return answering(lambda: asyncio.gather(*(hold(slots, each) for each in times)))

    await stage.flow("/work", [(4 / time, 40 * time), (20 / time, 60 * time)], handler_for, patience)


async def hot_lock(stage, random, time, patience):
    """A lock for each key. One key turns hot, and gets a tenth to a half of the requests."""
    locks, rate, share = defaultdict(lambda: asyncio.Semaphore(1)), 20 / time, random.uniform(0.1, 0.5)

    def handler_for(random):
        key = "hot" if now() > 40 * time and random.random() < share else random.random()
        return holding(locks[key], time)(random)

    await stage.flow("/work", [(rate, 140 * time)], handler_for, patience)


async def long_polls(stage, random, time, patience):
    """A crowd arrives to wait on one event, which is set now and then."""
    news = asyncio.Event()

    async def publish():
        while True:
            await asyncio.sleep(random.uniform(0.2, 0.9) * patience)
            news.set()
            news.clear()

    publishing = asyncio.create_task(publish())
    steps = (20 / patience, 5 * patience), (400 / patience, 10 * patience)
    await stage.flow("/poll", steps, lambda _: answering(news.wait), patience)
    publishing.cancel()


async def busy_pool(stage, random, time, patience):
    """A pool at 0.85x, from the start or after a calmer time."""
    size = round(log_uniform(random, 2, 64))
    steps = (0.3 * size / time, random.choice([0, 40]) * time), (0.85 * size / time, 150 * time)
    await stage.flow("/work", steps, holding(asyncio.Semaphore(size), time, random.uniform(0.1, 1)), patience)


HEALTHY = own_semaphores, hot_lock, long_polls, busy_pool


async def served_in(situation, guard, seed):
    random, stage = Random(seed), Stage(guard, seed)
    time = log_uniform(random, 0.02, 5)
    await situation(stage, random, time, max(5, 20 * time))
    return stage.share()


class RemoteModel:
    """Its slots are on another machine, so no look can see who waits for them."""

    def __init__(self, slots):
        self._free, self._line = slots, []

    async def take(self):
        if self._free:
            self._free -= 1
            return
        self._line.append(turn := asyncio.get_running_loop().create_future())
        try:
            await turn
        except asyncio.CancelledError:
            self._line.remove(turn) if turn.cancelled() else self.give_back()
            raise

    def give_back(self):
        if turn := next((each for each in self._line if not each.done()), None):
            self._line.remove(turn)
            turn.set_result(None)
        else:
            self._free += 1


def chatting(model, prompt_time, prompt_sigma, answer_time=10.0):
    """Headers at once and a comment every second, as servers do. It stops when its caller leaves."""

    async def handler(prompt, answer, receive, send):
        async def piece(body, more=True):
            await send({"type": "http.response.body", "body": body, "more_body": more})

        async def keep_alive():
            while True:
                await piece(b": ping\n\n")
                await asyncio.sleep(1)

        async def generate():
            await model.take()
            try:
                await asyncio.sleep(prompt)
                pinging.cancel()
                await piece(b"data: first\n\n")
                await asyncio.sleep(answer)
            finally:
                model.give_back()
            await piece(b"data: last\n\n", more=False)

        await receive()
        await send(
            {
                "type": "http.response.start",
                "status": 200,
                "headers": [(b"content-type", b"text/event-stream")],
            }
        )
        tasks = pinging, *others = [
            asyncio.create_task(each) for each in (keep_alive(), generate(), receive())
        ]
        await asyncio.wait(others, return_when=asyncio.FIRST_COMPLETED)
        for task in tasks:
            task.cancel()

    def handler_for(random):
        prompt, answer = about(random, prompt_time(), prompt_sigma), about(random, answer_time, 0.5)
        return lambda receive, send: handler(prompt, answer, receive, send)

    return handler_for


async def chat(guard, seed, patience, load=2, workers=1, slots=32, seconds=300):
    """Answers of about 10 s. Gives the median time to a first piece against unloaded, goodput, and served."""
    random, stage = Random(seed), Stage(guard, seed, workers)
    prompt, sigma, calm = log_uniform(random, 0.2, 1), random.uniform(0.2, 1), random.choice([0, 200, 200])
    capacity = slots / (10 + prompt)
    steps = (0.6 * capacity, calm), (load * capacity, seconds)
    await stage.flow("/chat", steps, chatting(RemoteModel(slots), lambda: prompt, sigma), patience)
    served = [each for each in stage.since(calm) if each.status == 200]
    in_time = sum(each.at + each.heard < calm + seconds for each in served)
    unloaded = median(about(random, prompt, sigma) for _ in range(2001))
    return (
        median(each.heard for each in served) / unloaded,
        in_time / seconds / capacity,
        stage.share(200, calm),
    )
