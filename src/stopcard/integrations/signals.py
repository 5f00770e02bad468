"""SIGINT and SIGTERM as a request to drain, and then to stop."""

from __future__ import annotations

import _thread
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import FrameType
from typing import Any

from stopcard import CancellationSource, CancellationToken, Cancelled, scope

from ._grace import grace_seconds

__all__ = ["Shutdown", "on_signal"]

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


class Shutdown:
    """What `on_signal` gives: two tokens, and the first signal that arrived (or None)."""

    draining: CancellationToken
    """Take no new work. Requested at the first signal, and whenever `token` is."""

    token: CancellationToken
    """Stop. Requested after the grace or at a second signal, and by the scopes around the block."""

    def __init__(self, stop: CancellationSource, token: CancellationToken, grace: float) -> None:
        self._stop = stop
        self._drain = CancellationSource(token)
        self._grace = grace
        self._previous: dict[int, Any] = {each: signal.getsignal(each) for each in _SIGNALS}
        self.draining = self._drain.token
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
            _cancel_aside(self._drain, received)
            self._stop.cancel_after(self._grace)
        else:
            _cancel_aside(self._stop, received)
        if _owner(previous):  # a block around this one must drain too
            previous(number, frame)

    def _restore(self) -> None:
        for number, previous in reversed(self._previous.items()):  # SIGINT's may raise
            # None is a handler that Python did not install, and cannot put back.
            signal.signal(number, signal.SIG_DFL if previous is None else previous)

    def _owns(self, error: BaseException) -> bool:
        return isinstance(error, Cancelled) and (
            error.came_through(self.token) or error.came_through(self.draining)
        )


@contextmanager
def on_signal(grace: float | timedelta | None = 0) -> Iterator[Shutdown]:
    """Turn SIGINT and SIGTERM into a drain of at most `grace` (None: no limit), and then a stop.

        with on_signal(grace=10) as shutdown:
            while not shutdown.draining.requested:
                handle(next_job())

    `shutdown.token` is current in the block. Once it is requested, a further signal acts as it did
    before. A stop that leaves the block becomes `SystemExit(128 + signal)`. Raises `RuntimeError`
    on any thread but the main one, and `TypeError` or `ValueError` for a bad `grace`.
    """
    seconds = grace_seconds(grace)
    if threading.current_thread() is not threading.main_thread():
        raise RuntimeError(
            "on_signal works only on the main thread, where Python handles signals: "
            "enter it there, and hand its tokens to this thread"
        )
    stop = CancellationSource()
    shutdown = None
    try:
        with scope(stop.token) as token:
            shutdown = Shutdown(stop, token, seconds)
            try:
                for number in _SIGNALS:
                    signal.signal(number, shutdown._handle)
                yield shutdown
            except GeneratorExit:
                raise
            except BaseException as error:
                # As `with source:` does, and before the scope lets go of the workers in it.
                stop.cancel(shutdown.signal or f"abandoned after {type(error).__name__}")
                raise
            finally:
                shutdown._restore()
    except (Cancelled, BaseExceptionGroup) as error:
        if shutdown is None or shutdown.signal is None:
            raise
        stops, rest = BaseExceptionGroup("", [error]).split(lambda each: shutdown._owns(each))
        if stops is None:
            raise
        if rest is not None:
            raise rest.exceptions[0] from error.__cause__
        raise SystemExit(128 + shutdown.signal) from error
    finally:
        stop.close()


def _cancel_aside(source: CancellationSource, reason: signal.Signals) -> None:
    """Request the token before returning, but run its callbacks on another thread.

    In the handler, one that needs the interrupted thread (`server.shutdown`, or `Event.set` at a
    bad moment) would wait for ever. A raw thread starts without taking a lock.
    """
    _thread.start_new_thread(source.cancel, (reason,))
    while not source.token.requested:
        time.sleep(0.0001)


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
    for number in _SIGNALS:
        while shutdown := _owner(signal.getsignal(number)):
            shutdown._restore()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_restore_in_child)
