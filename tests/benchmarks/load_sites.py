"""The sites of the load run. Each answers with its query's number and PostgreSQL's process id."""

import gc
import logging
import os

from psycopg.conninfo import conninfo_to_dict

from stopcard.integrations import asgi, wsgi
from stopcard.patching import patch_blocking

LIMIT = 30
QUERY = "SELECT {number}, pg_backend_pid(), pg_sleep({seconds})"


def _address():
    address = conninfo_to_dict(os.environ["STOPCARD_TEST_POSTGRES"])
    return {"dbname": "postgres", **address, "application_name": os.environ["LOAD_NAME"]}


def _query(arguments):
    return QUERY.format(number=int(arguments["number"]), seconds=float(arguments["seconds"]))


def _started(app):
    handler = logging.StreamHandler()  # one line for each 504, without its traceback
    handler.addFilter(lambda record: setattr(record, "exc_info", None) or True)
    logging.getLogger("stopcard").addHandler(handler)
    gc.freeze()  # or one full collection of what the framework has imported pauses every request
    return app


def fastapi_site():
    from fastapi import FastAPI, Request
    from fastapi.responses import PlainTextResponse
    from sqlalchemy import create_engine, text
    from sqlalchemy.ext.asyncio import create_async_engine

    patch_blocking()
    pool = {"pool_size": int(os.environ["LOAD_POOL"]), "max_overflow": 0}
    app = FastAPI(default_response_class=PlainTextResponse)
    if os.environ["LOAD_FORM"] == "def":
        engine = create_engine("postgresql+psycopg://", connect_args=_address(), **pool)

        @app.get("/")
        def view(request: Request):
            with engine.begin() as db:
                return "{} {}".format(*db.execute(text(_query(request.query_params))).one())

    else:
        engine = create_async_engine("postgresql+psycopg://", connect_args=_address(), **pool)

        @app.get("/")
        async def view(request: Request):
            async with engine.begin() as db:
                return "{} {}".format(*(await db.execute(text(_query(request.query_params)))).one())

    if os.environ["LOAD_FORM"] == "async def, BaseHTTPMiddleware":

        @app.middleware("http")
        async def pass_on(request, call_next):
            return await call_next(request)

    app.add_middleware(asgi.DeadlineMiddleware, timeout=LIMIT, header_methods=["GET"])
    return _started(app)


def trusting(get_response):
    from stopcard.integrations.django import DeadlineMiddleware

    class Trusting(DeadlineMiddleware):
        header_methods = ("GET",)

    return Trusting(get_response)


trusting.async_capable = True


def _django(get_application, middleware):
    from asgiref.sync import sync_to_async
    from django.conf import settings
    from django.db import connection, transaction
    from django.http import HttpResponse
    from django.urls import path

    def view(request):
        with transaction.atomic(), connection.cursor() as cursor:
            cursor.execute(_query(request.GET))
            return HttpResponse("{} {}".format(*cursor.fetchone()))

    async def async_view(request):
        return await sync_to_async(view)(request)  # as the ORM's async methods do

    class Routes:
        urlpatterns = path("", view), path("async", async_view)

    patch_blocking()
    address, size = _address(), int(os.environ["LOAD_POOL"])
    database = {"ENGINE": "django.db.backends.postgresql", "NAME": address.pop("dbname")}
    database["OPTIONS"] = {**address, "pool": {"min_size": size, "max_size": size}}
    wrapped = os.environ["LOAD_FORM"] == "wrapped"
    settings.configure(
        ALLOWED_HOSTS=["127.0.0.1"],
        DATABASES={"default": database},
        MIDDLEWARE=[] if wrapped else [f"{__name__}.trusting"],
        ROOT_URLCONF=Routes,
        STOPCARD_TIMEOUT=LIMIT,
    )
    app = get_application()
    return _started(middleware(app, LIMIT, header_methods=["GET"]) if wrapped else app)


def django_asgi_site():
    from django.core.asgi import get_asgi_application

    return _django(get_asgi_application, asgi.DeadlineMiddleware)


def django_wsgi_site():
    from django.core.wsgi import get_wsgi_application

    return _django(get_wsgi_application, wsgi.DeadlineMiddleware)
