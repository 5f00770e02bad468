"""Finds the running asyncio or trio task, and imports neither framework before the program does."""

from __future__ import annotations

from sys import modules

from ..._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable

    from .task import Task


def _load_trio() -> Task | None:
    global _in_trio
    from .trio import running_task as _in_trio

    return _in_trio()


def _load_asyncio() -> Task | None:
    global _in_asyncio
    from .asyncio import running_task as _in_asyncio

    return _in_asyncio()


_in_trio: Callable[[], Task | None] = _load_trio
_in_asyncio: Callable[[], Task | None] = _load_asyncio


def running_task() -> Task | None:
    """A new handle on the task that is calling, or None outside any."""
    # Trio first: in guest mode it sees an asyncio loop too.
    if "trio" in modules and (task := _in_trio()) is not None:
        return task
    return _in_asyncio() if "asyncio" in modules else None
