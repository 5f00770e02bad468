"""Cancelling a running PostgreSQL statement on the server, for psycopg and psycopg2."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache, partial
from typing import Any, TypeVar

from stopcard import Cancelled, shield

from .._workflows.stage import optional_tokens
from ..patching._calls import Calls
from ..patching._catalog import install_for_own_calls
from ..patching._libraries._sql import GRACE, dbapi, postgres
from ..patching._libraries._sql.postgres import FAILED, IN_TRANSACTION, Canceller, status
from ..patching._stoppable import expect_own_calls
from ._processes.stopping import grace_seconds

__all__ = ["interruptible"]

C = TypeVar("C")

expect_own_calls()

_executing: set[int] = set()  # the ids of the psycopg2 connections that an own cursor is using


@contextmanager
def interruptible(connection: C, *, grace: float | timedelta | None = GRACE) -> Iterator[C]:
    """Let the blocks around stop the statements of `connection`, as `patch_blocking` would.

        with interruptible(connection):
            rows = connection.execute(query).fetchall()

    The connection stays usable, unless the server has not answered after `grace` real seconds
    (None: never). Then it is closed. In an optional stage, the block is a savepoint of any open
    transaction. Raises `Interrupted` or `Cancelled` on entry and for a stopped statement, and
    `TypeError` unless `connection` is a blocking one of psycopg or psycopg2.
    """
    if postgres.is_psycopg(connection):
        install_for_own_calls("_libraries.psycopg")
    elif not postgres.is_psycopg2(connection):
        raise TypeError(
            f"connection must be a blocking connection of psycopg or psycopg2, not {connection!r}. "
            "For a framework's connection or an async one, call patch_blocking()"
        )
    with ExitStack() as stack:
        stack.enter_context(postgres.own_connection(connection, grace_seconds(grace)))
        if (calls := postgres.stoppable_on(connection)) is not None:
            calls.check()
            if optional_tokens() and _can_set_savepoint(connection):
                stack.enter_context(_savepoint(connection, calls))
            if postgres.is_psycopg2(connection):
                stack.enter_context(_following_psycopg2(connection, calls))
        yield connection


@contextmanager
def _following_psycopg2(connection: Any, calls: Calls) -> Iterator[None]:
    """psycopg2 cannot be patched. So new cursors get a subclass, and any other call is watched."""
    factory = connection.cursor_factory
    with connection.cursor() as cursor:
        connection.cursor_factory = own = _stoppable_kind(cursor.__class__)
    try:
        with Canceller(
            connection, calls, cancels=True, spares=lambda: id(connection) in _executing
        ):
            yield
    finally:
        if connection.cursor_factory is own:
            connection.cursor_factory = factory


@cache
def _stoppable_kind(base: Any) -> Any:
    def stoppable_method(original: Callable[..., Any]) -> Any:
        def method(self: Any, *args: Any, **options: Any) -> Any:
            _executing.add(id(self.connection))
            try:
                return dbapi.execute(self.connection, partial(original, self, *args, **options))
            finally:
                _executing.discard(id(self.connection))

        return method

    if base.__module__ == __name__:  # in a nested block
        return base
    names = ("execute", "executemany", "callproc")
    return type(
        base.__name__, (base,), {name: stoppable_method(getattr(base, name)) for name in names}
    )


def _can_set_savepoint(connection: Any) -> bool:
    in_pipeline = postgres.is_psycopg(connection) and connection.pgconn.pipeline_status
    return status(connection) == IN_TRANSACTION and not in_pipeline


@contextmanager
def _savepoint(connection: Any, calls: Calls) -> Iterator[None]:
    """A statement that a stop cancels in this block undoes only the block.

    Otherwise a stop that an optional stage drops would take the earlier writes with it.
    """

    def run(sql: str) -> None:
        with Canceller(connection, calls, cancels=False), shield(None):
            with connection.cursor() as cursor:
                cursor.execute(sql)

    # Either exit may find the savepoint gone, since the block may have committed.
    run("SAVEPOINT stopcard")
    try:
        yield
    except Cancelled:
        if status(connection) == FAILED:
            with suppress(connection.DatabaseError):
                run("ROLLBACK TO stopcard")
        raise
    finally:
        if status(connection) == IN_TRANSACTION:
            try:
                run("SAVEPOINT stopcard_exit; RELEASE stopcard")
            except connection.DatabaseError:
                run("ROLLBACK TO stopcard_exit; RELEASE stopcard_exit")
