"""asyncpg cancels a statement by itself, but its cleanup waits for a frozen server without end."""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any
from weakref import WeakSet

from stopcard import current_token

from ..._tokens.errors import broke_connection
from .._install import Patch
from .._stoppable import stoppable
from ._sql.lost import LOST
from ._sql.postgres_watch import GRACE

_stopped: WeakSet[Any] = WeakSet()  # the connections on which a stop has cancelled a statement


def _bounded(original: Any, connection_of: Callable[..., Any], *, raises: bool) -> Any:
    """After the grace it closes the connection, and raises the stop if it `raises`."""

    async def clean_up(*args: Any, **options: Any) -> Any:
        import asyncio

        # A call that begins before the request is interrupted, like any other await.
        if not current_token().requested or (calls := stoppable()) is None:
            return await original(*args, **options)
        connection = connection_of(*args, **options)
        try:
            async with asyncio.timeout(GRACE) as limit:
                return await original(*args, **options)
        except TimeoutError:
            if not limit.expired():
                raise
        connection.terminate()  # which also gives its place back to asyncpg's pool
        if raises:
            raise broke_connection(calls.stop())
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
            interrupted = current_token().requested and not isinstance(error, Exception)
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
    async def commit(self: Any) -> None:
        if self._connection in _stopped and not self._nested:
            failed = sys.modules["asyncpg"].InFailedSQLTransactionError
            _stopped.discard(self._connection)
            try:
                await self._connection.execute("SELECT 1")  # asyncpg does not show the status
            except failed:
                await self._Transaction__rollback()
                raise failed(LOST) from None
            except BaseException:
                self._connection.terminate()  # the transaction would stay open
                raise
        await original(self)

    return _end_transaction(commit)


PATCHES = [
    Patch("asyncpg.connection:Connection._cancel_current_command", _cancel),
    Patch("asyncpg.connection:Connection.close", _close),
    Patch("asyncpg.pool:Pool.release", _release),
    Patch("asyncpg.transaction:Transaction.start", _start),
    Patch("asyncpg.transaction:Transaction._Transaction__commit", _commit),
    Patch("asyncpg.transaction:Transaction._Transaction__rollback", _end_transaction),
]
