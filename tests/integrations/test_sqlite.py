import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from contextvars import Context, copy_context

import pytest

from stopcard import (
    CancellationSource,
    Cancelled,
    DeadlineBudget,
    DeadlineExceeded,
    Interrupted,
    scope,
    shield,
    stage,
)
from stopcard.integrations.executors import to_thread
from stopcard.integrations.sqlite import interruptible
from tests.integrations.children import program
from tests.systems import not_on_windows

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n {})"
ENDLESS = NUMBERS.format("") + " SELECT count(*) FROM n"
LONG = NUMBERS.format("LIMIT 20000") + " SELECT count(*) FROM n"
LATE_WRITE = "INSERT INTO t " + NUMBERS.format("") + " SELECT run_out() FROM n"


@pytest.fixture
def db(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", check_same_thread=False, timeout=1000)) as db:
        db.execute("PRAGMA synchronous = OFF")
        db.execute("CREATE TABLE t(i)")
        yield db


@pytest.fixture
def source():
    source = CancellationSource()
    with scope(source.token):
        yield source


def test_deadline_stops_a_statement_and_the_connection_works_afterwards(db):
    with pytest.raises(DeadlineExceeded), stage("query", limit=0.02), interruptible(db):
        db.execute(ENDLESS)
    assert db.execute(LONG).fetchone() == (20000,)


def test_deadline_is_an_ordinary_error_and_cleanup_in_the_block_runs(db, clock):
    db.create_function("run_out", 0, lambda: clock.advance(6))
    rows = []
    with pytest.raises(DeadlineExceeded), stage("query", limit=5):
        with pytest.raises(Interrupted), interruptible(db):
            try:
                db.execute(ENDLESS + " WHERE run_out()")
            finally:
                rows += db.execute(LONG)
    assert rows == [(20000,)]


def test_late_commit_in_the_block_is_on_record(db, clock):
    def order(_):
        with interruptible(db), db:
            db.execute("INSERT INTO t VALUES (0)")
            clock.advance(6)

    report = DeadlineBudget(5).run(order)
    assert (report.ok, [each.name for each in report.commits]) == (True, ["SQL"])


def test_block_can_hand_its_connection_to_a_thread_with_a_block_of_its_own(db):
    def query():
        with interruptible(db):
            return db.execute(LONG).fetchone()

    with interruptible(db), ThreadPoolExecutor(1) as pool:
        assert pool.submit(copy_context().run, query).result() == (20000,)


def test_stop_ends_the_wait_for_another_threads_turn(db):
    def query():
        with pytest.raises(DeadlineExceeded), stage("query", limit=0.02), interruptible(db):
            pytest.fail("it is the other thread's turn")

    with interruptible(db), ThreadPoolExecutor(1) as pool:
        pool.submit(Context().run, query).result()


def test_stop_just_before_the_statement_is_not_lost(db, source):
    with pytest.raises(Cancelled) as stop, interruptible(db) as same:
        source.cancel()
        same.execute(ENDLESS)
    assert stop.value.came_through(source.token)


def test_stop_ends_fetching_and_leaves_other_cursors_usable(db, source):
    other = db.execute(NUMBERS.format("") + " SELECT i FROM n")
    with pytest.raises(Cancelled), interruptible(db):
        for _ in db.execute(NUMBERS.format("") + " SELECT -i FROM n"):
            source.cancel()
    assert other.fetchmany(2) == [(1,), (2,)]


def test_entry_checks(db, source):
    source.cancel()
    with pytest.raises(Cancelled):
        interruptible(db).__enter__()


def test_stopped_write_is_rolled_back(db, source):
    with pytest.raises(Cancelled), interruptible(db), db:
        db.execute("INSERT INTO t VALUES (0)")
        source.cancel()
        db.execute("INSERT INTO t " + NUMBERS.format("") + " SELECT i FROM n")
    assert (db.in_transaction, db.execute("SELECT * FROM t").fetchall()) == (False, [])


def test_optional_stage_does_not_hide_that_earlier_writes_were_rolled_back(db, clock):
    db.create_function("run_out", 0, lambda: clock.advance(6))
    db.execute("INSERT INTO t VALUES (0)")
    with pytest.raises(sqlite3.OperationalError, match="rolled back the whole"):
        with stage("extras", limit=5, optional=True), interruptible(db):
            db.execute(LATE_WRITE)


@pytest.mark.parametrize("why", ["it reads", "it commits first", "it runs a script"])
def test_optional_stage_is_just_dropped_if_earlier_writes_are_safe(db, clock, why):
    db.create_function("run_out", 0, lambda: clock.advance(6))
    db.execute("INSERT INTO t VALUES (0)")
    with stage("extras", limit=5, optional=True), interruptible(db):
        if why == "it commits first":
            db.commit()
            db.execute(LATE_WRITE)
        elif why == "it reads":
            db.execute(ENDLESS + " WHERE run_out()")
        else:
            db.executescript(LATE_WRITE)
        pytest.fail("it was not stopped")
    db.commit()
    assert db.execute("SELECT * FROM t").fetchall() == [(0,)]


def test_stop_from_further_out_stays_a_stop_in_an_optional_stage(db, source):
    db.create_function("run_out", 0, source.cancel)
    db.execute("INSERT INTO t VALUES (0)")
    with pytest.raises(Cancelled), stage("extras", limit=3600, optional=True), interruptible(db):
        db.execute(LATE_WRITE)


def test_other_errors_pass_even_after_a_stop(db, source):
    with pytest.raises(sqlite3.OperationalError, match="no such table"), interruptible(db):
        source.cancel()
        db.execute("SELECT * FROM missing")


def test_swallowed_interruption_still_stops_the_block(db, source):
    with pytest.raises(Cancelled), interruptible(db), suppress(sqlite3.Error):
        source.cancel()
        db.execute(ENDLESS)


def test_outer_block_still_stops_after_an_inner_one_has_timed_out(db, source):
    with pytest.raises(Cancelled), interruptible(db):
        with stage("extra", limit=0.01, optional=True), interruptible(db):
            db.execute(ENDLESS)
        assert db.execute(LONG).fetchone() == (20000,)
        source.cancel()
        db.execute(ENDLESS)


def test_shield_inside_the_block_lets_a_statement_finish(db, source):
    with interruptible(db):
        source.cancel()
        with shield(None):
            assert db.execute(LONG).fetchone() == (20000,)


def test_deadline_ends_a_wait_for_a_lock_and_the_timeout_is_put_back(db, tmp_path):
    db.row_factory = lambda _, row: {"value": row[0]}
    with closing(sqlite3.connect(tmp_path / "db")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        with pytest.raises(DeadlineExceeded), stage("query", limit=0.03), interruptible(db):
            db.execute("SELECT * FROM t")
    assert db.execute("PRAGMA busy_timeout").fetchone() == {"value": 1_000_000}


@pytest.fixture
def locked(db, tmp_path):
    """Holds the database, whose schema `db` knows."""
    with closing(sqlite3.connect(tmp_path / "db")) as writer:
        writer.execute("BEGIN EXCLUSIVE")
        yield writer


def test_lock_wait_that_begins_late_gets_only_the_time_that_is_left(db, locked, clock):
    with pytest.raises(sqlite3.OperationalError, match="locked"):  # the clock stands still
        with stage("query", limit=500), interruptible(db):
            clock.advance(499.99)
            db.execute("SELECT * FROM t")


def test_late_first_statement_of_a_new_connection_does_too(db, tmp_path, clock):
    with closing(sqlite3.connect(tmp_path / "db", timeout=1000)) as new:
        with pytest.raises(DeadlineExceeded), stage("query", limit=500), interruptible(new):
            db.execute("BEGIN EXCLUSIVE")
            clock.advance(500)
            new.execute("SELECT * FROM t")


def test_leaving_the_block_waits_for_no_lock(locked, tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", timeout=1000)) as new:
        with pytest.raises(KeyError), interruptible(new):
            raise KeyError


def test_lock_wait_is_not_capped_inside_a_shield(db, source):
    with interruptible(db):
        source.cancel()
        with shield(None):
            db.execute("SELECT 1")
            assert db.execute("PRAGMA busy_timeout").fetchone() == (1_000_000,)


def test_busy_timeout_that_the_block_sets_is_kept(db, clock):
    with stage("query", limit=500), interruptible(db):
        db.execute("PRAGMA busy_timeout = 7")
    assert db.execute("PRAGMA busy_timeout").fetchone() == (7,)


@pytest.mark.parametrize("as_script", [True, False])
def test_run_of_short_statements_is_stopped_and_can_be_rolled_back(db, source, as_script):
    db.create_function("cancel", 0, source.cancel)
    db.isolation_level = None
    statements = ["BEGIN", "INSERT INTO t VALUES (cancel())", *["SELECT 1"] * 5, "COMMIT"]
    with pytest.raises(Cancelled), interruptible(db), db:
        if as_script:
            db.executescript(";".join(statements))
        else:
            for statement in statements:
                db.execute(statement)
    assert (db.in_transaction, db.execute("SELECT * FROM t").fetchall()) == (False, [])


def test_authorizer_that_forbids_pragmas_is_no_obstacle(db):
    db.set_authorizer(lambda action, *_: sqlite3.SQLITE_DENY * (action == sqlite3.SQLITE_PRAGMA))
    with pytest.raises(DeadlineExceeded), stage("query", limit=0.02), interruptible(db):
        db.execute(ENDLESS)


def test_connection_may_be_closed_in_the_block(db):
    with stage("query", limit=500), interruptible(db), closing(db):
        rows = db.execute("SELECT 1").fetchall()
    assert rows == [(1,)]


async def test_stop_of_a_task_reaches_a_query_in_a_thread(db):
    def query():
        with interruptible(db):
            db.execute(ENDLESS)

    with pytest.raises(DeadlineExceeded), stage("query", limit=0.02):
        await to_thread(query)


def test_block_that_is_cancelled_while_a_thread_runs_its_statement_does_not_deadlock(tmp_path):
    source = f"""
        import asyncio, sqlite3
        from stopcard.integrations.sqlite import interruptible
        db = sqlite3.connect(":memory:", check_same_thread=False)
        async def main():
            task, loop = asyncio.current_task(), asyncio.get_running_loop()
            db.create_function("cancel", 0, lambda: loop.call_soon_threadsafe(task.cancel) and 1)
            try:
                with interruptible(db):
                    await asyncio.to_thread(db.execute, {ENDLESS.replace("T 1", "T cancel()")!r})
            except asyncio.CancelledError:
                say("cancelled")
        asyncio.run(main())
    """
    with program(tmp_path, source) as child:
        assert child.finish() == (0, ["cancelled"])


@not_on_windows("setitimer")
def test_ctrl_c_during_a_statement_stays_a_keyboard_interrupt(tmp_path):
    source = f"""
        import sqlite3
        from stopcard.integrations.sqlite import interruptible
        db = sqlite3.connect(":memory:")
        signal.signal(signal.SIGVTALRM, signal.default_int_handler)
        try:
            with interruptible(db):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.03)  # CPU time, so it is under way
                db.execute({ENDLESS!r})
        except KeyboardInterrupt:
            say("KeyboardInterrupt")
    """
    with program(tmp_path, source) as child:
        assert child.finish() == (0, ["KeyboardInterrupt"])


def test_cursor_is_refused(db):
    with pytest.raises(TypeError, match="connection must be"), interruptible(db.cursor()):
        pass
