"""Cancelling a running PostgreSQL statement on the server, for psycopg and psycopg2."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from datetime import timedelta
from typing import TypeVar

from stopcard import current_token

from ..patching._calls import Calls
from ..patching._libraries._sql.optional import in_optional_stage, savepoint
from ..patching._libraries._sql.postgres_drivers import driver_for
from ..patching._libraries._sql.postgres_watch import GRACE, Watch
from ._processes.stopping import grace_seconds

__all__ = ["interruptible"]

C = TypeVar("C")


@contextmanager
def interruptible(connection: C, *, grace: float | timedelta | None = GRACE) -> Iterator[C]:
    """Cancel a statement that runs on `connection` when the token current at entry is requested.

        with interruptible(connection):
            rows = connection.execute(query).fetchall()

    The connection stays usable, unless the server has not answered after `grace` real seconds
    (None: never). Then it is closed. In an optional stage, the block is a savepoint of any open
    transaction. Raises `Cancelled` on entry and for such a stop, and `TypeError` unless
    `connection` is a blocking one of psycopg or psycopg2.
    """
    driver = driver_for(connection)
    if driver is None:
        raise TypeError(
            f"connection must be a blocking connection of psycopg or psycopg2, not {connection!r}. "
            "For a framework's connection or an async one, call patch_blocking()"
        )
    seconds = grace_seconds(grace)
    token = current_token()
    token.check()
    calls = Calls(token)
    protects = in_optional_stage() and driver.can_set_savepoint()
    with (
        savepoint(driver, calls, seconds) if protects else nullcontext(),
        Watch(driver, calls, seconds),
    ):
        yield connection
