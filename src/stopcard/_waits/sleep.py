"""Sleeping on the token's clock."""

from __future__ import annotations

from .._core.durations import to_ns
from .._core.errors import stop_for
from .._core.node import STOPPED
from .._core.wait import Wait, require_loop
from .._scopes.current import own_hold, with_current
from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from .._core.durations import Duration
    from .._core.token import CancellationToken


def sleep(delay: Duration, token: CancellationToken | None = None) -> None:
    """Sleep on the token's clock. Raises `Cancelled` if it is requested, before or meanwhile."""
    ns, token = to_ns(delay, "delay"), with_current(token)
    token.check()
    if ns is None or ns > 0:
        Wait(token, token.clock, ns).block()
        _finish(token)


async def sleep_async(delay: Duration, token: CancellationToken | None = None) -> None:
    """Like `sleep`, in an asyncio or trio task. Even with no delay, it lets other tasks run."""
    ns, token = to_ns(delay, "delay"), with_current(token)
    token.check()
    wait = Wait(token, token.clock, ns)
    await (require_loop().pause(0) if wait.patience() == 0 else wait.suspend(own_hold()))
    _finish(token)


def _finish(token: CancellationToken) -> None:
    if token._poll() is STOPPED:  # not `check`, since the wait has been one checkpoint already
        raise stop_for(token)
