"""A view's transaction on PostgreSQL, with the deadline before and during each of its steps."""

import asyncio
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial

import pytest

from stopcard.integrations import asgi, wsgi
from stopcard.patching import patch_blocking
from tests.integrations.servers import eventually
from tests.integrations.stopped_views import LIMIT, django_settings, post_asgi, under_django
from tests.postgres import Server
from tests.systems import not_on_windows

STEPS = ["order", "wait", "item", "commit"]
HOOKS = ["query hook", "wait hook"]


class Shop:
    """Each step of SQL takes a lock, so the test can hold it up on the server."""

    def __init__(self, server, clock):
        self.options, self._monitor, self._clock = server.options, server.monitor, clock
        self._keys = dict(zip(STEPS + HOOKS, itertools.count(random.randrange(2**30))))
        self._monitor.execute(f"""
            CREATE TABLE rows (step text);
            CREATE FUNCTION at_commit() RETURNS trigger LANGUAGE plpgsql
                AS 'BEGIN PERFORM {self._lock("commit")}; RETURN NULL; END';
            CREATE CONSTRAINT TRIGGER at_commit AFTER INSERT ON rows INITIALLY DEFERRED
                FOR EACH ROW EXECUTE FUNCTION at_commit()""")

    def begin(self, step):
        if self._stop == ("before", step):
            self._clock.advance(LIMIT)

    def insert(self, step):
        self.begin(step)
        return f"INSERT INTO rows SELECT '{step}' FROM {self._lock(step)}"

    def wait(self, step):
        """The seconds to sleep. A stop during the sleep comes from another thread."""
        self.begin(step)
        if self._stop != ("during", step):
            return 0.002
        threading.Timer(0.005, self._clock.advance, [LIMIT]).start()
        return 0.1 if step in HOOKS else 3600

    def run(self, request, when, step):
        """Give the status, and the steps whose rows are there afterwards."""
        self._stop, self.waited = (when, step), []
        with self._held_up(step) if when == "during" and "wait" not in step else ExitStack():
            status = request()
        rows = self._monitor.execute("DELETE FROM rows RETURNING step").fetchall()
        return status, {name for (name,) in rows} | set(self.waited)

    @contextmanager
    def _held_up(self, step):
        key, execute = self._keys[step], self._monitor.execute

        def expire_once_it_waits():
            waiting = "SELECT 1 FROM pg_locks WHERE objid = %s AND NOT granted"
            eventually(lambda: execute(waiting, [key]).fetchone())
            self._clock.advance(LIMIT)
            time.sleep(0.03)  # so that a cancel, if one is sent, arrives first
            execute("SELECT pg_advisory_unlock(%s)", [key])

        execute("SELECT pg_advisory_lock(%s)", [key])
        with ThreadPoolExecutor(1) as pool:
            expired = pool.submit(expire_once_it_waits)
            yield
            expired.result()

    def _lock(self, step):
        return f"pg_advisory_xact_lock({self._keys[step]})"


@pytest.fixture
def shop(clock):
    with ExitStack() as cleanup:
        yield Shop(Server(cleanup), clock)


def sweep(shop, request, reports, caplog, hooks=()):
    stops = [(None, "order"), *itertools.product(["before", "during"], [*STEPS, *hooks])]
    outcomes = {}
    with patch_blocking():
        for when, step in stops:
            status, written = shop.run(request, when, step)
            report = reports.pop()
            outcomes[when, step] = status, written, report.kind
    nothing, everything = (504, set(), "deadline-requested"), (201, {"order", "item", *hooks})
    for (when, step), outcome in outcomes.items():
        if when is None or step in hooks:
            assert outcome == (*everything, "success"), (when, step)
        elif step in ("order", "wait") or (when, step) == ("before", "item"):
            assert outcome == nothing, (when, step)
        else:
            assert outcome in (nothing, (*everything, "success")), (when, step)
    refused = [outcome for outcome in outcomes.values() if outcome == nothing]
    assert [record.name for record in caplog.records] == ["stopcard"] * len(refused)


@pytest.mark.parametrize("wrapped", [False, True], ids=["MIDDLEWARE", "wrapped"])
@pytest.mark.parametrize("interface", [wsgi, asgi], ids=["WSGI", "ASGI"])
def test_django_writes_all_and_runs_each_hook_or_writes_nothing(
    shop, reports, caplog, monkeypatch, interface, wrapped
):
    pytest.importorskip("django")
    from django.db import connections, transaction

    def insert(step):
        with connections["shop"].cursor() as cursor:
            cursor.execute(shop.insert(step))

    def wait_hook():
        time.sleep(shop.wait("wait hook"))
        shop.waited.append("wait hook")

    def view():
        insert("order")
        transaction.on_commit(partial(insert, "query hook"), "shop")
        transaction.on_commit(wait_hook, "shop")
        time.sleep(shop.wait("wait"))
        with transaction.atomic("shop"):
            insert("item")
        shop.begin("commit")
        return 201

    options = dict(shop.options)
    database = {"ENGINE": "django.db.backends.postgresql", "ATOMIC_REQUESTS": True}
    database |= {"NAME": options.pop("dbname", "postgres"), "OPTIONS": options}
    with django_settings(), ExitStack() as cleanup:
        databases = connections.configure_settings({"default": {}, "shop": database})
        monkeypatch.setattr(connections, "settings", databases)
        connections["shop"].close()  # which makes this thread's wrapper
        cleanup.callback(connections.__delitem__, "shop")
        request = partial(under_django, view, interface=interface, wrapped=wrapped)
        sweep(shop, request, reports, caplog, HOOKS)


@pytest.mark.parametrize("child_task", [False, True], ids=["alone", "BaseHTTPMiddleware"])
@pytest.mark.parametrize(
    "form", ["def", pytest.param("async def", marks=not_on_windows("default loop for psycopg"))]
)
def test_fastapi_with_sqlalchemy_writes_all_or_nothing(shop, reports, caplog, form, child_task):
    sqlalchemy = pytest.importorskip("sqlalchemy", "2")
    app = pytest.importorskip("fastapi").FastAPI()
    options = {"connect_args": shop.options, "poolclass": sqlalchemy.NullPool}

    if form == "def":
        engine = sqlalchemy.create_engine("postgresql+psycopg://", **options)

        @app.post("/", status_code=201)
        def view():
            with engine.begin() as db:
                db.exec_driver_sql(shop.insert("order"))
                time.sleep(shop.wait("wait"))
                db.exec_driver_sql(shop.insert("item"))
                shop.begin("commit")

    else:
        pytest.importorskip("greenlet")
        from sqlalchemy.ext.asyncio import create_async_engine

        engine = create_async_engine("postgresql+psycopg://", **options)

        @app.post("/", status_code=201)
        async def view():
            async with engine.begin() as db:
                await db.exec_driver_sql(shop.insert("order"))
                await asyncio.sleep(shop.wait("wait"))
                await db.exec_driver_sql(shop.insert("item"))
                shop.begin("commit")

    if child_task:

        @app.middleware("http")
        async def pass_on(request, call_next):
            return await call_next(request)

    app.add_middleware(asgi.DeadlineMiddleware, timeout=LIMIT)
    sweep(shop, partial(post_asgi, app), reports, caplog)
