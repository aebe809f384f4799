"""The agents under test: the example's, with tasks that vary by half either way, and with a fixed limit."""

import random
from contextlib import suppress

from starlette.responses import JSONResponse
from starlette.routing import Route

from examples.agent import Sleeper, build
from examples.planner import WORKER_URLS, Planner
from spillgate import Shedder


class Varied(Sleeper):
    running = most = 0

    async def work(self, text, task):
        with suppress(ValueError):
            text = str(float(text) * random.uniform(0.5, 1.5))
        self.running += 1
        self.most = max(self.most, self.running)
        try:
            await super().work(text, task)
        finally:
            self.running -= 1


def counted(shedder, **options):
    executor = Varied()
    app = build(executor, shedder=shedder, **options)

    async def counts(request):
        return JSONResponse({"most": executor.most, "in_flight": shedder.snapshot().in_flight})

    app.routes.append(Route("/healthz", counts))
    return app


bare = counted(Shedder(mode="off"))
guarded = counted(Shedder())
trusting = counted(Shedder(), trust=True)
open_planner = build(Planner(WORKER_URLS), shedder=Shedder(limit=10_000))
four = counted(Shedder(limit=4))
