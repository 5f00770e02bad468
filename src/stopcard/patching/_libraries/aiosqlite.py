"""aiosqlite makes each call on the connection's own thread, which an interrupt leaves running."""

from contextvars import Context, copy_context
from functools import partial
from typing import Any

from stopcard import Cancelled, check

from .._install import Patch
from .._stoppable import stoppable
from ._sql import dbapi

_CALLS = {
    **dict.fromkeys(["execute", "executemany", "executescript"], dbapi.execute),
    **dict.fromkeys(["_execute_insert", "_execute_fetchall"], dbapi.execute),
    **dict.fromkeys(["fetchone", "fetchmany", "fetchall"], dbapi.execute),
    "commit": dbapi.commit,
}


def _execute(original: Any) -> Any:
    async def execute(self: Any, fn: Any, /, *args: Any, **options: Any) -> Any:
        call = partial(fn, *args, **options)
        if make_call := _CALLS.get(getattr(fn, "__name__", "")):
            # Only the task can tell that it is cleaning up.
            follows = (calls := stoppable()) is not None and not calls.is_cleanup
            context = copy_context() if follows else Context()
            call = partial(context.run, make_call, self._connection, call)
        try:
            return await original(self, call)
        except Cancelled:
            check()  # raised in the task, so that no interrupt follows it into the cleanup
            raise

    return execute


PATCHES = [Patch("aiosqlite.core:Connection._execute", _execute)]
