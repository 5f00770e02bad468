"""A stop that an optional stage drops must not take the transaction's earlier writes with it.

The program would commit, and neither database would tell it that nothing was left to commit.
"""

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from stopcard import Cancelled, shield

from ...._tokens.lowlevel import has_run_out, stopped_parent
from ...._workflows.stage import optional_tokens
from ..._calls import Calls
from .postgres_drivers import FAILED, IN_TRANSACTION, Driver
from .postgres_watch import Watch


def in_optional_stage() -> bool:
    return bool(optional_tokens())


def optional_stage_ran_out() -> bool:
    """Whether an optional stage is about to drop a stop: its own, with none from further out."""
    return any(has_run_out(each) and stopped_parent(each) is None for each in optional_tokens())


@contextmanager
def savepoint(driver: Driver, calls: Calls, grace: float) -> Iterator[None]:
    """On PostgreSQL, a statement that a stop cancels in this block undoes only the block."""

    def run(sql: str) -> None:
        with Watch(driver, calls, grace, cancels=False), shield(None):
            with driver.connection.cursor() as cursor:
                cursor.execute(sql)

    # Either exit may find the savepoint gone, since the block may have committed.
    run("SAVEPOINT stopcard")
    try:
        yield
    except Cancelled:
        if driver.status() == FAILED:
            with suppress(driver.connection.DatabaseError):
                run("ROLLBACK TO stopcard")
        raise
    finally:
        if driver.status() == IN_TRANSACTION:
            try:
                run("SAVEPOINT stopcard_exit; RELEASE stopcard")
            except driver.connection.DatabaseError:
                run("ROLLBACK TO stopcard_exit; RELEASE stopcard_exit")
