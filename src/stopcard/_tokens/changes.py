"""Everything that alters a token which others can see. None of it takes a request back."""

from .clock import SYSTEM
from .node import STALE, Node, Request
from .watch import connect, deliver, deliver_for_clock, drop_old_links, tidy


def cancel(token: Node, reason: object, timed_out: bool = False, aside: bool = False) -> bool:
    """Request the token and tell its watchers. Return whether this call made the request.

    With `aside`, they are told from another thread: in a signal handler, a callback that needs the
    interrupted thread would wait for ever.
    """
    request = None
    if token._time_left() != 0 and not token._outcome:
        request = Request(token, reason, timed_out)
        token._outcome.append(request)
    if token._reread() == 0 and token._watch:
        if aside:
            SYSTEM.call_at(0, lambda: deliver(token))
        else:
            deliver(token)
    return request is not None and token._outcome[0] is request


def abandon(token: Node, error: BaseException) -> None:
    """Stop the workers who hold `token`, since `error` is leaving its owner."""
    cancel(token, f"abandoned after {type(error).__name__}")


def retire(token: Node, parents: tuple[Node, ...]) -> None:
    """End a token's limit, and have it follow only these parents. With none, that closes it.

    The caller has just read the token, so that a pending request is on record. A requested token
    keeps its links and its timer until the delivery on its way has used them.
    """
    if parents:
        if parents != token._parents:
            token._deadline = None
            set_parents(token, parents)
        elif token._deadline is not None:
            set_deadline(token, None)
        return
    outcome = token._outcome
    if not outcome:
        outcome.append(None)
    if outcome[0] is not None:
        token._reread()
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
    if parents == token._parents:
        return  # a second link to the same tuple would never be dropped
    for parent in parents:
        parent._shared = True
    token._parents = parents
    token._announce(STALE)
    if token._watch:
        connect(token)
        drop_old_links(token)
    if token._watch is not None:
        _refresh(token)


def _refresh(token: Node) -> None:
    tidy(token)
    # The timer that was just dropped may have been about to deliver a request.
    if token._time_left() == 0:
        deliver_for_clock(token)
