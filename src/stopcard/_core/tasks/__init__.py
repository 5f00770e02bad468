"""Finds the running asyncio or trio loop, and imports neither framework before the program does."""

from __future__ import annotations

from _thread import _local
from _weakref import ref
from sys import modules

from ..._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from .loop import Loop


def running_loop() -> Any:
    """The framework's own object for the event loop that is calling, or None outside any."""
    # Trio first: in guest mode it sees an asyncio loop too.
    if "trio" in modules and _in_trio_task():
        return _trio_loop()
    return _asyncio_loop() if "asyncio" in modules else None


def _load_trio() -> bool:
    global _in_trio_task, _trio_loop
    from .trio import current_loop as _trio_loop
    from .trio import in_task as _in_trio_task

    return _in_trio_task()


def _load_asyncio() -> object:
    global _asyncio_loop
    from asyncio import _get_running_loop as _asyncio_loop

    return _asyncio_loop()


_in_trio_task: Callable[[], bool] = _load_trio
_trio_loop: Callable[[], object]
_asyncio_loop: Callable[[], object] = _load_asyncio


class _Latest(_local):
    def __init__(self) -> None:
        self.loop: Callable[[], Loop | None] = lambda: None


_latest = _Latest()  # the adapter that this thread made last: weakly, so that a closed loop can go
_kinds: dict[type, type[Loop]] = {}


def adapter_for(native: Any) -> Loop:
    """The adapter for the event loop that `running_loop` has just returned."""
    loop = _latest.loop()
    if loop is None or loop.native is not native:
        loop = (_kinds.get(type(native)) or _load_adapter(native))(native)
        _latest.loop = ref(loop)
    return loop


def _load_adapter(native: object) -> type[Loop]:
    if hasattr(native, "call_soon"):
        from .asyncio import AsyncioLoop

        return _kinds.setdefault(type(native), AsyncioLoop)
    from .trio import TrioLoop

    return _kinds.setdefault(type(native), TrioLoop)
