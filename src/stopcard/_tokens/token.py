"""The side of cancellation that watches: a token, and the error that its check raises."""

from __future__ import annotations

import pickle
from _thread import TIMEOUT_MAX
from collections.abc import Callable
from typing import NoReturn, Self

from . import clock as clocks
from . import hooks
from .arguments import require_plain_callable
from .changes import cancel, retire
from .clock import Clock
from .durations import MILLISECOND, SECOND, Duration, least, optional_ns, show, to_ns
from .node import Node
from .registration import Registration, run_callbacks
from .wait import Wait
from .watch import unwatch, watch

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
        return self._view is not None and self._time_left(checkpoint=True) == 0

    @property
    def reason(self) -> object | None:
        """The reason of the earliest request (`"timed out"` for a deadline), or None."""
        return self._outcome[0].reason if self._time_left() == 0 else None  # type: ignore[union-attr]

    @property
    def timed_out(self) -> bool:
        """Whether the earliest request was a deadline."""
        return self._time_left() == 0 and self._outcome[0].timed_out  # type: ignore[union-attr]

    @property
    def remaining(self) -> float | None:
        """Seconds to the nearest deadline, ancestors included. Never negative; None without one."""
        left = self._time_left()
        if left == 0 and not self.timed_out:  # a cancel does not move the deadlines
            left = None
            for token in self._lineage(lambda ancestor: ancestor._time_left() is not None):
                if (due := token._deadline) is not None:
                    left = least(left, max(0, due - token._clock.now_ns()))
        return None if left is None else left / SECOND

    @property
    def clock(self) -> Clock:
        """The clock of this token's own deadline, and of waits on it."""
        return (clocks.default or clocks.default_here()) if self is NEVER else self._clock

    def as_timeout(self, cap: Duration | None = None) -> float | None:
        """The time left, at most `cap`, for another API's `timeout=`. None if neither is set.

        It is rounded up to a whole millisecond, and on Windows is a clock tick longer, so the token
        is requested by the time that API gives up. Raises `Cancelled` in place of returning 0,
        which often means "do not block".
        """
        most = None if cap is None else to_ns(cap, "cap")
        left = self._time_left(checkpoint=True)
        if left == 0:
            self._raise_stop()
        if left is not None:
            left += self._clock._tick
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
        if self._time_left() == 0:
            unwatch(self, registration)
            run_callbacks((registration,))
        return registration

    def wait(self, timeout: Duration | None = None) -> bool:
        """Block until the token is requested or `timeout` passes. Return `requested`."""
        ns = optional_ns(timeout, "timeout")
        if not self.requested and (ns is None or ns > 0):
            Wait(self, self.clock, ns).block()
        return self._time_left() == 0

    async def wait_async(self, timeout: Duration | None = None) -> bool:
        """Like `wait`, in an asyncio or trio task."""
        ns = optional_ns(timeout, "timeout")
        if not self.requested:
            await hooks.suspend(self, ns)
        return self._time_left() == 0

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
        left = self._time_left()
        if left == 0:
            return f"requested: {self.reason!r}"
        if self._outcome:
            return "closed"
        return "open" if left is None else f"open, {show(left / SECOND)} left"

    def _raise_stop(self) -> NoReturn:
        hooks.stop_raised(self)
        raise Cancelled(self)


class Cancelled(BaseException):
    """A token was requested. `except Exception` lets it pass, up to the token's owner.

    `token` is the token that was checked, and `reason` that of its earliest request. Unpickled,
    it has a new token with the same request, and a reason that cannot be pickled is its `repr`.
    Given text in place of a token, as by an engine that rebuilds errors, it has the current token.
    """

    _broke_connection = _at_exit = False  # see `errors`

    def __init__(self, token: CancellationToken | str = "") -> None:
        self.token: CancellationToken = (
            token if isinstance(token, CancellationToken) else hooks.current_token()
        )
        self.reason = self.token.reason
        self.args = (self.reason if token is self.token else token,)

    def came_through(self, token: CancellationToken) -> bool:
        """Whether `token` is this stop's own, or an ancestor through which its request came."""
        if token is self.token:
            return True
        request = require_token(token, "token")._request()
        if request is None or request is not self.token._request():
            return False
        return token in self.token._lineage(lambda ancestor: ancestor._request() is request)

    def __reduce__(self) -> tuple[object, ...]:
        state = {key: value for key, value in vars(self).items() if key not in ("token", "reason")}
        return self._unpickle, (portable(self.reason), self.token.timed_out), state

    @classmethod
    def _unpickle(cls, reason: object, timed_out: bool) -> Self:
        return cls(requested_token(reason, timed_out=timed_out))


class Interrupted(Cancelled, Exception):
    """The stop of a blocking call, when a block's own limit has run out.

    `except Exception` sees it, so code that survives a failed call survives this too. To swallow
    or wrap it changes no outcome: the block that set the limit still raises or reports.
    """


def portable(reason: object) -> object:
    """`reason` or, if it cannot be pickled, its `repr`."""
    try:
        pickle.loads(pickle.dumps(reason))
    except Exception:
        return repr(reason)
    return reason


def requested_token(reason: object, *, timed_out: bool = False) -> CancellationToken:
    token = CancellationToken((), of_source=True)
    cancel(token, reason, timed_out=timed_out)
    return token


def require_token(value: object, name: str) -> CancellationToken:
    """`value`, if it is a token. Otherwise a `TypeError` about the argument called `name`."""
    if type(value) is CancellationToken:
        return value
    hint = ""
    if type(getattr(value, "token", None)) is CancellationToken:
        hint = ": pass its .token"
    elif value is None:
        hint = ": pass NEVER for no token"
    elif isinstance(value, int | Duration):
        hint = ": for a limit, use time_limit(...), or the token of CancellationSource(timeout=...)"
    raise TypeError(f"{name} must be a CancellationToken, not {type(value).__name__}{hint}")


NEVER = CancellationToken(())
"""The token that is never requested."""
retire(NEVER, ())


def joined(token: CancellationToken, other: CancellationToken) -> CancellationToken:
    """A token that is requested when either is. It needs no closing."""
    if other is NEVER or other is token:
        return token
    return other if token is NEVER else CancellationToken((token, other))
