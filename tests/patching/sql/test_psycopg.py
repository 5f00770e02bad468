"""psycopg and its pool on their own, under `patch_blocking`."""

import threading
import time
from contextlib import closing

import pytest

from stopcard import CancellationSource, Cancelled, scope, stage
from stopcard.integrations.postgres import interruptible
from tests.integrations.children import until
from tests.integrations.http_clients import moment, stopped
from tests.postgres import SLEEP, needs_psycopgs_own_cancel, stopped_when

psycopg = pytest.importorskip("psycopg")


@pytest.fixture
def db(server):
    server.monitor.execute("CREATE TABLE orders (id INT)")
    with closing(psycopg.connect(**server.options, autocommit=True)) as connection:
        yield connection


def _statement(db):
    db.execute(SLEEP)


def _many(db):
    db.cursor().executemany("SELECT pg_sleep(%s)", [[3600]] * 3)


def _stream(db):
    list(db.cursor().stream(SLEEP))


def _named_cursor(db):
    with db.cursor("named") as cursor:
        cursor.execute(SLEEP).fetchall()


def _copy_out(db):
    with db.cursor().copy(f"COPY ({SLEEP}) TO STDOUT") as copy:
        list(copy)


def _pipeline(db):
    with db.pipeline():
        db.execute(SLEEP)
        db.execute(SLEEP)


def _also_interruptible(db):
    with interruptible(db):
        db.execute(SLEEP)


@pytest.mark.parametrize(
    "call",
    [_statement, _many, _stream, _named_cursor, _copy_out, _pipeline, _also_interruptible],
)
def test_stop_ends_the_call_rolls_back_and_keeps_the_connection(db, server, call):
    if call in (_stream, _copy_out):
        needs_psycopgs_own_cancel()
    with stopped_when(server.sleeping), db.transaction():
        db.execute("INSERT INTO orders VALUES (1)")
        call(db)
    assert not server.count("state != 'idle'")
    assert db.execute("SELECT count(*) FROM orders").fetchone() == (0,)


def test_pipeline_that_is_left_after_the_stop_has_its_statements_cancelled(db, monkeypatch):
    monkeypatch.setattr("stopcard.patching._cleanup.CLEANUP_SECONDS", 3600)
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token), db.pipeline():
        db.execute(SLEEP)
        source.cancel()
    assert db.execute("SELECT 1").fetchone() == (1,)


def test_stop_ends_a_copy_in_and_adds_no_row(db):
    pytest.importorskip("psycopg", minversion="3.2")  # which no longer replaces the error
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        with db.cursor().copy("COPY orders FROM STDIN") as copy:
            copy.write("1\n")
            source.cancel()
            copy.write("2\n")
    assert db.execute("SELECT count(*) FROM orders").fetchone() == (0,)


def test_stop_ends_a_wait_for_notifications_and_later_ones_arrive(db, server):
    db.execute(f"LISTEN {server.name}")
    with stopped(moment):
        list(db.notifies())
    server.monitor.execute(f"NOTIFY {server.name}, 'hello'")
    assert next(db.notifies()).payload == "hello"


@pytest.mark.parametrize("by_hand", [False, True])
def test_transaction_that_a_stop_has_failed_never_seems_to_commit(db, server, clock, by_hand):
    def work():
        db.execute("INSERT INTO orders VALUES (1)")
        with stage("extras", limit=5, optional=True):
            db.execute(SLEEP)

    threading.Thread(target=lambda: (until(server.sleeping), clock.advance(6))).start()
    db.autocommit = not by_hand
    with pytest.raises(psycopg.errors.InFailedSqlTransaction, match="since a stop"):
        if by_hand:
            work()
            db.commit()
        else:
            with db.transaction():
                work()
    assert db.execute("SELECT count(*) FROM orders").fetchone() == (0,)


def test_transaction_that_a_frozen_server_has_cost_never_seems_to_commit(db, server, short_grace):
    db.autocommit = False
    with pytest.raises(psycopg.errors.InFailedSqlTransaction, match="since a stop"), db:
        db.execute("INSERT INTO orders VALUES (1)")
        server.proxy.freeze()
        with stopped_when(lambda: server.proxy.holding):
            db.execute("SELECT 1")


@pytest.fixture
def pool(server):
    kind = pytest.importorskip("psycopg_pool").ConnectionPool
    check = {"check": kind.check_connection} if hasattr(kind, "check_connection") else {}
    with kind(kwargs=server.options, min_size=1, open=True, **check) as pool:
        pool.wait()
        yield pool


@pytest.mark.parametrize("waits_for", ["a statement", "the pool", "the pool's check", "a rollback"])
def test_pool_loses_no_connection(pool, server, waits_for, short_grace):
    if waits_for == "a statement":
        with stopped_when(server.sleeping), pool.connection() as db:
            db.execute(SLEEP)
    elif waits_for == "the pool":
        with pool.connection(), stopped(moment):
            pool.getconn()
    elif waits_for == "the pool's check":
        pytest.importorskip("psycopg_pool", minversion="3.2")
        server.proxy.freeze()
        with stopped_when(lambda: server.proxy.holding):
            pool.getconn()
    else:
        source = CancellationSource()
        with pytest.raises(Cancelled), scope(source.token), pool.connection() as db:
            db.execute("SELECT 1")
            server.proxy.freeze()
            source.cancel()
            time.sleep(3600)
    server.proxy.thaw()
    with pool.connection() as db:
        assert db.execute("SELECT 1").fetchone() == (1,)
        assert pool.get_stats()["pool_size"] == 1
