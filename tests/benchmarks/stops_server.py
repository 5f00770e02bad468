"""How soon a server's handler ends, and what the middleware adds to a request."""

import asyncio
import queue
import time
from contextlib import contextmanager
from functools import partial

import flask
from fastapi import FastAPI

import stopcard
from stopcard.integrations import asgi, wsgi
from tests.integrations.servers import fetch, request, under_uvicorn, under_werkzeug

LIMIT = 0.2
WORK = 2.0
HEADERS = {
    "host": "localhost",
    "user-agent": "benchmark",
    "accept": "*/*",
    "accept-encoding": "gzip",
    "connection": "keep-alive",
}


def fastapi_hang_up(limited):
    app, times = FastAPI(), queue.SimpleQueue()
    if limited:
        app.add_middleware(asgi.DeadlineMiddleware, timeout=30, disconnect_methods=["GET"])

    @app.get("/")
    async def handler():
        times.put(time.monotonic())
        try:
            await asyncio.sleep(WORK)
        finally:
            times.put(time.monotonic())

    with under_uvicorn(app) as port:
        with request(port, "/"):
            began = times.get(timeout=30)
            time.sleep(max(0, began + LIMIT - time.monotonic()))
        took = times.get(timeout=30) - began
    return took, "the handler was stopped" if took < WORK * 0.99 else "the handler ran to its end"


def flask_expiry(limited):
    app, ended = flask.Flask(__name__), queue.SimpleQueue()
    if limited:
        app.wsgi_app = wsgi.DeadlineMiddleware(app.wsgi_app, timeout=30, header_methods=["GET"])

    @app.get("/")
    def view():
        try:
            (stopcard.sleep if limited else time.sleep)(WORK)
        finally:
            ended.put(time.monotonic())
        return "done"

    with under_werkzeug(app) as port:
        began = time.monotonic()
        status, _ = fetch(port, "/", [("X-Request-Timeout", f"{LIMIT * 1000:.0f}m")])
        return ended.get(timeout=30) - began, f"the answer was {status}"


@contextmanager
def asgi_calls(**options):
    headers = [(name.encode(), value.encode()) for name, value in HEADERS.items()]
    scope = {"type": "http", "method": "GET", "path": "/", "headers": headers}

    async def app(scope, receive, send):
        await asyncio.sleep(0)  # as under a server, the loop turns and drops cancelled timers
        await send({"type": "http.response.start", "status": 200})
        await send({"type": "http.response.body", "body": b"ok"})

    async def receive():
        await asyncio.Event().wait()

    async def send(message):
        pass

    def calling(app):
        async def call():
            await app(scope, receive, send)

        return call

    yield calling(app), calling(asgi.DeadlineMiddleware(app, 30, **options))


@contextmanager
def wsgi_calls():
    environ = {"HTTP_" + name.upper().replace("-", "_"): value for name, value in HEADERS.items()}
    environ |= {"REQUEST_METHOD": "GET", "PATH_INFO": "/"}

    def app(environ, start_response):
        start_response("200 OK", [])
        return [b"ok"]

    def calling(app):
        return lambda: app(environ, lambda status, headers: None)

    yield calling(app), calling(wsgi.DeadlineMiddleware(app, 30))


ROWS = [
    (label, LIMIT, partial(run, limited=False), partial(run, limited=True))
    for label, run in [
        ("a FastAPI client hangs up", fastapi_hang_up),
        ("a Flask view outlasts its request's limit", flask_expiry),
    ]
]

OVERHEADS = [
    ("ASGI middleware", asgi_calls),
    ("ASGI middleware, with disconnect_methods", partial(asgi_calls, disconnect_methods=["GET"])),
    ("WSGI middleware", wsgi_calls),
]
