import sqlite3
import threading
from contextlib import closing, nullcontext, suppress

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    Interrupted,
    scope,
    shield,
    stage,
)
from stopcard.integrations.postgres import interruptible
from stopcard.patching import patch_blocking
from stopcard.patching._libraries._sql import postgres
from tests.integrations.children import until
from tests.postgres import SLEEP, own_server, stopped_when


@pytest.fixture
def server():
    with own_server() as server:
        yield server


@pytest.fixture(params=["psycopg", "psycopg before libpq 17", "psycopg2"])
def driver(request, monkeypatch):
    name, _, old = request.param.partition(" ")
    driver = pytest.importorskip(name)
    if old:
        pytest.importorskip(name, minversion="3.2")
        monkeypatch.setattr(driver.capabilities, "has_cancel_safe", lambda: False)
    return driver


@pytest.fixture
def connection(driver, server):
    with closing(driver.connect(**server.options)) as connection:
        connection.autocommit = True
        yield connection


def execute(connection, sql):
    with connection.cursor() as cursor:
        cursor.execute(sql)
        return cursor.description and cursor.fetchone()[0]


def test_stop_ends_the_statement_on_the_server_and_keeps_the_connection(connection, server):
    with stopped_when(server.sleeping), interruptible(connection, grace=None) as same:
        with suppress(Exception):
            execute(same, SLEEP)
    assert (server.sleeping(), execute(connection, "SELECT 1")) == (0, 1)


def test_deadline_is_an_ordinary_error_after_which_only_cleanup_is_sent(connection, server, clock):
    seen = []

    def work(_):
        with interruptible(connection, grace=None):
            try:
                execute(connection, SLEEP)
            except Exception as error:
                seen.extend([type(error), execute(connection, "SELECT 1 FROM pg_sleep(0.03)")])
            with shield(None):
                seen.append(execute(connection, "SELECT 2"))
            seen.append(execute(connection, "SELECT 3"))

    threading.Thread(target=lambda: (until(server.sleeping), clock.advance(5))).start()
    assert DeadlineBudget(5).run(work).kind == "deadline-requested"
    assert seen == [Interrupted, 1, 2]


def test_connection_is_not_stopped_outside_the_block(connection):
    source, factory = CancellationSource(), connection.cursor_factory
    with scope(source.token):
        with interruptible(connection):
            execute(connection, "SELECT 1")
        source.cancel()
        assert (execute(connection, "SELECT 2"), connection.cursor_factory) == (2, factory)


def test_cursor_from_before_the_block_is_stopped(connection, server):
    with connection.cursor() as cursor, stopped_when(server.sleeping), interruptible(connection):
        cursor.execute(SLEEP)
    assert execute(connection, "SELECT 1") == 1


def test_one_stop_sends_five_cancels_at_most(server, monkeypatch):
    monkeypatch.setattr(postgres, "_BETWEEN_LOOKS", 1_000_000)
    pauses = [each / 100 for each in postgres._AFTER_EACH_CANCEL]
    monkeypatch.setattr(postgres, "_AFTER_EACH_CANCEL", pauses)
    with closing(pytest.importorskip("psycopg").connect(**server.options)) as connection:
        server.proxy.drops = 1000
        with stopped_when(server.sleeping), interruptible(connection, grace=0.2):
            execute(connection, SLEEP)
        assert connection.closed
    until(lambda: server.proxy.drops < 1000)
    assert 1000 - server.proxy.drops <= 5


@pytest.fixture(params=["alone", "under the patch"])
def ordered(connection, request):
    """A connection whose open transaction has written the row 1."""
    connection.autocommit = False
    execute(connection, "CREATE TABLE orders AS SELECT 1 AS id")
    with nullcontext() if request.param == "alone" else patch_blocking():
        yield connection


def committed(server):
    return [id for (id,) in server.monitor.execute("SELECT id FROM orders ORDER BY id")]


@pytest.mark.parametrize("commits", [False, True])
def test_dropped_optional_stage_undoes_only_its_own_writes(ordered, server, clock, commits):
    threading.Thread(target=lambda: (until(server.sleeping), clock.advance(5))).start()
    with stage("extras", limit=5, optional=True), interruptible(ordered, grace=None):
        if commits:
            ordered.commit()
        execute(ordered, "INSERT INTO orders VALUES (2)")
        execute(ordered, SLEEP)
    ordered.rollback() if commits else ordered.commit()
    assert committed(server) == [1]


@pytest.mark.parametrize("commits", [False, True])
def test_optional_stage_that_completes_keeps_its_writes(ordered, server, commits):
    with stage("extras", limit=3600, optional=True), interruptible(ordered):
        if commits:
            ordered.commit()
        execute(ordered, "INSERT INTO orders VALUES (2)")
    ordered.commit()
    assert committed(server) == [1, 2]


def test_frozen_server_holds_up_no_savepoint(ordered, server):
    server.proxy.freeze()
    with stopped_when(lambda: server.proxy.holding), stage("extras", limit=3600, optional=True):
        with interruptible(ordered, grace=0.05):
            pytest.fail("the server has not answered")
    assert ordered.closed


def test_stop_just_before_the_statement_is_not_lost(connection):
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token), interruptible(connection, grace=None):
        source.cancel()
        execute(connection, SLEEP)


def test_cancel_that_has_no_effect_is_repeated(connection, server):
    server.proxy.drops = 2
    with stopped_when(server.sleeping), interruptible(connection, grace=None):
        execute(connection, SLEEP)
    assert (server.proxy.drops, execute(connection, "SELECT 1")) == (0, 1)


def test_frozen_server_costs_the_grace_and_the_connection(connection, server):
    server.proxy.freeze()
    with stopped_when(lambda: server.proxy.holding), interruptible(connection, grace=0.05):
        execute(connection, SLEEP)
    assert connection.closed


def test_cancel_that_is_still_on_its_way_never_reaches_the_next_statement(connection, server):
    """The statement ends by itself, while the server has not yet read the cancel."""
    server.monitor.execute("SELECT pg_advisory_lock(hashtext(%s))", [server.name])
    held, serve = threading.Event(), server.proxy._serve

    def serve_late(client):
        server.monitor.execute("SELECT pg_advisory_unlock_all()")
        held.wait()
        serve(client)

    server.proxy._serve = serve_late
    with stopped_when(lambda: server.count("wait_event = 'advisory'")):
        with interruptible(connection, grace=0.3):
            execute(connection, f"SELECT pg_advisory_lock(hashtext('{server.name}'))")
    held.set()
    assert connection.closed


def test_no_cancel_is_sent_without_a_statement(connection, server):
    source = CancellationSource()
    with scope(source.token), interruptible(connection, grace=0):
        source.cancel()
        threading.Event().wait(0.03)
    assert (server.proxy.accepted, execute(connection, "SELECT 1")) == (1, 1)


def test_the_servers_own_timeout_stays_an_error(connection, driver):
    execute(connection, "SET statement_timeout = 50")
    with pytest.raises(driver.OperationalError, match="statement timeout"):
        with DeadlineBudget(3600), interruptible(connection):
            execute(connection, SLEEP)


def test_entry_checks_the_arguments_and_the_token(connection):
    with closing(sqlite3.connect(":memory:")) as other:
        with pytest.raises(TypeError, match="connection must be"), interruptible(other):
            pass
    with pytest.raises(TypeError, match="grace"), interruptible(connection, grace="1"):
        pass
    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        source.cancel()
        interruptible(connection).__enter__()
