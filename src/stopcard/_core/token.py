"""The side of cancellation that watches."""

from __future__ import annotations

from _thread import TIMEOUT_MAX

from .._typing import TYPE_CHECKING
from . import clock as clocks
from .changes import cancel, retire
from .durations import MILLISECOND, SECOND, least, optional_ns, show, to_ns
from .errors import stop_for
from .node import STOPPED, Node
from .registration import Registration, require_plain_callable, run_callbacks
from .wait import Wait
from .watch import unwatch, watch

if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import NoReturn, Self

    from .clock import Clock
    from .durations import Duration

_LONGEST = int(TIMEOUT_MAX) * SECOND  # beyond which a lock refuses to wait
_ALMOST_1_MS = MILLISECOND - 1


class CancellationToken(Node):
    """Carries a request to stop, and cannot make one. Get one from a source, a budget or a stage.

    A request is permanent. Reads never run callbacks, and they see a passed deadline at once,
    however late any timer is.
    """

    __slots__ = ()

    @property
    def requested(self) -> bool:
        """Whether a stop has been asked for, here or in an ancestor, or a deadline has passed."""
        return self._view is not None and self._poll(None, True) is STOPPED

    @property
    def reason(self) -> object | None:
        """The reason of the earliest request (`"timed out"` for a deadline), or None."""
        return self._fate[0].reason if self._poll() is STOPPED else None  # type: ignore[union-attr]

    @property
    def timed_out(self) -> bool:
        """Whether the earliest request was a deadline."""
        return self._poll() is STOPPED and self._fate[0].timed_out  # type: ignore[union-attr]

    @property
    def remaining(self) -> float | None:
        """Seconds to the nearest deadline, ancestors included. Never negative; None without one."""
        left = self._left()
        if left == 0 and not self.timed_out:  # a cancel does not move the deadlines
            left = None
            for token in self._lineage(lambda ancestor: ancestor._poll() is not None):
                if (due := token._deadline) is not None:
                    left = least(left, max(0, due - token._clock.now_ns()))
        return None if left is None else left / SECOND

    @property
    def clock(self) -> Clock:
        """The clock of this token's own deadline, and of waits on it."""
        return clocks.default if self is NEVER else self._clock

    def as_timeout(self, cap: Duration | None = None) -> float | None:
        """The time left, at most `cap`, for another API's `timeout=`. None if neither is set.

        It is rounded up to a whole millisecond, so the token is requested by the time that API
        gives up. Raises `Cancelled` in place of returning 0, which often means "do not block".
        """
        most = None if cap is None else to_ns(cap, "cap")
        left = self._left(True)
        if left == 0:
            raise stop_for(self)
        if most is not None:
            left = least(left, most if most > 0 else 1)
        if left is None:
            return None
        return (left + _ALMOST_1_MS) // MILLISECOND / 1000 if left < _LONGEST else _LONGEST / SECOND

    def register(self, callback: Callable[[], object]) -> Registration:
        """Call `callback()` once when the token is requested, or now if it already is.

        Callbacks run newest first, on the thread that cancels or on the clock's. An error in one
        is logged. Raises `TypeError` for an async function.
        """
        require_plain_callable(callback, "callback")
        registration = Registration(callback, unwatch, self)
        watch(self, registration)
        if self._poll() is STOPPED:
            unwatch(self, registration)
            run_callbacks((registration,))
        return registration

    def wait(self, timeout: Duration | None = None) -> bool:
        """Block until the token is requested or `timeout` passes. Return `requested`."""
        ns = optional_ns(timeout, "timeout")
        if not self.requested and (ns is None or ns > 0):
            Wait(self, self.clock, ns).block()
        return self._poll() is STOPPED

    async def wait_async(self, timeout: Duration | None = None) -> bool:
        """Like `wait`, in an asyncio or trio task."""
        ns = optional_ns(timeout, "timeout")
        if not self.requested:
            await Wait(self, self.clock, ns).suspend()
        return self._poll() is STOPPED

    def __repr__(self) -> str:
        return "NEVER" if self is NEVER else f"<CancellationToken {self._describe()}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError(
            "a CancellationToken cannot be pickled: a copy would never hear of a request. To stop "
            "work in other processes, use stopcard.integrations.executors.ProcessPoolExecutor, "
            "whose jobs find the submitter's token with current_token()"
        )

    def __copy__(self) -> Self:
        return self

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _describe(self) -> str:
        left = self._left()
        if left == 0:
            return f"requested: {self.reason!r}"
        if self._fate:
            return "closed"
        return "open" if left is None else f"open, {show(left / SECOND)} left"

    @classmethod
    def _already_requested(cls, reason: object, timed_out: bool = False) -> Self:
        token = cls(())
        cancel(token, reason, timed_out)
        return token

    @staticmethod
    def _require(value: object, name: str) -> CancellationToken:
        """`value`, if it is a token. Otherwise a `TypeError` about the argument called `name`."""
        if type(value) is CancellationToken:
            return value
        hint = ""
        if type(getattr(value, "token", None)) is CancellationToken:
            hint = ": pass its .token"
        elif value is None:
            hint = ": pass NEVER for no token"
        elif isinstance(value, int | float):
            hint = ": for a time limit, pass the token of CancellationSource(timeout=...)"
        raise TypeError(f"{name} must be a CancellationToken, not {type(value).__name__}{hint}")


require_token = CancellationToken._require

NEVER = CancellationToken(())
"""The token that is never requested."""
retire(NEVER, ())


def joined(token: CancellationToken, other: CancellationToken) -> CancellationToken:
    """A token that is requested when either is. It needs no closing."""
    if other is NEVER or other is token:
        return token
    return other if token is NEVER else CancellationToken((token, other))
