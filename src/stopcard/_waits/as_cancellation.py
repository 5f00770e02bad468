"""`as_cancellation`: the policy for an API that knows nothing of tokens."""

from collections.abc import Callable
from os import getpid
from types import TracebackType

from .._blocks.current import with_current
from .._tokens import hooks
from .._tokens.arguments import require_plain_callable
from .._tokens.async_with import AsyncWith
from .._tokens.lowlevel import ns_left, raise_stop
from .._tokens.registration import Registration
from .._tokens.token import CancellationToken, Cancelled, Interrupted, require_token


class as_cancellation(AsyncWith):  # noqa: N801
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
            if ns_left(token) == 0:  # an abort that comes before the call may do nothing to it
                self._registration.__exit__()
                raise_stop(token)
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
        if isinstance(error, KeyboardInterrupt | SystemExit | Interrupted):
            return
        if suspect and ns_left(token) == 0:
            hooks.stop_raised(token)
            raise Cancelled(token) from error


def _in_this_process(abort: Callable[[], object]) -> Callable[[], object]:
    """A forked child has the deadline too, but the call and its socket are the parent's."""
    pid = getpid()
    return lambda: getpid() == pid and abort()
