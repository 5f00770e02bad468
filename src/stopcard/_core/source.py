"""The side of cancellation that asks."""

from __future__ import annotations

from .._typing import TYPE_CHECKING
from . import changes
from .durations import SECOND, optional_ns, show, to_ns
from .errors import DeadlineExceeded, stop_absorbed, take_stops
from .request import TIMED_OUT
from .token import CancellationToken, require_token

if TYPE_CHECKING:
    from types import TracebackType
    from typing import Self

    from .clock import Clock
    from .durations import Duration


class CancellationSource:
    """Owns a token, which is requested by `cancel`, by any of `parents`, or after `timeout`.

        with CancellationSource(shutdown, timeout=5) as source:
            download(url, source.token)

    Leaving the block closes the source. If an exception is leaving, it cancels first, so that
    workers who hold the token stop, and if that exception is the `Cancelled` of the source's own
    timeout, it raises `DeadlineExceeded` in its place. A source that is never closed leaks nothing.

    `clock=None` means the nearest clock that an ancestor was given, or else the default one.
    Raises `TypeError` or `ValueError` for a bad argument.
    """

    __slots__ = ("__weakref__", "_limit", "token")

    token: CancellationToken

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
        self.token = CancellationToken(parents, clock, limit)
        self._limit = timeout  # only for the message of `DeadlineExceeded`

    def cancel(self, reason: object = "cancelled") -> bool:
        """Request the token, and run the callbacks. Return True if this call made the request."""
        return changes.cancel(self.token, reason)

    def cancel_after(self, delay: Duration | None) -> None:
        """Replace this source's own deadline with one `delay` from now. None removes it.

        It never extends a parent's deadline, and never takes a request back.
        """
        ns = optional_ns(delay, "delay")
        token = self.token
        now = token._clock.now_ns()
        token._poll(now)
        if token._fate:
            token._look()
            return
        self._limit = delay
        if ns is not None and ns <= 0:
            changes.cancel(token, TIMED_OUT, timed_out=True)
        else:
            changes.set_deadline(token, None if ns is None else now + ns)

    def close(self) -> None:
        """Freeze the token as it is: no later request reaches it, or passes through it."""
        token = self.token
        token._poll()
        changes.retire(token, ())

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
            return
        abandon(self.token, error)
        if self.token._ran_out() and take_stops(error, self.token):
            stop_absorbed()
            limit = max(0, optional_ns(self._limit, "timeout") or 0) / SECOND
            raise DeadlineExceeded(f"the source's timeout of {show(limit)} ran out") from error

    def __repr__(self) -> str:
        return f"<CancellationSource {self.token._describe()}>"


def abandon(token: CancellationToken, error: BaseException) -> None:
    """Stop the workers who hold `token`, since `error` is leaving its owner."""
    changes.cancel(token, f"abandoned after {type(error).__name__}")
