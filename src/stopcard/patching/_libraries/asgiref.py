"""asgiref's `async_to_sync`, with which Django runs an async view from a thread.

The task is interrupted, and the thread goes on waiting for it. If the thread left, the task would
run on, and would wait for ever as soon as it needed that thread for a query.
"""

import sys
from copy import copy
from functools import partial
from typing import Any

from ..._blocks.block import current_block
from ..._blocks.scope import shield
from .._install import Function, Library, Patch
from .._stdlib.asyncio import as_blocking_call, interrupted
from .._stoppable import stoppable, stoppable_throughout


def _call(original: Function) -> Function:
    def __call__(bridge: Any, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        calls = stoppable_throughout()
        if calls is None:
            return original(bridge, *args, **kwargs)
        if not _has_interrupt_passed_on():
            function, bridge = bridge.awaitable, copy(bridge)

            async def limited(*args: Any, **kwargs: Any) -> Any:
                return await interrupted(calls, function(*args, **kwargs))

            bridge.awaitable = limited
        return as_blocking_call(calls, partial(original, bridge, *args, **kwargs))

    return __call__


def _has_interrupt_passed_on() -> bool:
    """From 3.8 on, asgiref passes on the interrupt of a task that awaits `sync_to_async`."""
    thread = sys.modules["asgiref.sync"].SyncToAsync.threadlocal
    return current_block().interrupter is not None and hasattr(thread, "task_context")


def _run_until_future(original: Function) -> Function:
    def run_until_future(executor: Any, future: Any) -> Any:
        if stoppable() is None:
            return original(executor, future)
        with shield(None):  # the calls that it runs for the task bring their own context
            return original(executor, future)

    return run_until_future


PATCHES = Library(
    "asgiref",
    oldest="3.6.0",
    otherwise="an async function that a thread calls through it will not be stopped",
    needs=["asgiref.sync:AsyncToSync.awaitable", "asgiref.sync:SyncToAsync.threadlocal"],
).patches(
    Patch("asgiref.sync:AsyncToSync.__call__", _call),
    Patch(
        "asgiref.current_thread_executor:CurrentThreadExecutor.run_until_future", _run_until_future
    ),
)
