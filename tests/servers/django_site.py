"""A Django project for gunicorn to load. Its health check tells on which threads its requests ended."""

import sqlite3
import threading
from pathlib import Path

from django.conf import settings
from django.core.signals import request_finished
from django.core.wsgi import get_wsgi_application
from django.http import FileResponse, HttpResponse, JsonResponse, StreamingHttpResponse
from django.urls import path

ended = []


def note_the_thread(**_):
    ended.append(threading.current_thread().name)


class Rows:
    """A file that can be read only on the thread that opened it."""

    def __init__(self):
        self.cursor = sqlite3.connect(":memory:").execute("select 'done'")

    def read(self, size):
        return "".join(self.cursor.fetchone() or ()).encode()


urlpatterns = [
    path("healthz", lambda request: JsonResponse(ended, safe=False)),
    path("plain", lambda request: HttpResponse("done")),
    path("stream", lambda request: StreamingHttpResponse(iter(["do", "ne"]))),
    path("rows", lambda request: FileResponse(Rows())),
    path("file", lambda request: FileResponse(Path(__file__).open("rb"))),  # noqa: SIM115 (Django closes it)
]

settings.configure(ROOT_URLCONF=__name__, ALLOWED_HOSTS=["*"])
request_finished.connect(note_the_thread)
application = get_wsgi_application()
