"""One view under each framework and each form of the middleware, called in this process."""

import asyncio
from contextlib import contextmanager
from functools import partial

import httpx

from stopcard.integrations import asgi, wsgi

LIMIT = 5


def post_wsgi(app):
    with httpx.Client(transport=httpx.WSGITransport(app)) as client:
        return client.post("http://localhost/").status_code


def post_asgi(app):
    async def post():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(app)) as client:
            return (await client.post("http://localhost/")).status_code

    return asyncio.run(post())


def under_flask(work, *, wrapped=False):
    import flask

    app = flask.Flask(__name__)

    @app.post("/")
    def view():
        return "", work()

    if wrapped:
        return post_wsgi(wsgi.DeadlineMiddleware(app, LIMIT))
    app.wsgi_app = wsgi.DeadlineMiddleware(app.wsgi_app, LIMIT)
    return post_wsgi(app)


def under_fastapi(work, *, wrapped=False, child_task=False, is_async=False):
    from fastapi import FastAPI, Response

    app = FastAPI()

    def view():
        return Response(status_code=work())

    async def async_view():
        return view()

    async def pass_on(request, call_next):
        return await call_next(request)

    app.post("/")(async_view if is_async else view)
    if child_task:
        app.middleware("http")(pass_on)
    if wrapped:
        return post_asgi(asgi.DeadlineMiddleware(app, LIMIT))
    app.add_middleware(asgi.DeadlineMiddleware, timeout=LIMIT)
    return post_asgi(app)


@contextmanager
def django_settings(**values):
    from django.conf import settings
    from django.test import override_settings

    if not settings.configured:
        settings.configure(SECRET_KEY="for the mail of a logged error")
    with override_settings(ALLOWED_HOSTS=["*"], LOGGING_CONFIG=None, **values):
        yield


def under_django(work, *, interface, wrapped=False):
    from django.core.asgi import get_asgi_application
    from django.core.wsgi import get_wsgi_application
    from django.http import HttpResponse
    from django.urls import path

    def view(request):
        return HttpResponse(status=work())

    class Routes:
        urlpatterns = (path("", view),)

    entry = [] if wrapped else ["stopcard.integrations.django.DeadlineMiddleware"]
    inner = ["django.middleware.common.CommonMiddleware"]
    with django_settings(MIDDLEWARE=entry + inner, ROOT_URLCONF=Routes, STOPCARD_TIMEOUT=LIMIT):
        app = get_asgi_application() if interface is asgi else get_wsgi_application()
        post = post_asgi if interface is asgi else post_wsgi
        return post(interface.DeadlineMiddleware(app, LIMIT) if wrapped else app)


SITES = {
    "flask": under_flask,
    "flask, wrapped": partial(under_flask, wrapped=True),
    "fastapi": under_fastapi,
    "fastapi, async": partial(under_fastapi, is_async=True),
    "fastapi, child task": partial(under_fastapi, child_task=True),
    "fastapi, wrapped": partial(under_fastapi, wrapped=True),
    "fastapi, wrapped, child task": partial(under_fastapi, wrapped=True, child_task=True),
    "django, WSGI": partial(under_django, interface=wsgi),
    "django, WSGI, wrapped": partial(under_django, interface=wsgi, wrapped=True),
    "django, ASGI": partial(under_django, interface=asgi),
    "django, ASGI, wrapped": partial(under_django, interface=asgi, wrapped=True),
}
"""Each takes what its view calls for a status, and gives the status that the client gets."""
