"""SQLAlchemy's calls on a driver."""

from functools import partial
from typing import Any

from stopcard import Cancelled

from .._install import Patch
from .._stoppable import stoppable
from ._sql import dbapi
from ._sql.lost import LOST


def _execute(original: Any) -> Any:
    def execute(self: Any, cursor: Any, *args: Any, **options: Any) -> Any:
        call = partial(original, self, cursor, *args, **options)
        return dbapi.execute(getattr(cursor, "connection", None), call)

    return execute


def _on_connection(make_call: Any) -> Any:
    def wrap(original: Any) -> Any:
        def method(self: Any, dbapi_connection: Any) -> Any:
            # It is the pool's proxy, or the driver's connection itself.
            connection = getattr(dbapi_connection, "dbapi_connection", dbapi_connection)
            return make_call(connection, partial(original, self, dbapi_connection))

        return method

    return wrap


def _roll_back_to_savepoint(original: Any) -> Any:
    def roll_back(self: Any, connection: Any, name: str) -> None:
        dbapi.tidy(
            connection.connection.dbapi_connection, partial(original, self, connection, name)
        )

    return roll_back


def _leave_session_transaction(original: Any) -> Any:
    def leave(self: Any, kind: object, *exc_info: Any) -> None:
        cause = self._rollback_exception  # it has failed a flush
        lost = kind is None and _is_stop(cause) and not self._transaction_is_closed()
        original(self, kind, *exc_info)
        if lost:
            from sqlalchemy.exc import PendingRollbackError

            raise PendingRollbackError(LOST)

    return leave


def _is_stop(error: BaseException | None) -> bool:
    from ..._tasks.asyncio_cancels import OURS  # late, since it imports asyncio

    return error is not None and (isinstance(error, Cancelled) or error.args == (OURS,))


class _Fetcher:
    """Stands in for a cursor during one fetch, so that SQLAlchemy sees a stop as the cursor's."""

    def __init__(self, cursor: Any) -> None:
        self._cursor = cursor

    def fetchone(self) -> Any:
        return dbapi.fetch(self._cursor, self._cursor.fetchone)

    def fetchmany(self, *size: int) -> Any:
        return dbapi.fetch(self._cursor, partial(self._cursor.fetchmany, *size))

    def fetchall(self) -> Any:
        return dbapi.fetch(self._cursor, self._cursor.fetchall)

    def close(self) -> None:
        dbapi.tidy(self._cursor.connection, self._cursor.close)


def _fetcher(cursor: Any) -> Any:
    return _Fetcher(cursor) if stoppable() and dbapi.fetches_lazily(cursor) else cursor


def _fetch(original: Any) -> Any:
    def fetch(self: Any, result: Any, dbapi_cursor: Any, *args: Any, **options: Any) -> Any:
        return original(self, result, _fetcher(dbapi_cursor), *args, **options)

    return fetch


def _fill_buffer(original: Any) -> Any:
    def fill(self: Any, dbapi_cursor: Any, *args: Any, **options: Any) -> None:
        original(self, _fetcher(dbapi_cursor), *args, **options)

    return fill


def _handle_error(original: Any) -> Any:
    def handle(self: Any, e: BaseException, *args: Any, **options: Any) -> Any:
        if isinstance(e, Cancelled):
            from sqlalchemy import event

            if not event.contains(self.dialect, "handle_error", _keep_sound_connection):
                event.listen(self.dialect, "handle_error", _keep_sound_connection)
        return original(self, e, *args, **options)

    return handle


def _keep_sound_connection(context: Any) -> None:
    """SQLAlchemy drops a connection on any `BaseException`, and an in-memory database with it."""
    connection = context.connection
    if connection is None or connection.closed or connection.invalidated:
        return
    if isinstance(context.original_exception, Cancelled):
        context.is_disconnect = not dbapi.is_sound(connection.connection.dbapi_connection)


_DIALECT = "sqlalchemy.engine.default:DefaultDialect"
_PSYCOPG2 = "sqlalchemy.dialects.postgresql.psycopg2:PGDialect_psycopg2"
_STRATEGIES = "sqlalchemy.engine.cursor"

PATCHES = [
    Patch(f"{_DIALECT}.do_execute", _execute),
    Patch(f"{_DIALECT}.do_execute_no_params", _execute),
    Patch(f"{_DIALECT}.do_executemany", _execute),
    Patch(f"{_PSYCOPG2}.do_executemany", _execute),
    Patch(f"{_PSYCOPG2}.do_ping", _on_connection(dbapi.tidy)),
    Patch(f"{_DIALECT}.do_commit", _on_connection(dbapi.commit)),
    Patch(f"{_DIALECT}.do_rollback", _on_connection(dbapi.tidy)),
    Patch(f"{_DIALECT}.do_rollback_to_savepoint", _roll_back_to_savepoint),
    Patch("sqlalchemy.orm.session:SessionTransaction.__exit__", _leave_session_transaction),
    Patch(f"{_STRATEGIES}:CursorFetchStrategy.fetchone", _fetch),
    Patch(f"{_STRATEGIES}:CursorFetchStrategy.fetchmany", _fetch),
    Patch(f"{_STRATEGIES}:CursorFetchStrategy.fetchall", _fetch),
    Patch(f"{_STRATEGIES}:BufferedRowCursorFetchStrategy.__init__", _fill_buffer),
    Patch(f"{_STRATEGIES}:BufferedRowCursorFetchStrategy._buffer_rows", _fetch),
    Patch(f"{_STRATEGIES}:BufferedRowCursorFetchStrategy.fetchmany", _fetch),
    Patch(f"{_STRATEGIES}:BufferedRowCursorFetchStrategy.fetchall", _fetch),
    Patch("sqlalchemy.engine.base:Connection._handle_dbapi_exception", _handle_error),
]
