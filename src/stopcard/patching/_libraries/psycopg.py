"""psycopg, whose every exchange with the server is a generator that `Connection.wait` drives."""

import sys
from collections.abc import Generator
from typing import Any
from weakref import WeakKeyDictionary

from stopcard import Cancelled, current_token, shield

from .._calls import Calls
from .._install import Patch
from .._stoppable import stoppable
from ._sql.lost import LOST
from ._sql.postgres import forget_stop, note_stop, watch_for
from ._sql.postgres_drivers import RUNNING, Psycopg
from ._sql.postgres_watch import Watch, open_watch

_Exchange = Generator[Any, Any, Any]

# These tidy up, or keep psycopg's own books. Only a server that does not answer ends them.
_TIDYING = ("_rollback_gen", "_close_gen", "_enter_gen", "_set_")

# The token of the cleanup that has found a connection's pipeline empty, and so owns what is in it.
_cleanups: WeakKeyDictionary[Any, object] = WeakKeyDictionary()


def _watch(connection: Any, name: str, calls: Calls) -> Watch:
    leaves_block = name == "_exit_gen"  # of a transaction or a pipeline
    tidies = name.startswith(_TIDYING) or (leaves_block and sys.exception() is not None)
    driver = Psycopg(connection)
    if calls.is_cleanup and connection.pgconn.pipeline_status:
        if driver.status() != RUNNING:
            _cleanups[connection] = calls.token
        elif _cleanups.get(connection) is not calls.token:
            # The pipeline still holds statements of the stopped work, and they come first.
            return watch_for(driver, Calls(current_token()), checks=False, cancels=True)
    checks = not tidies and not leaves_block
    return watch_for(driver, calls, checks=checks, cancels=not tidies)


def _wait(original: Any) -> Any:
    def wait(self: Any, gen: _Exchange, *args: Any, **options: Any) -> Any:
        if (calls := stoppable()) is None:
            return original(self, gen, *args, **options)
        name = getattr(gen, "__name__", "")
        if name == "notifies":
            gen = _checking(gen, calls)
        try:
            # The shield keeps a patched `select` from abandoning the exchange half-way.
            with _watch(self, name, calls), shield(None):
                return original(self, gen, *args, **options)
        except Cancelled:
            note_stop(Psycopg(self))
            raise

    return wait


def _checking(gen: _Exchange, calls: Calls) -> _Exchange:
    """For a wait with no statement to cancel. psycopg resumes it ten times a second."""
    try:
        wanted = next(gen)
        while True:
            ready = yield wanted
            calls.check()
            wanted = gen.send(ready)
    except StopIteration as end:
        return end.value


def _wait_async(original: Any) -> Any:
    async def wait(self: Any, gen: _Exchange, *args: Any, **options: Any) -> Any:
        if (calls := stoppable()) is None:
            return await original(self, gen, *args, **options)
        try:
            async with _watch(self, getattr(gen, "__name__", ""), calls):
                return await original(self, gen, *args, **options)
        except BaseException:
            if calls.token.requested:
                note_stop(Psycopg(self))
            raise

    return wait


def _try_cancel_async(original: Any) -> Any:
    async def try_cancel(self: Any, **options: Any) -> None:
        # psycopg's answer to an interrupt, which a frozen server holds up. The watch has its own.
        if (watch := open_watch(self)) is None or not watch.stopping:
            await original(self, **options)

    return try_cancel


def _commit(original: Any) -> Any:
    def commit(self: Any) -> _Exchange:
        lost = forget_stop(Psycopg(self.connection))
        result = yield from original(self)
        if lost:
            raise sys.modules["psycopg"].errors.InFailedSqlTransaction(LOST)
        return result

    return commit


def _wait_connect(original: Any) -> Any:
    def wait_connect(*args: Any, **options: Any) -> Any:
        # The binary build's waits in C. The plain one waits in a selector, which is patched.
        plain = sys.modules["psycopg.waiting"].wait_connect_gen
        return (original if stoppable() is None else plain)(*args, **options)

    return wait_connect


def _tidying_on_a_stop(original: Any) -> Any:
    """A pool loses a connection to any exception that its module does not list.

    The list stays longer after an undo, which only has the pool tidy up after a `Cancelled`.
    """
    module = vars(sys.modules[original.__module__])
    listed = module.get("CLIENT_EXCEPTIONS", BaseException)
    if not issubclass(Cancelled, listed):
        module["CLIENT_EXCEPTIONS"] = (*(listed if type(listed) is tuple else [listed]), Cancelled)
    return original


PATCHES = [
    Patch("psycopg:Connection.wait", _wait),
    Patch("psycopg:AsyncConnection.wait", _wait_async),
    Patch("psycopg:AsyncConnection._try_cancel", _try_cancel_async, optional=True),
    Patch("psycopg:Connection._commit_gen", _commit),
    Patch("psycopg:AsyncConnection._commit_gen", _commit),
    Patch("psycopg:Transaction._commit_gen", _commit),
    Patch("psycopg:AsyncTransaction._commit_gen", _commit),
    Patch("psycopg.waiting:wait_connect", _wait_connect, aliases=False, optional=True),
    Patch("psycopg_pool:ConnectionPool.getconn", _tidying_on_a_stop),
    Patch("psycopg_pool:AsyncConnectionPool.getconn", _tidying_on_a_stop),
]
