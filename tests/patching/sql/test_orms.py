"""SQLAlchemy and Django, on each driver, with `patch_blocking` and nothing else."""

import threading
import time
from contextlib import closing, nullcontext, suppress

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    Interrupted,
    commit,
    scope,
    shield,
    stage,
    time_limit,
)
from tests.integrations.children import program, until
from tests.integrations.http_clients import moment, stopped
from tests.patching.sql.orms import Django, SqlAlchemy
from tests.patching.sql.random_stops import RandomStops
from tests.postgres import stopped_when

ON_POSTGRES = [
    "SQLAlchemy-psycopg",
    "SQLAlchemy-psycopg2",
    "Django-psycopg",
    "Django's pool-psycopg",
    "Django-psycopg2",
]
ON_SQLITE = ["SQLAlchemy-sqlite3", "Django-sqlite3"]
everywhere = pytest.mark.parametrize("setup", ON_POSTGRES + ON_SQLITE)
on_postgres = pytest.mark.parametrize("setup", ON_POSTGRES)
on_django = pytest.mark.parametrize("setup", ["Django-psycopg", "Django-sqlite3"])
on_sqlite = pytest.mark.parametrize("setup", ON_SQLITE)


def connect(setup, database, *, health_checks=False):
    if setup.startswith("SQLAlchemy"):
        return closing(SqlAlchemy(database, pool_pre_ping=health_checks))
    return closing(Django(database, pool="pool" in setup, health_checks=health_checks))


@pytest.fixture
def orm(setup, database):
    with connect(setup, database) as orm:
        yield orm


def assert_recovers(orm, database, *, committed=()):
    """Nothing runs or holds a lock, the stopped work has left no row, and a write works."""
    orm.end_request()
    until(lambda: not database.is_busy())
    with orm.transaction():
        orm.add(99)
    assert database.committed() == [*committed, 99]


def advance_when(condition, clock, seconds):
    threading.Thread(target=lambda: (until(condition), clock.advance(seconds))).start()


@everywhere
@pytest.mark.parametrize("statement", ["write", "many writes"])
def test_cancel_ends_the_statement_rolls_back_and_keeps_the_connection(orm, database, statement):
    before = orm.connection()
    with stopped_when(database.began), suppress(Exception), orm.transaction():
        orm.add(7)
        if statement == "write":
            orm.add(database.slow)
        else:
            orm.run_many(f"INSERT INTO orders VALUES (%s + {database.slow})", [1, 2])
    assert not database.is_busy()
    assert_recovers(orm, database)
    assert orm.connection() is before


@everywhere
def test_deadline_is_an_ordinary_error_and_keeps_the_connection(orm, database, clock):
    before, seen = orm.connection(), []
    advance_when(database.began, clock, 6)
    with pytest.raises(DeadlineExceeded), time_limit(5), orm.transaction():
        orm.add(7)
        try:
            orm.find(database.slow)
        except Exception as error:
            seen.append(type(error))
            raise
    assert seen == [Interrupted]
    assert_recovers(orm, database)
    assert orm.connection() is before


def commits_of(report):
    return [(each.name, each.outcome) for each in report.commits]


@everywhere
def test_commit_is_on_record_once_if_it_is_late_and_no_call_has_failed(orm, database, clock):
    def order(value, *, overruns, swallows=False):
        with orm.transaction():
            orm.add(value)
            clock.advance(overruns)
            if swallows:
                with suppress(Interrupted):
                    time.sleep(3600)

    early = DeadlineBudget(5).run(lambda _: order(1, overruns=0))
    late = DeadlineBudget(5).run(lambda _: order(2, overruns=6))
    failed = DeadlineBudget(5).run(lambda _: order(3, overruns=6, swallows=True))
    assert (early.ok, commits_of(early)) == (True, [])
    assert (late.ok, commits_of(late)) == (True, [("SQL", "completed")])
    assert (failed.ok, commits_of(failed)) == (False, [])
    with orm.transaction():  # a savepoint's end is no commit
        inner = DeadlineBudget(5).run(lambda _: order(4, overruns=6))
    assert (inner.ok, commits_of(inner)) == (False, [])
    assert database.committed()[:2] == [1, 2]


