"""The two ways in which a stop shows, and how an owner tells its own from the rest."""

from __future__ import annotations

from .._typing import TYPE_CHECKING
from . import hooks

if TYPE_CHECKING:
    from .node import Node
    from .token import CancellationToken


class Cancelled(BaseException):
    """A token was requested. `except Exception` lets it pass, up to the token's owner.

    `token` is the token that was checked, and `reason` that of its earliest request. Unpickled,
    it has a new token with the same request, and a reason that cannot be pickled is its `repr`.
    """

    __module__ = "stopcard"

    def __init__(self, token: CancellationToken) -> None:
        self.token = token
        self.reason = reason = token.reason
        self.args = (reason,)

    def came_through(self, token: CancellationToken) -> bool:
        """Whether `token` is this stop's own, or an ancestor through which its request came."""
        if token is self.token:
            return True
        request = self.token._require(token, "token")._request()
        if request is None or request is not self.token._request():
            return False
        return token in self.token._lineage(lambda ancestor: ancestor._request() is request)

    def __reduce__(self) -> tuple[object, ...]:
        import pickle

        reason = self.reason
        try:
            pickle.loads(pickle.dumps(reason))
        except Exception:
            reason = repr(reason)
        state = {key: value for key, value in vars(self).items() if key not in ("token", "reason")}
        return _unpickle, (type(self), type(self.token), reason, self.token.timed_out), state


def _unpickle(
    kind: type[Cancelled], token: type[CancellationToken], reason: object, timed_out: bool
) -> Cancelled:
    return kind(token._already_requested(reason, timed_out))


class DeadlineExceeded(TimeoutError):
    """An owner's own limit ran out. The message says which limit, and how long it was."""

    __module__ = "stopcard"


def stop_for(token: Node) -> Cancelled:
    """The error for a requested token, which the caller is about to raise."""
    stop_raised(token)
    return Cancelled(token)  # type: ignore[arg-type]


def stop_raised(token: Node) -> None:
    for hook in hooks.raised:
        hook(token)


def stop_absorbed() -> None:
    """Announce that a stop ends here, so that one meant for an owner further out is not lost."""
    for hook in hooks.absorbed:
        hook()


def without_stops(error: BaseException, token: Node) -> BaseException | None:
    """What remains of `error` without the stops that came through the requested `token`.

    That is `error` itself if it has none of them, and None if it has nothing else.
    """
    if isinstance(error, Cancelled):
        own = token._request() is not None and error.came_through(token)  # type: ignore[arg-type]
        return None if own else error
    if isinstance(error, BaseExceptionGroup):
        stops, rest = error.split(
            lambda each: isinstance(each, Cancelled) and without_stops(each, token) is None
        )
        return error if stops is None else rest
    return error


def take_stops(error: BaseException, token: CancellationToken) -> bool:
    """For an owner's `__exit__`: whether `error` is its own stop, alone or as a whole group.

    Raises the rest of a group that holds other errors as well.
    """
    rest = without_stops(error, token)
    if rest is not None and rest is not error:
        stop_absorbed()
        raise rest from rest.__cause__
    return rest is None
