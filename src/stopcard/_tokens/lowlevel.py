"""What the layers above may ask of a token, beyond its public names. Times are in nanoseconds."""

from collections.abc import Iterator
from typing import cast

from . import clock as clocks
from .clock import SYSTEM, Clock
from .node import Node
from .token import CancellationToken

# These are the methods themselves, since a further frame would slow every block down. For the same
# reason, the core's hottest paths read a token's `_view`, `_clock` and `_deadline` directly.

ns_left = Node._time_left
"""`ns_left(token)` is the time to the nearest deadline: None without one, and 0 if requested."""

CHECKPOINT = True
"""`ns_left(token, now, CHECKPOINT)` is a read that can stop the user's work. Keywords are slow."""

request_of = Node._request
"""The request on record, without looking for a new one. Descendants share the object."""

raise_stop = CancellationToken._raise_stop
"""Raise a requested token's `Cancelled`, and tell the calling task of it."""


def own_deadline(token: Node) -> int | None:
    """The token's deadline on its clock, whatever its ancestors' are."""
    return token._deadline


def has_run_out(token: Node) -> bool:
    """Whether the request on record is the token's own deadline, and not an ancestor's."""
    request = token._request()
    return (
        request is not None
        and request.timed_out
        and all(parent._request() is not request for parent in token._parents)
    )


def overrun_ns(token: Node, now: int) -> int:
    """The time since the request on record, or 0. `now` is a reading of the token's clock."""
    if (request := token._request()) is None:
        return 0
    now = now if request.clock is token._clock else request.clock.now_ns()
    return max(0, now - request.when)


def stopped_parent(token: Node) -> CancellationToken | None:
    requested = (each for each in token._parents if each._time_left() == 0)
    return cast(CancellationToken | None, next(requested, None))


def watch_targets(token: Node) -> tuple[tuple[Node, ...], int | None]:
    """What to watch, and the system time to wake at, for a token that nobody can change."""
    if token._clock is SYSTEM and not token._outcome:
        return token._parents, token._deadline
    return (token,), None


def lineage(token: Node) -> Iterator[CancellationToken]:
    """The token and, once each, its ancestors."""
    return cast(Iterator[CancellationToken], token._lineage())


def descends_from(token: Node, other: Node) -> bool:
    """Whether `other` is `token` or one of its ancestors."""
    return other in token._lineage()


def child_clock(token: Node) -> Clock:
    """The clock that a new child of `token` would have."""
    if token._clock_distance is None:
        return clocks.default or clocks.default_here()
    return token._clock


def token_apart(token: Node, limit: int | None) -> CancellationToken:
    """A new token that follows no other, on the clock that a child of `token` would have."""
    distance = token._clock_distance
    apart = CancellationToken((), None if distance is None else token._clock, limit)
    apart._clock_distance = None if distance is None else distance + 1
    return apart