@on_django
@pytest.mark.parametrize("stop_comes", ["before the commit", "in a hook"])
def test_hooks_of_a_commit_all_run_after_a_stop(orm, database, clock, stop_comes):
    def order(_):
        with orm.transaction():
            orm.add(1)
            orm.on_commit(lambda: clock.advance(4.5))
            orm.on_commit(lambda: orm.add(2))
            clock.advance(5 if stop_comes == "before the commit" else 4)

    report = DeadlineBudget(5).run(order)
    assert (report.ok, commits_of(report)) == (True, [("SQL", "completed")])
    assert database.committed() == [1, 2]


@on_django
@pytest.mark.parametrize("robust", [False, True])
def test_hooks_have_five_seconds_in_all_after_a_cancel(orm, database, clock, caplog, robust):
    source = CancellationSource()
    with nullcontext() if robust else pytest.raises(Cancelled), scope(source.token):
        with orm.transaction():
            orm.add(1)
            for hook in (source.cancel, lambda: clock.advance(3), lambda: orm.add(2)):
                orm.on_commit(hook)
            orm.on_commit(lambda: (clock.advance(2), time.sleep(3600)), robust=robust)
    assert database.committed() == [1, 2]
    assert "hooks did not finish within 5 s" in caplog.text


@on_django
def test_block_that_does_not_interrupt_cuts_no_hook(orm, database, clock):
    with DeadlineBudget(5, interrupt=False), orm.transaction():
        clock.advance(6)
        orm.on_commit(lambda: (clock.advance(60), orm.add(1)))
    assert database.committed() == [1]


def test_threads_that_share_an_sqlite_connection_do_not_freeze_the_process(tmp_path):
    pytest.importorskip("sqlalchemy")
    source = """
        import contextlib, sqlalchemy, stopcard.patching, threading
        from stopcard.integrations.sqlite import interruptible
        stopcard.patching.patch_blocking()
        options = {"check_same_thread": False}
        engine = sqlalchemy.create_engine(
            "sqlite://", poolclass=sqlalchemy.pool.StaticPool, connect_args=options
        )
        query = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 9000) "
        query += "SELECT i FROM n WHERE i % 3000 = 0"
        raw, results = engine.raw_connection().dbapi_connection, []
        def with_engine():
            with engine.begin() as db:
                return [tuple(row) for row in db.exec_driver_sql(query)]
        def in_a_limit():
            with stopcard.time_limit(3600):
                return with_engine()
        def directly():
            with stopcard.time_limit(3600), interruptible(raw):
                return raw.execute(query).fetchall()
        def repeat(read):
            results.extend(read() == [(3000,), (6000,), (9000,)] for _ in range(10))
        reads = [with_engine, in_a_limit, in_a_limit, directly, directly]
        threads = [threading.Thread(target=repeat, args=[read]) for read in reads]
        [each.start() for each in threads], [each.join() for each in threads]
        engine.dispose()
        say(str(sum(results)))
    """
    with program(tmp_path, source) as child:
        assert child.finish() == (0, ["50"])


@pytest.mark.parametrize("setup", [name for name in ON_POSTGRES + ON_SQLITE if "pool" not in name])
@pytest.mark.parametrize("way", ["fetchall", "fetchmany", "iterate"])
def test_stop_ends_a_fetch(orm, database, way):
    before, began = orm.connection(), []
    with stopped_when(database.began), orm.transaction():
        with closing(orm.cursor(database.slow_rows)) as cursor:
            began.append(cursor.fetchone())
            if way == "iterate":
                list(cursor)
            else:
                cursor.fetchall() if way == "fetchall" else cursor.fetchmany(10_000)
    assert began
    assert_recovers(orm, database)
    assert orm.connection() is before


