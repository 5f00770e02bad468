"""Locks are released and transactions rolled back after a stop, on real servers."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineBudget, DeadlineExceeded, scope
from tests.integrations.http_clients import moment
from tests.patching.libraries.stops import each_stop, stopped
from tests.patching.libraries.uses import (
    LOCK_A_ROW,
    eventually,
    first_value,
    mysql_connection,
    mysql_engine,
    mysql_with_a_locked_row,
    redis_address,
)


@pytest.fixture
def cache(ports):
    with pytest.importorskip("redis").Redis(**redis_address(ports)) as client:
        yield client
        client.flushall()


def _meet_the_stop(cache):
    time.sleep(60)


def _fail(cache):
    raise KeyError


def _end_normally(cache):
    pass


def _use_redis(cache):
    cache.get("anything")


@pytest.mark.parametrize(
    ("end", "outcome"),
    [
        (_meet_the_stop, DeadlineExceeded),
        (_use_redis, DeadlineExceeded),
        (_fail, KeyError),
        (_end_normally, DeadlineExceeded),
    ],
)
def test_redis_lock_is_released_however_a_late_block_ends(cache, clock, end, outcome):
    with pytest.raises(outcome), DeadlineBudget(5), cache.lock("job"):
        assert cache.exists("job")
        clock.advance(6)
        end(cache)
    assert not cache.exists("job")


@each_stop
def test_redis_lock_is_released_when_the_stop_broke_its_connection(cache, by):
    with stopped(moment, by), cache.lock("job"):
        cache.blpop(["empty"])
    assert not cache.exists("job")


@pytest.mark.only("asyncio")
@pytest.mark.parametrize("canceller", ["the block", "someone else"])
async def test_redis_lock_is_released_under_asyncios_cancellation(cache, clock, canceller):
    async def work():
        with DeadlineBudget(5), cache.lock("job"):
            if canceller == "someone else":
                asyncio.current_task().cancel()
            clock.advance(6)
            await asyncio.sleep(60)

    expected = DeadlineExceeded if canceller == "the block" else asyncio.CancelledError
    with pytest.raises(expected):
        await asyncio.create_task(work())
    assert not cache.exists("job")


def test_stop_ends_a_wait_for_a_redis_lock_and_leaves_it_to_its_holder(cache):
    with cache.lock("job") as held:
        with stopped(moment), cache.lock("job"):
            pytest.fail("it was held")
        assert held.owned()


def test_release_that_hangs_ends_with_the_stop(cache):
    source = CancellationSource()
    try:
        with pytest.raises(Cancelled), scope(source.token), cache.lock("job"):
            cache.client_pause(60_000, all=False)
            source.cancel()
    finally:
        cache.client_unpause()


@pytest.fixture
def orders(ports):
    """Gives a function that counts the rows of an empty table, those not yet committed too."""
    with mysql_connection(ports, autocommit=True) as watcher:
        first_value(watcher, "CREATE DATABASE IF NOT EXISTS test")
        first_value(watcher, "CREATE TABLE IF NOT EXISTS test.orders (x INT)")
        first_value(watcher, "SET SESSION TRANSACTION ISOLATION LEVEL READ UNCOMMITTED")
        yield lambda: first_value(watcher, "SELECT count(*) FROM test.orders")


@pytest.fixture
def engine(ports):
    yield (engine := mysql_engine(ports))
    assert engine.pool.checkedout() == 0
    engine.dispose()


ORDER, WHICH = "INSERT INTO test.orders VALUES (1)", "SELECT connection_id()"


def test_sqlalchemy_rolls_back_on_a_connection_that_was_not_interrupted(engine, orders, clock):
    with pytest.raises(DeadlineExceeded), DeadlineBudget(5), engine.begin() as connection:
        first = connection.exec_driver_sql(WHICH).scalar()
        connection.exec_driver_sql(ORDER)
        assert orders() == 1
        clock.advance(6)
        time.sleep(60)
    assert orders() == 0
    with engine.connect() as connection:
        assert connection.exec_driver_sql(WHICH).scalar() == first


def test_rollback_by_hand_goes_through_on_a_connection_that_was_not_interrupted(
    ports, orders, clock
):
    with mysql_connection(ports) as connection:
        with pytest.raises(DeadlineExceeded), DeadlineBudget(5):
            try:
                first_value(connection, ORDER)
                assert orders() == 1
                clock.advance(6)
                time.sleep(60)
            finally:
                connection.rollback()
        assert (orders(), first_value(connection, "SELECT 1")) == (0, 1)


@pytest.fixture(params=["PyMySQL", "SQLAlchemy"])
def slow_transaction(request, ports, orders):
    """An insert and then a query that hangs, and a function that waits until it does."""

    def by_hand():
        with mysql_connection(ports) as connection:
            try:
                first_value(connection, ORDER)
                first_value(connection, LOCK_A_ROW)
                connection.commit()
            finally:
                connection.rollback()

    def by_engine():
        with engine.begin() as connection:
            connection.exec_driver_sql(ORDER)
            connection.exec_driver_sql(LOCK_A_ROW)

    engine = request.getfixturevalue("engine")
    with mysql_with_a_locked_row(ports) as waiting:
        yield by_hand if request.param == "PyMySQL" else by_engine, lambda: eventually(waiting)
    assert eventually(lambda: not orders())


@each_stop
def test_outcome_is_the_stop_when_the_rollback_fails_for_it(slow_transaction, by):
    transact, until_stuck = slow_transaction
    with stopped(until_stuck, by):
        transact()


def test_optional_stage_is_just_dropped_when_its_rollback_fails(slow_transaction, clock):
    transact, until_stuck = slow_transaction
    with ThreadPoolExecutor() as threads, DeadlineBudget(60) as budget:
        threads.submit(lambda: until_stuck() and clock.advance(6))
        with budget.stage("extras", limit=5, optional=True):
            transact()
            pytest.fail("it was not stopped")
    assert budget.report.ok
