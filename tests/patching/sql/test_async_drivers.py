"""Async psycopg, asyncpg and aiosqlite, each alone and under SQLAlchemy, with a pool of one."""

import asyncio
import gc
import sqlite3
from contextlib import asynccontextmanager
from functools import partial

import pytest

from stopcard import CancellationSource, Cancelled, DeadlineBudget, current_token, scope, stage
from tests.frameworks import ONE_LOOP
from tests.integrations.children import until
from tests.patching.sql.orms import mapped_order
from tests.patching.sql.random_stops import RandomStops
from tests.postgres import needs_psycopgs_own_cancel, stopped_when

pytestmark = pytest.mark.only(ONE_LOOP)

# Each of these gives `transaction()`, which gives `add(value)`.


def _insert(execute):
    return lambda value: execute(f"INSERT INTO orders VALUES ({value})")


@asynccontextmanager
async def _psycopg(database):
    @asynccontextmanager
    async def transaction():
        async with pool.connection() as db, db.transaction():
            yield _insert(db.execute)

    kind = pytest.importorskip("psycopg_pool").AsyncConnectionPool
    async with kind(kwargs=database.options, min_size=1, open=False) as pool:
        yield transaction


def _for_asyncpg(options):
    settings = {"application_name": options["application_name"], "synchronous_commit": "off"}
    return {
        **{name: options.get(name) for name in ("host", "port", "user", "password")},
        "database": options["dbname"],
        "ssl": False,  # asyncpg logs an error of its own if it is cancelled while it asks for TLS
        "server_settings": settings | {"search_path": settings["application_name"]},
    }


@asynccontextmanager
async def _asyncpg(database):
    import asyncpg

    @asynccontextmanager
    async def transaction():
        async with pool.acquire() as db, db.transaction():
            yield _insert(db.execute)

    async with asyncpg.create_pool(
        **_for_asyncpg(database.options), min_size=1, max_size=1
    ) as pool:
        yield transaction


@asynccontextmanager
async def _aiosqlite(database):
    @asynccontextmanager
    async def transaction():
        try:
            yield _insert(db.execute)
            await db.commit()
        finally:
            await db.rollback()

    async with pytest.importorskip("aiosqlite").connect(database.path, **database.options) as db:
        yield transaction


@asynccontextmanager
async def _sqlalchemy(driver, database, way="session"):
    pytest.importorskip("greenlet")
    pytest.importorskip(driver)
    # Older versions close an asyncpg connection before it has sent its cancel.
    oldest = {"psycopg": "2", "asyncpg": "2.0.25"}.get(driver)
    sql = pytest.importorskip("sqlalchemy", minversion=oldest)
    from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine

    @asynccontextmanager
    async def transaction():
        async def add(value):
            session.add(mapped_order()(id=sql.literal_column(str(value))))
            await session.flush()

        if way == "engine":
            async with engine.begin() as db:
                yield _insert(db.exec_driver_sql)
        elif way == "maker":
            async with sql.orm.sessionmaker(engine, class_=AsyncSession).begin() as session:
                yield add
        else:
            async with AsyncSession(engine) as session, session.begin():
                yield add

    url = (
        f"sqlite+aiosqlite:///{database.path}"
        if driver == "aiosqlite"
        else f"postgresql+{driver}://"
    )
    options = _for_asyncpg(database.options) if driver == "asyncpg" else database.options
    pool = {"poolclass": sql.pool.AsyncAdaptedQueuePool, "pool_size": 1, "max_overflow": 0}
    engine = create_async_engine(url, connect_args=options, **pool)
    try:
        yield transaction
    finally:
        await engine.dispose()


DRIVERS = {"psycopg": _psycopg, "asyncpg": _asyncpg, "aiosqlite": _aiosqlite}
DRIVERS |= {f"SQLAlchemy-{name}": partial(_sqlalchemy, name) for name in DRIVERS}
everywhere = pytest.mark.parametrize("setup", DRIVERS)
on_postgres = pytest.mark.parametrize("setup", [name for name in DRIVERS if "sqlite" not in name])


async def assert_recovers(transaction, database):
    await asyncio.to_thread(until, lambda: not database.is_busy())
    async with transaction() as add:
        await add(99)
    assert database.committed() == [99]


@everywhere
async def test_stop_ends_the_statement_and_rolls_back(setup, database):
    async with DRIVERS[setup](database) as transaction:
        with stopped_when(database.began):
            async with transaction() as add:
                await add(1)
                await add(database.slow)
        await assert_recovers(transaction, database)


@everywhere
async def test_transaction_that_a_stop_has_spoiled_never_seems_to_commit(setup, database, clock):
    async def run_out():
        await asyncio.to_thread(until, database.began)
        clock.advance(6)

    async with DRIVERS[setup](database) as transaction:
        timer = asyncio.create_task(run_out())
        with pytest.raises(Exception, match="rolled back, since a stop"):
            async with transaction() as add:
                await add(1)
                with stage("extras", limit=5, optional=True):
                    await add(database.slow)
        await timer
        await assert_recovers(transaction, database)


