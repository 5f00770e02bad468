"""SIGINT and SIGTERM, and on Windows SIGBREAK, as a request to drain, and then to stop."""

from __future__ import annotations

import os
import signal
import sys
import threading
from datetime import timedelta
from types import FrameType, TracebackType
from typing import Any

from .._blocks.scope import enter_scope
from .._tokens import changes
from .._tokens.async_with import AsyncWith
from .._tokens.errors import without_stops
from .._tokens.source import CancellationSource
from .._tokens.token import CancellationToken
from ._processes.stopping import STOP_SIGNALS, grace_seconds

__all__ = ["Shutdown", "on_signal"]


class Shutdown:
    """What `on_signal` gives: two tokens, and the first signal that arrived (or None)."""

    draining: CancellationToken
    """Take no new work. Requested at the first signal, and whenever `token` is."""

    token: CancellationToken
    """Stop. Requested after the grace or at a second signal, and by the scopes around the block."""

    def __init__(self, stop: CancellationSource, token: CancellationToken, grace: float) -> None:
        self._stop = stop
        self._grace = grace
        self._previous: dict[int, Any] = {each: signal.getsignal(each) for each in STOP_SIGNALS}
        self.draining = CancellationSource(token).token
        self.token = token
        self.signal: signal.Signals | None = None

    def __repr__(self) -> str:
        state = "stopping" if self.token.requested else "draining" if self.signal else "running"
        return f"<Shutdown {state}{f' after {self.signal.name}' if self.signal else ''}>"

    def _handle(self, number: int, frame: FrameType | None) -> None:
        previous = self._previous[number]
        if self.token.requested:
            _act_as(previous, number, frame)
            return
        received = signal.Signals(number)
        first, self.signal = self.signal is None, self.signal or received
        if first and self._grace:
            changes.cancel(self.draining, received, aside=True)
            self._stop.cancel_after(self._grace)
        else:
            changes.cancel(self._stop.token, received, aside=True)
        if _owner(previous):  # a block around this one must drain too
            previous(number, frame)

    def _restore(self) -> None:
        for number, previous in reversed(self._previous.items()):  # SIGINT's may raise
            # None is a handler that Python did not install, and cannot put back.
            signal.signal(number, signal.SIG_DFL if previous is None else previous)


class on_signal(AsyncWith):  # noqa: N801
    """Turn SIGINT and SIGTERM into a drain of at most `grace` (None: no limit), and then a stop.

        with on_signal(grace=10) as shutdown:
            while not shutdown.draining.requested:
                handle(next_job())

    On Windows, Ctrl-Break counts too. `shutdown.token` is current in the block. Once it is
    requested, a further signal acts as it did before. A stop that leaves the block becomes
    `SystemExit(128 + signal)`. Raises `RuntimeError` on any thread but the main one, and
    `TypeError` or `ValueError` for a bad `grace`.
    """

    def __init__(self, grace: float | timedelta | None = 0) -> None:
        self._grace = grace_seconds(grace)

    def __enter__(self) -> Shutdown:
        if threading.current_thread() is not threading.main_thread():
            raise RuntimeError(
                "on_signal works only on the main thread, where Python handles signals: "
                "enter it there, and hand its tokens to this thread"
            )
        self._stop = CancellationSource()
        self._block = enter_scope(self._stop.token)
        self._shutdown = shutdown = Shutdown(self._stop, self._block.token, self._grace)
        for number in STOP_SIGNALS:
            signal.signal(number, shutdown._handle)
        if sys.platform == "win32":
            _listener.start()
        return shutdown

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        shutdown = self._shutdown
        try:
            if sys.platform == "win32":
                _listener.stop()
            if error is not None and not isinstance(error, GeneratorExit):
                self._stop.cancel(shutdown.signal or f"abandoned after {type(error).__name__}")
            shutdown._restore()
        finally:
            rest = leaving = self._block.leave(error)
            self._stop.close()
        if shutdown.signal is not None and rest is not None:
            for token in (shutdown.token, shutdown.draining):
                if (rest := without_stops(rest, token)) is None:
                    raise SystemExit(128 + shutdown.signal) from leaving
        if rest is not error and rest is not None:
            raise rest from rest.__cause__


def _act_as(handler: Any, number: int, frame: FrameType | None) -> None:
    if callable(handler):
        handler(number, frame)
    elif handler != signal.SIG_IGN:
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)


def _owner(handler: object) -> Shutdown | None:
    owner = getattr(handler, "__self__", None)
    return owner if isinstance(owner, Shutdown) else None


def _restore_in_child() -> None:
    """A forked child has no block to leave, and `Process.terminate` must still end it."""
    for number in STOP_SIGNALS:
        while shutdown := _owner(signal.getsignal(number)):
            shutdown._restore()


if sys.platform == "win32":
    from ._processes.windows import Listener, end_process

    def _hear_at_once(number: int) -> bool:
        """Python's handler waits for the main thread, which no signal wakes from a lock here."""
        handler = innermost = signal.getsignal(number)
        stopping = False
        while shutdown := _owner(handler):
            stopping = stopping or shutdown.token.requested
            handler = shutdown._previous[number]
        if (shutdown := _owner(innermost)) is None:  # a server has put in its own, say
            return False
        if shutdown.token.requested and handler == signal.SIG_DFL:
            end_process()
        if not stopping:  # else an earlier handler acts, which belongs on the main thread
            shutdown._handle(number, None)
        return not stopping

    _listener = Listener(_hear_at_once)
else:
    os.register_at_fork(after_in_child=_restore_in_child)
