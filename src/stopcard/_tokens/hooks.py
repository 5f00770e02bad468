"""What a token asks of the layers above. It cannot import them, nor can this name its class."""

from collections.abc import Awaitable, Callable
from typing import Any

checkpoint: list[Callable[[Any], None]] = []
"""Called with a token before a check, a `requested` read or a wait. Only `sweep` listens."""

current_token: Callable[[], Any]
"""The token of the blocks around the caller."""

stop_raised: Callable[[Any], None]
"""A token's `Cancelled` is about to be raised. In an asyncio task, that is its one interrupt."""

stop_absorbed: Callable[[], None]
"""A `Cancelled` ends here. If a stop from further out came with it, that must interrupt again."""

suspend: Callable[[Any, int | None], Awaitable[None]]
"""Wait in the calling task for a token, for at most so many nanoseconds."""


def connect_blocks(
    current: Callable[[], Any],
    raised: Callable[[Any], None],
    absorbed: Callable[[], None],
    wait: Callable[[Any, int | None], Awaitable[None]],
) -> None:
    global current_token, stop_raised, stop_absorbed, suspend
    current_token, stop_raised, stop_absorbed, suspend = current, raised, absorbed, wait
