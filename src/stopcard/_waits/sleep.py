"""Sleeping on the token's clock."""

from __future__ import annotations

from .._core.durations import to_ns
from .._core.errors import stop_for
from .._core.node import STOPPED
from .._core.wait import Wait, require_task
from .._scopes.current import with_current
from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._core.durations import Duration
    from .._core.token import CancellationToken


def sleep(delay: Duration, token: CancellationToken | None = None) -> None:
    """Sleep on the token's clock. Raises `Cancelled` if it is requested, before or meanwhile."""
    wait = _begin(delay, token)
    wait.block()
    _finish(wait)


async def sleep_async(delay: Duration, token: CancellationToken | None = None) -> None:
    """Like `sleep`, in an asyncio or trio task. Even with no delay, it lets other tasks run."""
    wait = _begin(delay, token)
    if wait.patience() == 0:
        await require_task().pause(0)
    else:
        await wait.suspend()
    _finish(wait)


def _begin(delay: Duration, token: CancellationToken | None) -> Wait:
    ns = to_ns(delay, "delay")
    token = with_current(token)
    token.check()
    return Wait(token, token.clock, ns)


def _finish(wait: Wait) -> None:
    if wait.token._poll() is STOPPED:
        raise stop_for(wait.token)
