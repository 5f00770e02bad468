"""Everything that alters a token which others can see. None of it takes a request back."""

from __future__ import annotations

from .._typing import TYPE_CHECKING
from .node import STOPPED
from .request import Request
from .settle import STALE
from .watch import connect, deliver, deliver_for_clock, tidy

if TYPE_CHECKING:
    from .node import Node


def cancel(token: Node, reason: object, timed_out: bool = False) -> bool:
    """Request the token and tell its watchers. Return whether this call made the request."""
    request = None
    if token._poll() is not STOPPED and not token._fate:
        request = Request(token._clock, reason, timed_out)
        token._fate.append(request)
    if token._look() is STOPPED and token._watch:
        deliver(token)
    return request is not None and token._fate[0] is request


def retire(token: Node, parents: tuple[Node, ...]) -> None:
    """End a token's limit, and keep only these parents. With none, that closes it.

    The caller has just read the token, so that a pending request is on record. A requested token
    keeps its links and its timer until the delivery on its way has used them.
    """
    if parents:
        if token._deadline is not None or parents != token._parents:
            token._parents = parents
            set_deadline(token, None)
        return
    fate = token._fate
    if not fate:
        fate.append(None)
    if fate[0] is not None:
        token._look()
        return
    token._parents = parents
    token._deadline = None
    token._announce(None)
    if token._watch is not None:
        tidy(token)


def set_deadline(token: Node, due: int | None) -> None:
    """Replace the deadline of a token that the caller has just read as open."""
    token._deadline = due
    token._announce(STALE)
    if token._watch is not None:
        _refresh(token)


def set_parents(token: Node, parents: tuple[Node, ...]) -> None:
    """Replace the parents of a token that the caller has just read as open."""
    for parent in parents:
        parent._shared = True
    token._parents = parents
    token._announce(STALE)
    if token._watch:
        connect(token)
        _refresh(token)


def _refresh(token: Node) -> None:
    tidy(token)
    # The timer that was just dropped may have been about to deliver a request.
    if token._poll() is STOPPED:
        deliver_for_clock(token)
