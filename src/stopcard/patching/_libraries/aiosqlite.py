"""aiosqlite makes each call on the connection's own thread, which an interrupt leaves running."""

from contextlib import nullcontext, suppress
from contextvars import Context
from functools import partial
from typing import Any

from stopcard import CancellationSource, Cancelled, check, current_token, shield

from ..._blocks.block import own_interrupter
from ..._tokens.errors import errors_in
from .._calls import Calls
from .._install import Library, Patch
from .._stoppable import stoppable
from ._sql import dbapi, handing_back, note_commit

_STOPPED = {"execute", "executemany", "executescript", "_execute_insert", "_execute_fetchall"}
_STOPPED |= {"fetchone", "fetchmany", "fetchall", "commit"}
_ENDS_WITHIN = 0.05  # seconds after a stop, for a statement that waits for no lock


def _execute(original: Any) -> Any:
    tidy = handing_back(original)

    async def execute(self: Any, fn: Any, /, *args: Any, **options: Any) -> Any:
        if (name := getattr(fn, "__name__", "")) not in _STOPPED or self._connection is None:
            return await tidy(self, fn, *args, **options)
        import asyncio

        from ._sql import sqlite  # late, since Python can be built without it

        connection, calls, source = self._connection, stoppable(), None
        if calls is not None and own_interrupter() is None:
            # The task has entered no block, so only a cancel of the task ends its statement.
            calls = Calls((source := CancellationSource()).token)
        call = partial(fn, *args, **options)
        commits = name == "commit"
        if commits:
            make_call = partial(sqlite.run, calls=calls)
            call = partial(dbapi.commit, connection, call, make_call)
        else:
            call = partial(sqlite.run, connection, call, calls, *args[:1])
        try:
            # The thread ends a commit by itself, and only its answer says what became of that.
            with shield(None) if commits and calls is not None else nullcontext():
                result = await original(self, Context().run, call)
        except Cancelled:
            check()  # raised in the task, so that no interrupt follows it into the cleanup
            raise
        except BaseException as error:
            if calls is not None and errors_in(error) is None and current_token().requested:
                if source is not None:
                    source.cancel()
                # The task would deadlock with a callback if it read `in_transaction` meanwhile.
                with suppress(Exception):
                    await asyncio.wait_for(original(self, int), _ENDS_WITHIN)
            raise
        if commits and result:  # the thread is in no block, so it has put nothing on record
            note_commit()
        return None if commits else result

    return execute


PATCHES = Library(
    "aiosqlite",
    oldest="0.18",
    otherwise="its statements will run on after a stop",
    needs=["aiosqlite.core:Connection._connection"],
).patches(
    Patch("aiosqlite.core:Connection._execute", _execute),
    Patch("aiosqlite.core:Connection.close", handing_back),
)
