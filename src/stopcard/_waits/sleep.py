"""Sleeping on the token's clock."""

from .._blocks.block import own_interrupter
from .._blocks.current import with_current
from .._tasks.running import require_loop
from .._tasks.wait import TaskWait
from .._tokens.durations import Duration, to_ns
from .._tokens.lowlevel import ns_left, raise_stop
from .._tokens.token import CancellationToken
from .._tokens.wait import Wait


def sleep(delay: Duration, token: CancellationToken | None = None) -> None:
    """Like `time.sleep`, but a stop of the current token, or of `token`, raises `Cancelled`."""
    ns, token = to_ns(delay, "delay"), with_current(token)
    token.check()
    if ns is None or ns > 0:
        Wait(token, token.clock, ns).block()
        _finish(token)


async def sleep_async(delay: Duration, token: CancellationToken | None = None) -> None:
    """Like `sleep`, in an asyncio or trio task. Even with no delay, it lets other tasks run."""
    ns, token = to_ns(delay, "delay"), with_current(token)
    token.check()
    wait = TaskWait(token, token.clock, ns)
    await (require_loop().pause(0) if wait.patience() == 0 else wait.suspend(own_interrupter()))
    _finish(token)


def _finish(token: CancellationToken) -> None:
    if ns_left(token) == 0:  # not `check`, since the wait has been one checkpoint already
        raise_stop(token)
