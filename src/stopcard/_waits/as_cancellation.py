"""`as_cancellation`: the policy for an API that knows nothing of tokens."""

from __future__ import annotations

from os import getpid

from .._core.errors import stop_for
from .._core.node import STOPPED
from .._core.registration import require_plain_callable
from .._core.token import require_token
from .._scopes.current import with_current
from .._typing import TYPE_CHECKING

if TYPE_CHECKING:
    from collections.abc import Callable
    from types import TracebackType

    from .._core.registration import Registration
    from .._core.token import CancellationToken


class as_cancellation:  # noqa: N801
    """Turn one of `errors` into `Cancelled`, if it is raised while the token is requested.

        with as_cancellation(QueryCanceled, abort=connection.cancel):
            connection.execute(query)

    Entry checks the token, and gives it. `abort()` is called on a request, from another thread, to
    unblock the call. If it ran, a normal exit raises too, since the result may be cut short. It is
    never still running once the block has ended.
    """

    __slots__ = ("_abort", "_errors", "_given", "_registration", "_token")

    def __init__(
        self,
        *errors: type[BaseException],
        abort: Callable[[], object] | None = None,
        token: CancellationToken | None = None,
    ) -> None:
        for error in errors:
            if not (isinstance(error, type) and issubclass(error, BaseException)):
                raise TypeError(f"errors must be exception classes, not {error!r}")
        if abort is not None:
            require_plain_callable(abort, "abort")
        self._errors = errors
        self._abort = abort
        self._given = None if token is None else require_token(token, "token")
        self._token: CancellationToken | None = None

    def __enter__(self) -> CancellationToken:
        if self._token is not None:
            raise RuntimeError("this block is open already: call as_cancellation() for each one")
        token = with_current(self._given)
        token.check()
        self._registration: Registration | None = None
        if self._abort is not None:
            self._registration = token.register(_in_this_process(self._abort))
            if token._poll() is STOPPED:  # an abort that comes before the call may do nothing to it
                self._registration.__exit__()
                raise stop_for(token)
        self._token = token
        return token

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        token, self._token = self._token, None
        assert token is not None
        aborted = False
        if self._registration is not None:
            with self._registration as registration:
                aborted = not registration.unregister()
        suspect = aborted if error is None else isinstance(error, self._errors)
        if suspect and token._poll() is STOPPED:
            raise stop_for(token) from error


def _in_this_process(abort: Callable[[], object]) -> Callable[[], object]:
    """A forked child has the deadline too, but the call and its socket are the parent's."""
    pid = getpid()
    return lambda: getpid() == pid and abort()
