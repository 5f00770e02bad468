"""What `patch_blocking` adds to a statement under SQLAlchemy, and how late a stop ends one.

PostgreSQL's rows need STOPCARD_TEST_POSTGRES.
"""

import gc
import os
import statistics
import sys
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec

import sqlalchemy

from stopcard import DeadlineBudget, DeadlineExceeded, stage
from stopcard.patching import patch_blocking
from tests.benchmarks.timing import looped, race, row, show, table
from tests.postgres import SLEEP, own_server

NUMBERS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
ROWS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n WHERE i < 1000) "
ROWS += "SELECT i FROM n"
LIMIT = 0.02
STOPS = 30


def lateness(engine, statement, before=lambda: None):
    with engine.connect() as db:
        before()
        start = time.perf_counter()
        with suppress(DeadlineExceeded), stage("query", limit=LIMIT):
            db.exec_driver_sql(statement)
        return time.perf_counter() - start - LIMIT


def costs(work):
    """Without the patch, with it outside any block, and with it in a block."""
    plain = looped(work)

    def in_a_block(count):
        with stage("work", limit=3):
            return plain(count)

    def patched(contender):
        def run(count):
            with patch_blocking():
                return contender(count)

        return run

    times = race({"plain": plain, "outside": patched(plain), "inside": patched(in_a_block)})
    return [*map(show, times.values()), f"{times['plain'] / times['inside']:.2f}"]


def transactions(engine, rounds):
    """The time of each, and the memory that they keep, in one budget."""
    with DeadlineBudget(3600):
        start, blocks = time.process_time(), sys.getallocatedblocks()
        for _ in range(rounds):
            with engine.begin() as db:
                db.exec_driver_sql("UPDATE counter SET i = i + 1")
        took = time.process_time() - start
        gc.collect()
        return show(took / rounds), max(0, sys.getallocatedblocks() - blocks)


def main():
    with ExitStack() as cleanup:
        engines = {"sqlite3": sqlalchemy.create_engine("sqlite://")}
        if os.environ.get("STOPCARD_TEST_POSTGRES"):
            server = cleanup.enter_context(own_server())
            for driver in filter(find_spec, ("psycopg", "psycopg2")):
                url = f"postgresql+{driver}://"
                engines[driver] = sqlalchemy.create_engine(url, connect_args=server.options)
        for engine in engines.values():
            cleanup.callback(engine.dispose)

        columns = "unpatched", "no block", "in a limit", "times as fast as unpatched"
        table("A statement under SQLAlchemy", "driver", "work", *columns)
        for name, engine in engines.items():
            with engine.connect() as db:
                works = {"SELECT 1": lambda db=db: db.exec_driver_sql("SELECT 1").all()}
                if name == "sqlite3":
                    works["1,000 rows, one by one"] = lambda db=db: list(db.exec_driver_sql(ROWS))
                for what, work in works.items():
                    row(name, what, *costs(work))

        table("How late a stop ends a statement", "driver", "median", "worst", "frozen server")
        cleanup.enter_context(patch_blocking())
        for name, engine in engines.items():
            slow = NUMBERS + "SELECT count(*) FROM n" if name == "sqlite3" else SLEEP
            late = [lateness(engine, slow) for _ in range(STOPS)]
            frozen = ""
            if name != "sqlite3":
                frozen = show(lateness(engine, slow, server.proxy.freeze))
                server.proxy.thaw()
            row(name, show(statistics.median(late)), show(max(late)), frozen)

        table("SQLite transactions in one budget", "rounds", "each", "objects kept")
        with engines["sqlite3"].begin() as db:
            db.exec_driver_sql("CREATE TABLE counter AS SELECT 0 AS i")
        for rounds in (10_000, 100_000):
            row(f"{rounds:,}", *transactions(engines["sqlite3"], rounds))


if __name__ == "__main__":
    main()
