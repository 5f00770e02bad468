"""SQLAlchemy's calls on a driver."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

from stopcard import Cancelled, Interrupted

from ..._blocks.block import own_interrupter
from .._install import Library, Patch
from .._stoppable import stoppable
from . import _sql
from ._sql import LOST, dbapi, handing_back


def _execute(original: Any) -> Any:
    def execute(self: Any, cursor: Any, statement: str, *args: Any, **options: Any) -> Any:
        call = partial(original, self, cursor, statement, *args, **options)
        return dbapi.execute(getattr(cursor, "connection", None), call, statement)

    return execute


def _of_driver(connection: Any) -> Any:
    """SQLAlchemy passes the pool's proxy, or at times the driver's connection itself."""
    return getattr(connection, "dbapi_connection", connection)


def _on_connection(make_call: Any) -> Any:
    def wrap(original: Any) -> Any:
        def method(self: Any, dbapi_connection: Any) -> Any:
            return make_call(
                _of_driver(dbapi_connection), partial(original, self, dbapi_connection)
            )

        return method

    return wrap


def _roll_back_to_savepoint(original: Any) -> Any:
    def roll_back(self: Any, connection: Any, name: str) -> None:
        dbapi.tidy(_of_driver(connection.connection), partial(original, self, connection, name))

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


def _leave_async_session(original: Any) -> Any:
    """It commits in a task of its own, whose outcome an interrupt would hide."""

    async def leave(self: Any, kind: object, *exc_info: Any) -> Any:
        if kind is not None or own_interrupter() is None or stoppable() is None:
            return await original(self, kind, *exc_info)
        with _sql.outlasting(_sql.GRACE, "a session's commit"):
            await original(self, kind, *exc_info)
        return _sql.note_commit()

    return leave


class _Rows:
    """Stands in for a cursor that gets its rows from the database as they are fetched."""

    def __init__(self, cursor: Any, fetch: Callable[[Any], Any]) -> None:
        own = self.__dict__  # any other attribute is set on the cursor
        own["_cursor"], own["_fetch"] = cursor, fetch
        own["fetchone"] = partial(fetch, cursor.fetchone)

    def fetchmany(self, *args: Any, **options: Any) -> Any:
        return self._fetch(partial(self._cursor.fetchmany, *args, **options))

    def fetchall(self) -> Any:
        return self._fetch(self._cursor.fetchall)

    def close(self) -> None:
        dbapi.close(self._cursor, self._cursor.close)

    @property
    def description(self) -> Any:
        return self._cursor.description

    def __iter__(self) -> Iterator[Any]:
        return iter(self.fetchone, None)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cursor, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._cursor, name, value)


def _make_result(original: Any) -> Any:
    def make_result(self: Any) -> Any:
        if (fetch := dbapi.fetcher(self.cursor)) is not None:
            self.cursor = _Rows(self.cursor, fetch)
        return original(self)

    return make_result


def _fetch_inserted(original: Any) -> Any:
    def fetch_inserted(self: Any, cursor: Any) -> Any:
        fetch = dbapi.fetcher(cursor)
        return original(self, cursor if fetch is None else _Rows(cursor, fetch))

    return fetch_inserted


def _handle_error(original: Any) -> Any:
    """SQLAlchemy keeps the connection after an `Exception`, and drops it after anything else.

    So it is shown the kind of stop that suits the connection. It still raises the real one.
    """

    def handle(self: Any, e: Any, statement: Any, *args: Any, **options: Any) -> None:
        if isinstance(e, Cancelled) and not (self.closed or self.invalidated):
            is_sound = dbapi.is_sound(_of_driver(self.connection))
            if is_sound != isinstance(e, Interrupted):
                e = (Interrupted if is_sound else Cancelled)(e.token)
            _parameters, _cursor, context, *_ = args
            if context is None:  # with a statement, it would wrap the stop
                statement = None
        original(self, e, statement, *args, **options)

    return handle


def _reset(original: Any) -> Any:
    """Before 2.1, a pool takes a connection back only if its reset has raised an `Exception`."""

    def reset(fairy: Any, /, *args: Any, **options: Any) -> None:
        try:
            original(fairy, *args, **options)
        except Cancelled as stop:  # the pool logs this and goes on, and the next call raises again
            raise ConnectionAbortedError("a stop has ended the reset of a connection") from stop

    return reset


_DIALECT = "sqlalchemy.engine.default:DefaultDialect"
_CONTEXT = "sqlalchemy.engine.default:DefaultExecutionContext"
_PSYCOPG2 = "sqlalchemy.dialects.postgresql.psycopg2:PGDialect_psycopg2"
_TRANSACTION = "sqlalchemy.orm.session:SessionTransaction"
_ASYNC = "sqlalchemy.ext.asyncio"

PATCHES = Library(
    "SQLAlchemy",
    oldest="1.4.46",  # before it, a pool can lose a connection to any `BaseException`
    otherwise="its statements on psycopg2 and SQLite will not be stopped",
    needs=[f"{_TRANSACTION}._rollback_exception", f"{_TRANSACTION}._transaction_is_closed"],
).patches(
    Patch(f"{_DIALECT}.do_execute", _execute),
    Patch(f"{_DIALECT}.do_execute_no_params", _execute),
    Patch(f"{_DIALECT}.do_executemany", _execute),
    Patch(f"{_PSYCOPG2}.do_executemany", _execute),
    Patch(f"{_PSYCOPG2}.do_ping", _on_connection(dbapi.tidy)),
    Patch(f"{_DIALECT}.do_commit", _on_connection(dbapi.commit)),
    Patch(f"{_DIALECT}.do_rollback", _on_connection(dbapi.tidy)),
    Patch(f"{_DIALECT}.do_rollback_to_savepoint", _roll_back_to_savepoint),
    Patch(f"{_CONTEXT}._setup_result_proxy", _make_result),
    Patch(f"{_CONTEXT}.fetchall_for_returning", _fetch_inserted, optional=True),
    Patch("sqlalchemy.engine.base:Connection._handle_dbapi_exception", _handle_error),
    Patch("sqlalchemy.pool.base:_ConnectionFairy._reset", _reset),
    Patch(f"{_TRANSACTION}.__exit__", _leave_session_transaction),
    Patch(f"{_ASYNC}.engine:AsyncConnection.__aexit__", handing_back),
    Patch(f"{_ASYNC}.session:AsyncSession.__aexit__", handing_back),
    Patch(f"{_ASYNC}.session:_AsyncSessionContextManager.__aexit__", _leave_async_session),
)
