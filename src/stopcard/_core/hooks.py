"""How the layers above hear from the core, which cannot import them."""

from __future__ import annotations

from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from .node import Node

checkpoint: list[Callable[[Node], None]] = []
"""Called before a check, a `requested` read or a wait looks at a token. Only `sweep` listens."""

raised: list[Callable[[Node], None]] = []
"""Called when a token's `Cancelled` is about to be raised."""

absorbed: list[Callable[[], None]] = []
"""Called when an owner turns a `Cancelled` into something that does not travel further."""
