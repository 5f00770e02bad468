"""SQLAlchemy and Django behind one face, each on a table `orders`. None of it knows of stopcard.

Each has a pool of one connection, so the next call would hang or fail if that one were lost.
"""

import sqlite3
import sys
from contextlib import closing, contextmanager
from functools import cache

import pytest

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n)"


class Postgres:
    slow = "(SELECT 1 FROM pg_sleep(3600))"
    """A value that takes for ever."""
    brief = "(SELECT 1 FROM pg_sleep(0.01))"
    slow_rows = "SELECT CASE WHEN i > 5000 THEN pg_sleep(3600) END FROM generate_series(1, 6000) i"
    """A query whose first rows come at once."""

    def __init__(self, server, driver):
        pytest.importorskip(driver)
        self.server, self.driver, self.options = server, driver, server.options
        server.monitor.execute("CREATE TABLE orders (id INT PRIMARY KEY)")

    def began(self):
        return self.server.sleeping()

    def is_busy(self):
        return self.server.count("state != 'idle'")

    def committed(self):
        return [id for (id,) in self.server.monitor.execute("SELECT id FROM orders ORDER BY id")]


class Sqlite:
    driver = "sqlite3"
    slow = f"({ENDLESS} SELECT count(step()) FROM n)"
    brief = "1"
    slow_rows = f"{ENDLESS} SELECT i FROM n WHERE i <= 5000 OR step()"

    def __init__(self, path):
        steps = self._steps = []

        class Connection(sqlite3.Connection):
            def __init__(self, *args, **options):
                super().__init__(*args, **options)
                self.create_function("step", 0, lambda: None if steps else steps.append(1))

        self.path = path
        self.options = {"factory": Connection, "timeout": 600}
        with self.other_connection() as connection:
            connection.execute("CREATE TABLE orders (id INT PRIMARY KEY)")

    def other_connection(self):
        return closing(sqlite3.connect(self.path, timeout=0, isolation_level=None))

    def began(self):
        return self._steps

    def is_busy(self):
        with self.other_connection() as connection:
            try:
                connection.execute("BEGIN EXCLUSIVE")
            except sqlite3.OperationalError:
                return True
        return False

    def committed(self):
        with self.other_connection() as connection:
            return [id for (id,) in connection.execute("SELECT id FROM orders ORDER BY id")]


class SqlAlchemy:
    def __init__(self, database, **options):
        self.sql = pytest.importorskip("sqlalchemy")
        from sqlalchemy import orm

        if database.driver == "psycopg":
            pytest.importorskip("sqlalchemy", minversion="2")
        if database.driver == "sqlite3":
            options["poolclass"] = self.sql.pool.QueuePool
            url = f"sqlite:///{database.path}"
        else:
            url = f"postgresql+{database.driver}://"
        self.engine = self.sql.create_engine(
            url, connect_args=database.options, pool_size=1, max_overflow=0, **options
        )
        self.error = self.sql.exc.SQLAlchemyError
        self._session = orm.Session(self.engine)
        self._order = mapped_order()

    @contextmanager
    def transaction(self):
        """One inside another is a savepoint."""
        session = self._session
        with session.begin_nested() if session.in_transaction() else session.begin():
            yield

    def roll_back(self):
        self._session.rollback()

    def add(self, value):
        self._session.add(self._order(id=self.sql.literal_column(str(value))))
        self._session.flush()

    def find(self, value):
        order = self._order
        query = self.sql.select(order).where(self.sql.literal_column(str(value)) > 0)
        return [each.id for each in self._session.scalars(query)]

    def run_many(self, statement, values):
        statement = self.sql.text(statement.replace("%s", ":value"))
        self._session.execute(statement, [{"value": each} for each in values])

    def cursor(self, query):
        """It gets its rows from the database as they are fetched."""
        options = {"stream_results": True}
        return self._session.execute(self.sql.text(query), execution_options=options)

    def connection(self):
        with self.engine.connect() as connection:
            assert connection.exec_driver_sql("SELECT 1").scalar() == 1
            return connection.connection.dbapi_connection

    def end_request(self):
        self._session.close()
        assert self.engine.pool.checkedout() == 0

    def close(self):
        self._session.close()
        self.engine.dispose()