@everywhere
@pytest.mark.filterwarnings("ignore:unclosed database")  # aiosqlite drops an interrupted connect
async def test_random_stops_leave_each_transaction_whole_or_absent(setup, database):
    if "SQLAlchemy" in setup:  # an older pool can lose a connection to any cancel of a task
        pytest.importorskip("sqlalchemy", minversion="2.1")
    stops = RandomStops()
    async with DRIVERS[setup](database) as transaction:
        for first, second in stops:
            with stops.limited():
                async with transaction() as add:
                    await add(first)
                    await add(second)
        await asyncio.to_thread(until, lambda: not database.is_busy())
        async with transaction() as add:
            await add(-1)
    stops.assert_matches(database.committed()[1:])
    if setup == "SQLAlchemy-aiosqlite":
        gc.collect()


@pytest.mark.parametrize(
    ("setup", "way"),
    [(name, ()) for name in DRIVERS]
    + [("SQLAlchemy-asyncpg", (way,)) for way in ("engine", "maker")],
)
async def test_report_and_database_agree_on_a_late_commit(setup, way, database, clock):
    async def order(_):
        async with transaction() as add:
            await add(1)
            clock.advance(6)

    async with DRIVERS[setup](database, *way) as transaction:
        report = await DeadlineBudget(5).run_async(order)
    outcome = report.ok, [each.name for each in report.commits], database.committed()
    assert outcome in [(True, ["SQL"], [1]), (False, [], [])]


@everywhere
async def test_task_that_has_entered_no_block_outlives_the_one_that_started_it(setup, database):
    async def fill():
        async with transaction() as add:
            await add(database.brief)
            await add(2)

    source = CancellationSource()
    async with DRIVERS[setup](database) as transaction:
        with pytest.raises(Cancelled), scope(source.token):
            shared = asyncio.create_task(fill())
            source.cancel()
            await asyncio.shield(shared)
        await shared
    assert database.committed() == [1, 2]


@everywhere
async def test_child_task_that_the_stop_cancels_has_its_statement_ended(setup, database):
    async def child():
        async with transaction() as add:
            await add(database.slow)

    if setup.endswith("psycopg"):
        needs_psycopgs_own_cancel()
    async with DRIVERS[setup](database) as transaction:
        with stopped_when(database.began):
            async with asyncio.TaskGroup() as group:
                group.create_task(child())
        await assert_recovers(transaction, database)


@everywhere
async def test_cleanup_may_write(setup, database):
    source = CancellationSource()
    async with DRIVERS[setup](database) as transaction:
        with pytest.raises(Cancelled), scope(source.token):
            try:
                source.cancel()
                await asyncio.sleep(3600)
            finally:
                async with transaction() as add:
                    await add(1)
    assert database.committed() == [1]


@on_postgres
@pytest.mark.parametrize("call", ["statement", "commit", "rollback after the stop"])
async def test_frozen_server_costs_the_grace_and_the_connection(setup, database, call, short_grace):
    proxy, frozen, late = database.server.proxy, [], call == "rollback after the stop"
    async with DRIVERS[setup](database) as transaction:
        with stopped_when(lambda: proxy.holding or (late and frozen)):
            async with transaction() as add:
                await add(1)
                proxy.freeze()
                frozen.append(True)
                if call == "statement":
                    await add(2)
                elif late:
                    await asyncio.sleep(3600)
        database.server.disconnect_all()  # or the commit would arrive at the thaw
        proxy.thaw()
        await assert_recovers(transaction, database)


@pytest.mark.parametrize("setup", ["asyncpg"])
async def test_stop_during_begin_spoils_no_later_transaction_of_asyncpgs(database):
    import asyncpg

    db, proxy = await asyncpg.connect(**_for_asyncpg(database.options)), database.server.proxy
    proxy.freeze()
    with stopped_when(lambda: proxy.holding), current_token().register(proxy.thaw):
        async with db.transaction():
            await asyncio.sleep(3600)
    async with db.transaction():
        await db.execute("INSERT INTO orders VALUES (1)")
    await db.close()
    assert database.committed() == [1]


@pytest.mark.parametrize("setup", ["aiosqlite"])
async def test_stop_ends_a_fetch_of_aiosqlites(database):
    async with pytest.importorskip("aiosqlite").connect(database.path, **database.options) as db:
        async with db.execute(database.slow_rows) as cursor:
            with stopped_when(database.began):
                await cursor.fetchall()
        with pytest.raises(sqlite3.OperationalError, match="syntax"):
            await db.execute("nonsense")