@everywhere
def test_after_a_stop_only_cleanup_and_shielded_statements_are_sent(orm, database):
    def add(value):
        with orm.transaction():
            orm.add(value)

    source = CancellationSource()
    with pytest.raises(Cancelled), scope(source.token):
        source.cancel()
        with shield(None):
            add(1)
        try:
            add(2)
        finally:
            with orm.transaction():
                orm.run_many(f"INSERT INTO orders VALUES (%s * {database.brief})", [3, 4])
    assert_recovers(orm, database, committed=[1, 3, 4])


@everywhere
def test_random_stops_leave_each_transaction_whole_or_absent(orm, database):
    stops = RandomStops()
    for first, second in stops:
        with stops.limited(), orm.transaction():
            if first % 4:
                orm.add(first)
                orm.add(second)
            else:
                orm.run_many("INSERT INTO orders VALUES (%s)", [first, second])
        orm.end_request()
    until(lambda: not database.is_busy())
    stops.assert_matches(database.committed())


@everywhere
def test_block_that_does_not_interrupt_lets_statements_run(orm, database, clock):
    with DeadlineBudget(5, interrupt=False):
        clock.advance(6)
        with orm.transaction():
            orm.add(database.brief)
    assert_recovers(orm, database, committed=[1])


@everywhere
def test_databases_own_error_stays_an_error(orm, database):
    with pytest.raises(orm.error), DeadlineBudget(3600), orm.transaction():
        orm.run_many("INSERT INTO orders VALUES (%s)", [1, 1])
    assert_recovers(orm, database)


@everywhere
def test_optional_read_in_a_savepoint_is_dropped_and_the_rest_is_committed(orm, database, clock):
    advance_when(database.began, clock, 6)
    with DeadlineBudget(60), orm.transaction():
        orm.add(1)
        with stage("extras", limit=5, optional=True), orm.transaction():
            orm.find(database.slow)
            pytest.fail("it was not stopped")
        orm.add(2)
    assert_recovers(orm, database, committed=[1, 2])


@everywhere
@pytest.mark.parametrize("through", ["the ORM", "a cursor"])
def test_transaction_that_a_stop_has_spoiled_never_seems_to_commit(orm, database, clock, through):
    advance_when(database.began, clock, 6)
    with pytest.raises(orm.error, match="rolled back, since a stop"), orm.transaction():
        orm.add(1)
        with stage("extras", limit=5, optional=True):
            if through == "the ORM":
                orm.add(database.slow)
            else:
                orm.run_many(f"INSERT INTO orders VALUES (%s + {database.slow})", [1, 2])
    assert_recovers(orm, database)


@on_sqlite
def test_savepoint_cannot_save_the_transaction_of_a_write_on_sqlite(orm, database, clock):
    advance_when(database.began, clock, 6)
    with pytest.raises(orm.error, match="rolled back, since a stop"), orm.transaction():
        orm.add(1)
        with stage("extras", limit=5, optional=True), orm.transaction():
            orm.add(database.slow)
    assert_recovers(orm, database)


@on_sqlite
def test_program_that_rolls_back_by_itself_gets_no_error(orm, database, clock):
    advance_when(database.began, clock, 6)
    with orm.transaction():
        orm.add(1)
        with stage("extras", limit=5, optional=True):
            orm.add(database.slow)
        orm.roll_back()
    assert_recovers(orm, database)


@everywhere
def test_savepoints_writes_are_never_committed_for_want_of_cleanup_time(
    orm, database, clock, short_grace
):
    with suppress(orm.error), orm.transaction():  # on PostgreSQL it may cost the connection
        with stage("extras", limit=5, optional=True), orm.transaction():
            orm.add(1)
            clock.advance(6)
            try:
                time.sleep(3600)
            finally:
                time.sleep(3600)
    assert_recovers(orm, database)


