"""Django's calls on a driver."""

import sys
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

from stopcard import Cancelled, current_token

from .._install import Library, Patch
from .._stoppable import stoppable
from ._sql import LOST, dbapi, note_commit, outlasting

_HOOK_SECONDS = 5

_doomed: WeakSet[Any] = WeakSet()  # the databases whose `needs_rollback` a stop has set


def _call(database: Any, make_call: Callable[..., Any], *args: Any) -> Any:
    try:
        with database.wrap_database_errors:
            return make_call(*args)
    except Cancelled:
        if not dbapi.is_sound(database.connection):
            database.errors_occurred = True  # so Django checks it at the end of the request
            if database.in_atomic_block:  # whose exit would connect again, to a frozen server
                _doomed.add(database)
                with suppress(Exception):
                    database.close()
        raise


def _execute(original: Any) -> Any:
    def execute(self: Any, *args: Any, **options: Any) -> Any:
        call = partial(original, self, *args, **options)
        return _call(self.db, dbapi.execute, self.db.connection, call, *args[:1])

    return execute


def _cursor_attribute(original: Any) -> Any:
    def attribute(self: Any, name: str) -> Any:
        method = original(self, name)
        if not name.startswith(("fetch", "close")) or (fetch := dbapi.fetcher(self.cursor)) is None:
            return method
        if name == "close":
            return partial(dbapi.close, self.cursor, method)
        return lambda *args, **options: _call(self.db, fetch, partial(method, *args, **options))

    return attribute


def _iterate(original: Any) -> Any:
    def iterate(self: Any) -> Iterator[Any]:
        rows: Iterator[Any] = original(self)
        if (fetch := dbapi.fetcher(self.cursor)) is None:
            return rows
        end = object()
        return iter(partial(_call, self.db, fetch, partial(next, rows, end)), end)

    return iterate


def _on_connection(make_call: Any) -> Any:
    def wrap(original: Any) -> Any:
        def method(self: Any, *args: Any) -> None:
            if self.connection is not None:  # without one, each does nothing
                _call(self, make_call, self.connection, partial(original, self, *args))

        return method

    return wrap


def _run_hooks(original: Any) -> Any:
    """A `COMMIT` and its `on_commit` hooks are one step."""

    def run_hooks(self: Any) -> Any:
        if not self.run_on_commit:
            return original(self)
        limit = outlasting(_HOOK_SECONDS, "the on_commit hooks") if stoppable() else nullcontext()
        try:
            with limit:
                return original(self)
        finally:
            note_commit()

    return run_hooks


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
    """Its first statements may wait for a lock, so the connection is made before them."""

    def open_sqlite(self: Any, conn_params: dict[str, Any]) -> Any:
        if stoppable() is None:
            return original(self, conn_params)
        connection = (conn_params.get("factory") or self.Database.Connection)(**conn_params)
        params = {**conn_params, "factory": lambda *args, **options: connection}
        try:
            sql = self.settings_dict["OPTIONS"].get("init_command")
            return dbapi.execute(connection, partial(original, self, params), sql)
        except BaseException:
            connection.close()
            raise

    return open_sqlite


_CURSOR = "django.db.backends.utils:CursorWrapper"
_DATABASE = "django.db.backends.base.base:BaseDatabaseWrapper"

PATCHES = Library(
    "Django",
    oldest="4.2",
    otherwise="its statements on psycopg2 and SQLite will not be stopped, and its hooks may be cut",
    needs=[
        f"{_DATABASE}.{name}" for name in ("errors_occurred", "needs_rollback", "run_on_commit")
    ],
).patches(
    Patch(f"{_CURSOR}._execute", _execute),
    Patch(f"{_CURSOR}._executemany", _execute),
    Patch(f"{_CURSOR}.callproc", _execute),
    Patch(f"{_CURSOR}.__getattr__", _cursor_attribute),
    Patch(f"{_CURSOR}.__iter__", _iterate),
    Patch(f"{_DATABASE}.connect", _connect),
    Patch(f"{_DATABASE}._commit", _on_connection(dbapi.commit)),
    Patch(f"{_DATABASE}._rollback", _on_connection(dbapi.tidy)),
    Patch(f"{_DATABASE}._savepoint_rollback", _on_connection(dbapi.tidy)),
    Patch(f"{_DATABASE}.run_and_clear_commit_hooks", _run_hooks),
    Patch(f"{_DATABASE}.set_rollback", _set_rollback),
    Patch("django.db.transaction:Atomic.__exit__", _leave_atomic),
    Patch("django.db.backends.postgresql.base:DatabaseWrapper.is_usable", _is_usable),
    Patch("django.db.backends.sqlite3.base:DatabaseWrapper.get_new_connection", _open_sqlite),
)
