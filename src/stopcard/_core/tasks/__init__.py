"""Finds the running asyncio or trio task, and imports neither framework before the program does."""

from __future__ import annotations

from sys import modules

from ..._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .task import Task

    Adapters = dict[type, type[Task]]
else:
    Adapters = dict


def running_task() -> Any:
    """The framework's own object for the task that is calling, or None outside any."""
    # Trio first: in guest mode it sees an asyncio loop too.
    if "trio" in modules and _in_trio_task():
        return _trio_task()
    if "asyncio" in modules and (loop := _asyncio_loop()) is not None:
        return _asyncio_task(loop)
    return None


def _load_trio() -> bool:
    global _in_trio_task, _trio_task
    from .trio import current_task as _trio_task
    from .trio import in_task as _in_trio_task

    return _in_trio_task()


def _load_asyncio() -> object:
    global _asyncio_loop, _asyncio_task
    import asyncio

    _asyncio_task = asyncio.current_task
    _asyncio_loop = asyncio._get_running_loop
    return _asyncio_loop()


_in_trio_task: Callable[[], bool] = _load_trio
_trio_task: Callable[[], object]
_asyncio_loop: Callable[[], object] = _load_asyncio
_asyncio_task: Callable[[Any], object]


class _Adapters(Adapters):
    def __missing__(self, kind: type) -> type[Task]:
        if hasattr(kind, "get_loop"):
            from .asyncio import AsyncioTask

            return self.setdefault(kind, AsyncioTask)
        from .trio import TrioTask

        return self.setdefault(kind, TrioTask)


adapters = _Adapters()
"""The adapter for each type of task."""
