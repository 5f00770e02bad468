"""Django's calls on a driver."""

import sys
from collections.abc import Iterator
from functools import partial
from typing import Any
from weakref import WeakSet

from stopcard import Cancelled, current_token

from .._install import Patch
from .._stoppable import stoppable
from ._sql import dbapi
from ._sql.lost import LOST

_doomed: WeakSet[Any] = WeakSet()  # the databases whose `needs_rollback` a stop has set


def _execute(original: Any) -> Any:
    def execute(self: Any, *args: Any, **options: Any) -> Any:
        with _NotingBreaks(self.db):
            return dbapi.execute(self.db.connection, partial(original, self, *args, **options))

    return execute


def _cursor_attribute(original: Any) -> Any:
    def attribute(self: Any, name: str) -> Any:
        method = original(self, name)
        if not (name.startswith("fetch") and dbapi.fetches_lazily(self.cursor)):
            return method
        return lambda *args, **options: _fetch(self, partial(method, *args, **options))

    return attribute


def _iterate(original: Any) -> Any:
    def iterate(self: Any) -> Iterator[Any]:
        rows: Iterator[Any] = original(self)
        if not dbapi.fetches_lazily(self.cursor):
            return rows
        end = object()
        return iter(partial(_fetch, self, partial(next, rows, end)), end)

    return iterate


def _fetch(cursor: Any, call: Any) -> Any:
    with _NotingBreaks(cursor.db):
        return dbapi.fetch(cursor.cursor, call)


def _on_connection(make_call: Any) -> Any:
    def wrap(original: Any) -> Any:
        def method(self: Any, *args: Any) -> Any:
            with _NotingBreaks(self), self.wrap_database_errors:
                return make_call(self.connection, partial(original, self, *args))

        return method

    return wrap


def _leave_atomic(original: Any) -> Any:
    def leave(self: Any, kind: object, *exc_info: Any) -> None:
        transaction = sys.modules["django.db.transaction"]
        database = transaction.get_connection(self.using)
        lost = kind is None and database in _doomed
        stopped = kind is not None and current_token().requested
        try:
            original(self, kind, *exc_info)
        finally:
            if not (database.needs_rollback and database.in_atomic_block):
                _doomed.discard(database)
            elif stopped:
                _doomed.add(database)
        if lost:
            raise transaction.TransactionManagementError(LOST)

    return leave


def _set_rollback(original: Any) -> Any:
    def set_rollback(self: Any, rollback: bool) -> None:
        original(self, rollback)
        _doomed.discard(self)  # the program has decided for itself

    return set_rollback


def _is_usable(original: Any) -> Any:
    def is_usable(self: Any) -> Any:
        try:
            return dbapi.tidy(self.connection, partial(original, self))
        except Cancelled:  # it has not answered, and Django must get as far as closing it
            return False

    return is_usable


def _connect(original: Any) -> Any:
    def connect(self: Any) -> None:
        try:
            original(self)
        except Cancelled:
            self.close()  # or Django would keep it, without its time zone or its role
            raise

    return connect


def _open_sqlite(original: Any) -> Any:
    def open_sqlite(self: Any, conn_params: dict[str, Any]) -> Any:
        if (calls := stoppable()) is None:
            return original(self, conn_params)
        return dbapi.sqlite_calls().connect(
            calls,
            lambda factory: original(self, {**conn_params, "factory": factory}),
            conn_params.get("factory"),
        )

    return open_sqlite


class _NotingBreaks:
    """Django checks a kept connection at the end of a request only if it has seen an error."""

    def __init__(self, database: Any) -> None:
        self._database = database

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, Cancelled):
            self._database.errors_occurred = not dbapi.is_sound(self._database.connection)


_CURSOR = "django.db.backends.utils:CursorWrapper"
_DATABASE = "django.db.backends.base.base:BaseDatabaseWrapper"

PATCHES = [
    Patch(f"{_CURSOR}._execute", _execute),
    Patch(f"{_CURSOR}._executemany", _execute),
    Patch(f"{_CURSOR}.callproc", _execute),
    Patch(f"{_CURSOR}.__getattr__", _cursor_attribute),
    Patch(f"{_CURSOR}.__iter__", _iterate),
    Patch(f"{_DATABASE}.connect", _connect),
    Patch(f"{_DATABASE}._commit", _on_connection(dbapi.commit)),
    Patch(f"{_DATABASE}._rollback", _on_connection(dbapi.tidy)),
    Patch(f"{_DATABASE}._savepoint_rollback", _on_connection(dbapi.tidy)),
    Patch(f"{_DATABASE}.set_rollback", _set_rollback),
    Patch("django.db.transaction:Atomic.__exit__", _leave_atomic),
    Patch("django.db.backends.postgresql.base:DatabaseWrapper.is_usable", _is_usable),
    Patch("django.db.backends.sqlite3.base:DatabaseWrapper.get_new_connection", _open_sqlite),
]
