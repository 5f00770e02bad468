"""asyncpg cancels a statement by itself, but its cleanup waits for a frozen server without end."""

import sys
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any
from weakref import WeakSet

from stopcard import Cancelled, current_token

from ..._blocks.block import own_interrupter
from ..._tokens.errors import broke_connection, errors_in
from .._install import Library, Patch
from .._stoppable import stoppable
from . import _sql

_stopped: WeakSet[Any] = WeakSet()  # the connections on which a stop has cancelled a statement


def _bounded(original: Any, connection_of: Callable[..., Any], *, raises: bool) -> Any:
    """After the grace it closes the connection, and raises the stop if it `raises`."""

    async def clean_up(*args: Any, **options: Any) -> Any:
        # A call that begins before the request is interrupted, like any other await.
        if not (token := current_token()).requested or stoppable() is None:
            return await original(*args, **options)
        connection = connection_of(*args, **options)
        try:
            async with sys.modules["asyncio"].timeout(_sql.GRACE) as limit:
                return await original(*args, **options)
        except TimeoutError:
            if not limit.expired():
                raise
        connection.terminate()  # which also gives its place back to asyncpg's pool
        if raises:
            raise broke_connection(Cancelled(token))
        return None

    return clean_up


_close = partial(_bounded, connection_of=lambda self, **_: self, raises=False)
_release = partial(
    _bounded,
    connection_of=lambda self, connection, **_: getattr(connection, "_con", None),
    raises=False,
)
# A rollback must raise too, or SQLAlchemy would put the closed connection back in its pool.
_end_transaction = partial(_bounded, connection_of=lambda self: self._connection, raises=True)


def _start(original: Any) -> Any:
    """An interrupted BEGIN would make each later transaction a savepoint, never committed."""

    async def start(self: Any) -> None:
        try:
            await original(self)
        except BaseException as error:
            interrupted = current_token().requested and errors_in(error) is None
            if interrupted and self._connection._top_xact is self:
                self._state = type(self._state).STARTED
                await self._Transaction__rollback()
            raise

    return start


def _cancel(original: Any) -> Any:
    def cancel(self: Any, *args: Any, **options: Any) -> None:
        if current_token().requested:  # a callback, in the context of the statement
            _stopped.add(self)
        original(self, *args, **options)

    return cancel


def _commit(original: Any) -> Any:
    async def commit(self: Any) -> Any:
        if self._nested or self._state.name != "STARTED":
            return await original(self)
        calls = stoppable() if own_interrupter() else None
        try:
            if calls is not None and not calls.is_cleanup:
                calls.token.check()
            await _require_whole(self)
        except BaseException:
            await self._Transaction__rollback()  # SQLAlchemy takes the transaction to be over
            raise
        # An interrupt would not wait to hear whether the commit has gone through.
        with nullcontext() if calls is None else _sql.outlasting(_sql.GRACE, "a COMMIT"):
            await original(self)
        return _sql.note_commit()

    return _end_transaction(commit)


async def _require_whole(transaction: Any) -> None:
    if (connection := transaction._connection) in _stopped:
        _stopped.discard(connection)
        failed = sys.modules["asyncpg"].InFailedSQLTransactionError
        try:
            await connection.execute("SELECT 1")  # asyncpg does not show the status
        except failed:
            raise failed(_sql.LOST) from None


_TRANSACTION = "asyncpg.transaction:Transaction"

PATCHES = Library(
    "asyncpg",
    oldest="0.27",
    otherwise="a frozen server will hold up its cleanup",
    needs=[
        "asyncpg.connection:Connection._top_xact",
        "asyncpg.pool:PoolConnectionProxy._con",
        *(f"{_TRANSACTION}.{name}" for name in ("_connection", "_nested", "_state")),
    ],
).patches(
    Patch("asyncpg.connection:Connection._cancel_current_command", _cancel),
    Patch("asyncpg.connection:Connection.close", lambda close: _close(_sql.handing_back(close))),
    Patch("asyncpg.pool:Pool.release", lambda release: _release(_sql.handing_back(release))),
    Patch(f"{_TRANSACTION}.start", _start),
    Patch(f"{_TRANSACTION}._Transaction__commit", _commit),
    Patch(f"{_TRANSACTION}._Transaction__rollback", _end_transaction),
)
