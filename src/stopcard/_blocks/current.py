"""The current token, and what a token asks of the calling task, which only the block knows."""

from .._tasks.wait import TaskWait
from .._tokens.token import CancellationToken, joined, require_token
from .block import current_block, last_entered, own_interrupter


def current_token() -> CancellationToken:
    """The token of the blocks around the caller, or `NEVER` outside any. Tasks inherit it."""
    return current_block().token


def check() -> None:
    """Raise `Cancelled` if a budget, time limit or scope around the caller has stopped."""
    block = last_entered()
    token = (current_block() if block.skipped else block).token
    if token._view is not None:  # else no request is possible
        token.check()


def with_current(token: CancellationToken | None) -> CancellationToken:
    """What a `token=None` argument stands for: the current token, and `token` in addition."""
    current = current_block().token
    return current if token is None else joined(require_token(token, "token"), current)


def note_stop(token: CancellationToken) -> None:
    if (interrupter := own_interrupter()) is not None:
        interrupter.note_stop(token)


def interrupt_again() -> None:
    if (interrupter := own_interrupter()) is not None:
        interrupter.interrupt_again()


async def wait_for(token: CancellationToken, timeout: int | None) -> None:
    await TaskWait(token, token.clock, timeout).suspend(own_interrupter())
