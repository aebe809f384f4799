"""WSGI apps for gunicorn to load."""

import os
import threading
import time
from pathlib import Path

import flask

from spillgate.server.wsgi import ShedMiddleware

plain = flask.Flask(__name__)
calls = []


@plain.get("/healthz")
def health():
    return calls


@plain.get("/sleep/<float:seconds>")
def sleep(seconds):
    calls.append(threading.get_ident())
    time.sleep(seconds)
    return (part for part in ("slept ", str(seconds)))


@plain.get("/pid")
def pid():
    return str(os.getpid())


@plain.get("/file")
def file():
    return flask.send_file(os.environ["SITE_FILE"])


def guarded(**options):
    plain.wsgi_app = ShedMiddleware(plain.wsgi_app, **options)
    return plain


@plain.get("/events")
def events():
    def ticks():
        while True:
            yield "data: tick\n\n"
            time.sleep(0.05)

    return ticks(), {"content-type": "text/event-stream"}


def shouting():
    """A wrapper that hides the middleware inside it."""
    inner = guarded()
    return lambda environ, start_response: (chunk.upper() for chunk in inner(environ, start_response))


def wrapped():
    app = shouting()
    app.__wrapped__ = plain
    return app


@plain.get("/later")
def later():
    def note(what):
        with Path(os.environ["SITE_NOTES"]).open("a") as notes:
            notes.write(f"{what} ")

    threading.Timer(1, note, ["timer"]).start()
    answer = flask.make_response("soon")
    answer.call_on_close(lambda: note("closed"))
    return answer
