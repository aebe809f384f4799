"""The same routes in each framework."""

from django.conf import settings
from django.core.asgi import get_asgi_application
from django.http import HttpResponse
from django.urls import include, path, re_path
from fastapi import APIRouter, FastAPI
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Mount, Route

PATHS = ["/healthz", "/orders/{id}", "/videos/live", "/users/{id}/health"]


def starlette_app():
    def routes():
        return [Route(template, Response()) for template in PATHS]

    return Starlette(routes=[*routes(), Mount("/api/v1", routes=routes()), Mount("/raw", Response())])


def fastapi_app():
    async def view():
        return None

    app, sub_app, outer, inner = FastAPI(), FastAPI(), APIRouter(prefix="/api"), APIRouter()
    app.options("/{anything:path}")(view)
    for template in PATHS:
        for router in (app, sub_app, inner):
            router.get(template)(view)
    outer.include_router(inner, prefix="/v1")
    app.include_router(outer)
    app.mount("/sub", sub_app)
    app.mount("/raw", Response())
    return app


async def django_view(request, **arguments):
    return HttpResponse(request.body)


plain_patterns = [path(t[1:].replace("{id}", "<id>"), django_view) for t in PATHS]
urlpatterns = [
    *plain_patterns,
    path("api/v1/", include(plain_patterns)),
    re_path(r"^old/healthz$", django_view),
]


def django_app():
    if not settings.configured:
        settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None)
    return get_asgi_application()
