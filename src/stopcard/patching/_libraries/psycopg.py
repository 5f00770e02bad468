"""psycopg, whose every exchange with the server is a generator that `Connection.wait` drives."""

import sys
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from inspect import iscoroutinefunction
from typing import Any
from weakref import WeakKeyDictionary

from stopcard import Cancelled, current_token, shield

from ..._blocks.block import own_interrupter
from .._calls import Calls
from .._install import Library, Patch
from .._stoppable import is_in_force, stoppable
from ._sql import LOST, note_commit, postgres
from ._sql.postgres import IDLE, IN_TRANSACTION, RUNNING, Canceller, status

_Exchange = Generator[Any, Any, Any]

# These tidy up, or keep psycopg's own books. Only a server that does not answer ends them.
_TIDYING = ("_rollback_gen", "_close_gen", "_enter_gen", "_set_")
_LEAVING = "_exit_gen"  # a transaction or a pipeline, which psycopg cannot be refused

# The token of the cleanup that has found a connection's pipeline empty, and so owns what is in it.
_cleanups: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


def _tidies(name: str) -> bool:
    return name.startswith(_TIDYING) or (name == _LEAVING and sys.exception() is not None)


def _canceller(connection: Any, name: str, calls: Calls) -> Canceller:
    if calls.is_cleanup and connection.pgconn.pipeline_status:
        if status(connection) != RUNNING:
            _cleanups[connection] = calls.token
        elif _cleanups.get(connection) is not calls.token:
            # The pipeline still holds statements of the stopped work, and they come first.
            return Canceller(connection, Calls(current_token()), cancels=True)
    return Canceller(connection, calls, cancels=not _tidies(name))


def _wait(original: Any) -> Any:
    def wait(self: Any, gen: _Exchange, *args: Any, **options: Any) -> Any:
        if (calls := postgres.stoppable_on(self)) is None:
            return original(self, gen, *args, **options)
        name = getattr(gen, "__name__", "")
        if name != _LEAVING and not _tidies(name):
            calls.check()
        if name == "notifies":  # there is no statement to cancel, and a selector is patched
            plain = sys.modules["psycopg.waiting"].wait_selector
            return plain(gen, self.pgconn.socket, options.pop("interval", 0.1), **options)
        # The shield keeps a patched `select` from abandoning the exchange half-way.
        with _canceller(self, name, calls), shield(None):
            return original(self, gen, *args, **options)

    return wait


def _wait_async(original: Any) -> Any:
    async def wait(self: Any, gen: _Exchange, *args: Any, **options: Any) -> Any:
        name = getattr(gen, "__name__", "")
        if (calls := stoppable()) is None or name == "notifies":
            return await original(self, gen, *args, **options)
        if own_interrupter() is None:
            async with _canceller_for_child(self, name):
                return await original(self, gen, *args, **options)
        if name != _LEAVING and not _tidies(name) and calls.token.requested:
            await postgres.raise_in_task(calls)
        # The shield keeps the interrupt away until the server has said how the statement ended.
        async with _canceller(self, name, calls):
            with shield(None):
                return await original(self, gen, *args, **options)

    return wait


def _canceller_for_child(connection: Any, name: str) -> Canceller:
    """A task that has entered no block may serve others: its statement ends only if it does."""
    task, tidies = sys.modules["asyncio"].current_task(), _tidies(name)
    cancels_before = task.cancelling()

    def spares() -> bool:
        return not tidies and task.cancelling() <= cancels_before

    return Canceller(connection, Calls(current_token()), cancels=not tidies, spares=spares)


def _try_cancel_async(original: Any) -> Any:
    """psycopg's answer to a task's cancel, which a frozen server holds up. In 3.1 it is plain."""

    async def try_cancel(self: Any, **options: Any) -> None:
        if not postgres.is_stopping(self):
            await original(self, **options)

    return try_cancel if iscoroutinefunction(original) else original


@contextmanager
def _committing(owner: Any, exc_type: object = None, *_: object) -> Iterator[None]:
    """Around a `commit` or an `__exit__`, whose arguments it takes."""
    connection = getattr(owner, "connection", owner)
    rolls_back = exc_type is not None or getattr(owner, "force_rollback", False)
    lost = not rolls_back and postgres.forget_stop(connection)
    commits = not rolls_back and status(connection) in (IN_TRANSACTION, RUNNING)
    yield
    if lost:
        raise sys.modules["psycopg"].errors.InFailedSqlTransaction(LOST)
    if commits and status(connection) == IDLE and (is_in_force() or postgres.is_own(connection)):
        note_commit()


def _commit(original: Any) -> Any:
    def commit(*args: Any) -> Any:
        with _committing(*args):
            return original(*args)

    async def commit_async(*args: Any) -> Any:
        with _committing(*args):
            return await original(*args)

    return commit_async if iscoroutinefunction(original) else commit


def _wait_connect(original: Any) -> Any:
    def wait_connect(*args: Any, **options: Any) -> Any:
        # The binary build's waits in C. The plain one waits in a selector, which is patched.
        plain = sys.modules["psycopg.waiting"].wait_connect_gen
        return (original if stoppable() is None else plain)(*args, **options)

    return wait_connect


def _wait_for_pool(original: Any) -> Any:
    """The pool would hand its next connection to a client that has left by a `BaseException`."""

    def wait(self: Any, *args: Any, **options: Any) -> Any:
        try:
            return original(self, *args, **options)
        except Cancelled as stop:
            self.fail(stop)  # unless a connection has just come, on which the next call stops
            if self.error is not None:
                raise
            return self.conn

    return wait


def _check_for_pool(original: Any) -> Any:
    """Older pools keep a connection only if its check fails. Their next pause raises the stop."""

    def check(self: Any, connection: Any) -> None:
        try:
            original(self, connection)
        except Cancelled as stop:
            raise connection.OperationalError("the check was stopped") from stop

    return check


PATCHES = Library(
    "psycopg",
    oldest="3.1.8",
    otherwise="its statements will not be stopped",
    needs=[
        "psycopg:Connection._rollback_gen",
        "psycopg:Transaction._enter_gen",
        "psycopg:Transaction._exit_gen",
        "psycopg.waiting:wait_selector",
    ],
).patches(
    Patch("psycopg:Connection.wait", _wait),
    Patch("psycopg:AsyncConnection.wait", _wait_async),
    Patch("psycopg:AsyncConnection._try_cancel", _try_cancel_async, optional=True),
    Patch("psycopg:Connection.commit", _commit),
    Patch("psycopg:AsyncConnection.commit", _commit),
    Patch("psycopg:Connection.__exit__", _commit),  # which passes over a closed one in silence
    Patch("psycopg:AsyncConnection.__aexit__", _commit),
    Patch("psycopg:Transaction.__exit__", _commit),
    Patch("psycopg:AsyncTransaction.__aexit__", _commit),
    Patch("psycopg.waiting:wait_connect", _wait_connect, aliases=False, optional=True),
) + Library("psycopg-pool", oldest="3.1.9", otherwise="a cancel may cost it a connection").patches(
    Patch("psycopg_pool.pool:WaitingClient.wait", _wait_for_pool),
    Patch("psycopg_pool:ConnectionPool._check_connection", _check_for_pool, optional=True),
)
