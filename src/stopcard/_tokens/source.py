"""The side of cancellation that asks."""

from __future__ import annotations

import sys
import warnings
from types import TracebackType
from typing import Self

from . import changes, hooks
from .async_with import AsyncWith
from .changes import retire
from .clock import Clock
from .durations import SECOND, Duration, optional_ns, show, to_ns
from .errors import expiry, without_stops
from .lowlevel import has_run_out
from .node import TIMED_OUT
from .token import CancellationToken, require_token

_OF_SOURCE = True  # CPython makes an instance faster if every argument is given by position

_UNUSED_TIMEOUT = (
    "this CancellationSource's timeout limited nothing, since nobody took its token: "
    "to limit a block, write `with time_limit(...):`"
)


class CancellationSource(AsyncWith):
    """Owns a token, which is requested by `cancel`, by any of `parents`, or after `timeout`.

        with CancellationSource(shutdown, timeout=5) as source:
            download(url, source.token)

    Leaving the block closes the source. If an exception is leaving, it cancels first, so that
    workers who hold the token stop, and if that exception is the `Cancelled` of the source's own
    timeout, it raises `DeadlineExceeded` in its place. A source that is never closed leaks nothing.

    Only work that is handed the token is limited, so a block that ends with the token of a timeout
    untaken gives a `RuntimeWarning`. To limit the block itself, use `time_limit`.

    `clock=None` means the nearest clock that an ancestor was given, or else the default one.
    Raises `TypeError` or `ValueError` for a bad argument.
    """

    __slots__ = ("__weakref__", "_limit", "_taken", "_token")

    def __init__(
        self,
        *parents: CancellationToken,
        timeout: Duration | None = None,
        clock: Clock | None = None,
    ) -> None:
        for parent in parents:
            if type(parent) is not CancellationToken:
                require_token(parent, "parent")
        limit = None if timeout is None else to_ns(timeout, "timeout")
        self._token = CancellationToken(parents, clock, limit, None, _OF_SOURCE)
        self._limit = timeout  # only for the message of `DeadlineExceeded`
        self._taken = False

    @property
    def token(self) -> CancellationToken:
        """The token to hand to the work."""
        self._taken = True
        return self._token

    def cancel(self, reason: object = "cancelled") -> bool:
        """Request the token, and run the callbacks. Return True if this call made the request."""
        return changes.cancel(self._token, reason)

    def cancel_after(self, delay: Duration | None) -> None:
        """Replace this source's own deadline with one `delay` from now. None removes it.

        It never extends a parent's deadline, and never takes a request back.
        """
        ns = optional_ns(delay, "delay")
        token = self._token
        now = token._clock.now_ns()
        token._time_left(now)
        if token._outcome:
            token._reread()
            return
        self._limit = delay
        if ns is not None and ns <= 0:
            changes.cancel(token, TIMED_OUT, timed_out=True)
        else:
            changes.set_deadline(token, None if ns is None else now + ns)

    def close(self) -> None:
        """Freeze the token as it is: no later request reaches it, or passes through it."""
        self._token._time_left()
        retire(self._token, ())

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        if error is None or isinstance(error, GeneratorExit):
            self.close()
            if not self._taken and self._limit is not None and error is None:
                is_async = sys._getframe(1).f_code is AsyncWith.__aexit__.__code__
                warnings.warn(_UNUSED_TIMEOUT, RuntimeWarning, stacklevel=3 if is_async else 2)
            return
        changes.abandon(self._token, error)
        if not has_run_out(self._token) or (rest := without_stops(error, self._token)) is error:
            return
        hooks.stop_absorbed()
        if rest is not None:
            raise rest from rest.__cause__
        limit = max(0, optional_ns(self._limit, "timeout") or 0) / SECOND
        raise expiry(f"the source's timeout of {show(limit)} ran out", None, limit) from error

    def __repr__(self) -> str:
        return f"<CancellationSource {self._token._describe()}>"