@pytest.fixture
def held_commits(database):
    """Gives a condition for a commit that waits, and a function that lets it through."""
    monitor = database.server.monitor
    monitor.execute("""
        CREATE FUNCTION hold() RETURNS trigger LANGUAGE plpgsql AS
            'BEGIN PERFORM pg_advisory_xact_lock(hashtext(current_schema())); RETURN NULL; END';
        CREATE CONSTRAINT TRIGGER hold AFTER INSERT ON orders INITIALLY DEFERRED
            FOR EACH ROW EXECUTE FUNCTION hold();
        SELECT pg_advisory_lock(hashtext(current_schema()))
    """)
    return (
        lambda: database.server.count("wait_event = 'advisory'"),
        lambda: monitor.execute("SELECT pg_advisory_unlock_all()"),
    )


@on_postgres
def test_stop_cancels_a_commit_that_waits(orm, database, held_commits):
    waiting, let_through = held_commits
    before = orm.connection()
    with stopped_when(waiting), orm.transaction():
        orm.add(1)
    let_through()
    assert_recovers(orm, database)
    assert orm.connection() is before


@on_postgres
def test_commit_block_lets_it_finish(orm, database, held_commits):
    waiting, let_through = held_commits
    source = CancellationSource()
    threading.Thread(
        target=lambda: (until(waiting), source.cancel(), moment(), let_through())
    ).start()
    with scope(source.token), commit(grace=3600), orm.transaction():
        orm.add(1)
    assert_recovers(orm, database, committed=[1])


@on_postgres
def test_stop_ends_a_connect_to_a_frozen_server(orm, database):
    proxy = database.server.proxy
    proxy.freeze()
    with stopped_when(lambda: proxy.holding):
        orm.connection()
    proxy.thaw()
    assert_recovers(orm, database)
    until(lambda: database.server.count() == 1)


@on_postgres
@pytest.mark.parametrize("call", ["statement", "commit", "rollback", "rollback after the stop"])
def test_frozen_server_costs_the_grace_and_the_connection(setup, orm, database, call, short_grace):
    proxy, before, frozen = database.server.proxy, orm.connection(), []
    late = call == "rollback after the stop"
    with stopped_when(lambda: proxy.holding or (late and frozen)), orm.transaction():
        orm.add(1)
        proxy.freeze()
        frozen.append(True)
        if call == "statement":
            orm.add(2)
        elif call == "rollback":
            raise KeyError
        elif late:
            time.sleep(3600)
    assert before.closed
    if call == "statement" and "pool" not in setup:
        assert proxy.accepted <= 2  # the connection and one cancel: cleanup has not made another
    database.server.disconnect_all()  # or the commit would arrive at the thaw
    proxy.thaw()
    assert_recovers(orm, database)


@on_sqlite
@pytest.mark.parametrize("connected", [False, True])
def test_deadline_ends_a_wait_for_sqlites_lock(orm, database, connected):
    if connected:
        orm.connection()
    with database.other_connection() as holder:
        holder.execute("BEGIN EXCLUSIVE")
        with pytest.raises(DeadlineExceeded), time_limit(0.05), orm.transaction():
            orm.add(1)
    assert_recovers(orm, database)
    assert orm.connection().execute("PRAGMA busy_timeout").fetchone() == (600_000,)


@on_sqlite
def test_deadline_ends_a_commit_that_waits_for_a_reader(orm, database):
    orm.connection()
    with database.other_connection() as reader:
        reader.executescript("BEGIN; SELECT * FROM orders")
        with pytest.raises(DeadlineExceeded), time_limit(0.1), orm.transaction():
            orm.add(1)
    assert_recovers(orm, database)


@pytest.mark.parametrize("setup", ["SQLAlchemy-psycopg", "SQLAlchemy-psycopg2", ON_SQLITE[0]])
def test_stop_ends_a_wait_for_the_pool_and_adds_no_connection(orm, database):
    with orm.engine.connect():
        for _ in range(2):
            with stopped(moment):
                orm.connection()
    assert_recovers(orm, database)


@on_postgres
def test_stop_ends_a_health_check_of_a_frozen_server(setup, database, short_grace):
    with connect(setup, database, health_checks=True) as orm:
        orm.connection()
        (proxy := database.server.proxy).freeze()
        with stopped_when(lambda: proxy.holding):
            orm.connection()
        proxy.thaw()
        assert_recovers(orm, database)
