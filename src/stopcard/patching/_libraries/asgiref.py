"""asgiref's `async_to_sync`, with which Django runs an async view from a thread.

The task is interrupted, and the thread goes on waiting for it. If the thread left, the task would
run on, and would wait for ever as soon as it needed that thread for a query.
"""

from copy import copy
from typing import Any

from ..._blocks.block import current_block
from ..._blocks.shield import shield
from .._install import Function, Patch
from .._stdlib.asyncio import interrupted
from .._stoppable import stoppable, stoppable_throughout


def _call(original: Function) -> Function:
    def __call__(bridge: Any, /, *args: Any, **kwargs: Any) -> Any:  # noqa: N807
        calls = stoppable_throughout()
        # If the block was entered in a task, asgiref passes that task's interrupt on.
        if calls is not None and current_block().interrupter is None:
            function, bridge = bridge.awaitable, copy(bridge)

            async def limited(*args: Any, **kwargs: Any) -> Any:
                async def call() -> Any:
                    return await function(*args, **kwargs)

                return await interrupted(calls, call())

            bridge.awaitable = limited
        return original(bridge, *args, **kwargs)

    return __call__


def _run_until_future(original: Function) -> Function:
    def run_until_future(executor: Any, future: Any) -> Any:
        if stoppable() is None:
            return original(executor, future)
        with shield(None):  # the calls that it runs for the task bring their own context
            return original(executor, future)

    return run_until_future


PATCHES = [
    Patch("asgiref.sync:AsyncToSync.__call__", _call),
    Patch(
        "asgiref.current_thread_executor:CurrentThreadExecutor.run_until_future", _run_until_future
    ),
]