@cache
def mapped_order():
    from sqlalchemy import Column, Integer, orm

    class Order(orm.declarative_base()):
        __tablename__ = "orders"
        id = Column(Integer, primary_key=True)

    return Order


class Django:
    ALIAS = "orders"

    def __init__(self, database, *, pool=False, health_checks=False):
        self._order = _order_model()
        from django import db

        if database.driver == "sqlite3":
            settings = {"ENGINE": "django.db.backends.sqlite3", "NAME": database.path}
        else:
            settings = {
                "ENGINE": "django.db.backends.postgresql",
                "NAME": database.options["dbname"],
            }
        settings |= {"OPTIONS": dict(database.options), "CONN_MAX_AGE": 0 if pool else None}
        settings["CONN_HEALTH_CHECKS"] = health_checks
        if pool:
            pytest.importorskip("psycopg_pool")
            pytest.importorskip("django", minversion="5.1")
            settings["OPTIONS"]["pool"] = {"min_size": 1, "max_size": 1}
        settings = db.ConnectionHandler({"default": settings}).settings["default"]
        self._db = db
        self.wrapper = _backend(settings["ENGINE"], database.driver)(settings, self.ALIAS)
        assert self.wrapper.Database.__name__.startswith(database.driver)
        db.connections[self.ALIAS] = self.wrapper
        self.error = db.Error

    def transaction(self):
        return self._db.transaction.atomic(self.ALIAS)

    def roll_back(self):
        self._db.transaction.set_rollback(True, self.ALIAS)

    def on_commit(self, hook, *, robust=False):
        self._db.transaction.on_commit(hook, self.ALIAS, robust=robust)

    def add(self, value):
        orders = self._order.objects.using(self.ALIAS)
        with self._db.transaction.atomic(self.ALIAS, savepoint=False):  # as `delete` does, say
            orders.create(id=self._raw(value))

    def find(self, value):
        orders = self._order.objects.using(self.ALIAS).alias(value=self._raw(value))
        return [each.id for each in orders.filter(value__gt=0)]

    def _raw(self, value):
        models = self._db.models
        return models.expressions.RawSQL(str(value), (), models.IntegerField())

    def run_many(self, statement, values):
        with self.wrapper.cursor() as cursor:
            cursor.executemany(statement, [[each] for each in values])

    def cursor(self, query):
        cursor = self.wrapper.chunked_cursor()
        cursor.execute(query)
        return cursor

    def connection(self):
        with self.wrapper.cursor() as cursor:
            cursor.execute("SELECT 1")
            assert cursor.fetchone() == (1,)
        connection = self.wrapper.connection
        self.end_request()
        return connection

    def end_request(self):
        self.wrapper.close_if_unusable_or_obsolete()

    def close(self):
        self.wrapper.close()
        getattr(self.wrapper, "close_pool", lambda: None)()
        del self._db.connections[self.ALIAS]


@cache
def _order_model():
    django = pytest.importorskip("django")
    from django.conf import settings

    if not settings.configured:
        settings.configure(SECRET_KEY="for the mail of a logged error")
    django.setup(set_prefix=False)
    from django.db import models

    class Order(models.Model):
        id = models.IntegerField(primary_key=True)

        class Meta:
            app_label, db_table = "shop", "orders"

    return Order


def _backend(engine, driver):
    """Django takes psycopg2 only if psycopg cannot be imported, and decides that once."""
    from django.db.utils import load_backend

    if _backend.driver != driver != "sqlite3":
        for name in [name for name in sys.modules if name.startswith(engine)]:
            del sys.modules[name]
        _backend.driver = driver
    psycopg = sys.modules.get("psycopg")
    try:
        if driver == "psycopg2":
            sys.modules["psycopg"] = None
        return load_backend(engine).DatabaseWrapper
    finally:
        if driver == "psycopg2":
            sys.modules["psycopg"] = psycopg


_backend.driver = None
