"""A token's state, and how a read pulls a request down from its ancestors.

No lock is taken anywhere, so a signal handler or `__del__` may run between any two lines.

1. `_fate` is empty while a token is open. Its first entry is final: a `Request`, or None for
   closed. Racing writers all append, and the first one wins.
2. A token gets an ancestor's request only after the tokens in between have it, so closing one of
   those and passing through it cannot both succeed.
3. `_view` caches what the ancestors amount to: that none is requested, and their nearest
   deadlines. It holds for as long as its stamp is the current one.
4. A parent is marked `_shared` before a child reads it, and a reader takes the stamp first. A
   writer changes the token and then, if it is `_shared`, replaces the stamp. So a view that missed
   the change does not hold.
5. Whoever sees a fate replaces the stamp on its writer's behalf. Once one thread has seen a
   request, then, no descendant can read as open.
"""

from __future__ import annotations

from .._typing import TYPE_CHECKING
from . import clock as clocks
from .errors import stop_for
from .hooks import checkpoint as _probes
from .request import TIMED_OUT, Request

if TYPE_CHECKING:
    from collections.abc import Callable, Iterator

    from .clock import Clock
    from .watch import Watch

    # The stamp, the nearest deadline on the token's own clock, and the nearest on each other one.
    Deadlines = tuple[tuple[Clock, int], ...]
    View = tuple[object, int | None, Deadlines]

STOPPED = -(1 << 256)
"""What `_poll` returns for a requested token. Compare with `is`."""

STALE: View = (None, None, ())
_NO_VIEWS: dict[Node, View] = {}
_QUICK_DEPTH = 12  # beyond which `_settle`, which is slower but does not recurse, takes over

# The view that all tokens without an inherited deadline share. It holds the current stamp.
_clear: View = (object(), None, ())


def invalidate_views() -> None:
    global _clear
    _clear = (object(), None, ())


class Node:
    """The state behind a `CancellationToken`. Once others can see it, `changes` alone alters it."""

    __slots__ = (
        "__weakref__",
        "_clock",
        "_clock_distance",  # links up to the ancestor that was given the clock; None if none was
        "_deadline",
        "_fate",
        "_live",  # False while no request is possible, so that a check needs to read nothing else
        "_parents",
        "_shared",
        "_view",
        "_watch",
    )

    _live: bool
    _shared: bool

    def __init__(self, parents: tuple[Node, ...], clock: Clock | None = None) -> None:
        view, nearest, distance = _clear, clocks.default, None
        for parent in parents:
            if not parent._shared:
                parent._shared = True  # invariant 4
            if parent._live:
                view = STALE
            above = parent._clock_distance
            if above is not None and (distance is None or above + 1 < distance):
                nearest, distance = parent._clock, above + 1
        if clock is None:
            clock = nearest
        else:
            clock, distance = clocks.require_clock(clock), 0
        self._clock: Clock = clock
        self._clock_distance: int | None = distance
        self._deadline: int | None = None
        self._fate: list[Request | None] = []
        self._live = True
        self._parents = parents
        self._shared = False
        self._view = view
        self._watch: Watch | None = None

    def check(self) -> None:
        """Raise `Cancelled` if the token is requested."""
        if not self._live:
            return
        # This sits in inner loops, so it spares the call while the view shows an open token.
        stamp, due, elsewhere = self._view
        if (stamp is _clear[0] or not self._parents) and not (self._fate or elsewhere or _probes):
            own = self._deadline
            if own is not None and (due is None or own < due):
                due = own
            if due is None or self._clock.now_ns() < due:
                return
        if self._poll(None, True) is STOPPED:
            raise stop_for(self)

    def _poll(self, now: int | None = None, checkpoint: bool = False) -> int | None:
        """`STOPPED` if requested. Otherwise the nearest deadline, on this token's clock, or None.

        `now` is a reading of this token's clock, for a caller that has one already.
        """
        if checkpoint and _probes:
            for probe in _probes.copy():
                probe(self)
        if self._fate:
            if self._shared:  # invariant 5
                invalidate_views()
                self._shared = False
            return None if self._fate[0] is None else STOPPED
        due = self._deadline
        if self._parents:
            view = self._view
            if view is not _clear and view[0] is not _clear[0]:
                view = self._inherit(_clear, _NO_VIEWS, _QUICK_DEPTH) or _settle(self)
                if self._fate:
                    return self._poll()
            if view is not _clear:
                _, inherited, elsewhere = view
                if inherited is not None and (due is None or inherited < due):
                    due = inherited
                if elsewhere:
                    now = self._clock.now_ns() if now is None else now
                    nearest = now + min(when - clock.now_ns() for clock, when in elsewhere)
                    due = nearest if due is None else min(due, nearest)
        if due is None or (self._clock.now_ns() if now is None else now) < due:
            return due
        _settle(self)
        return self._poll()

    def _left(self, checkpoint: bool = False) -> int | None:
        """Nanoseconds to the nearest deadline: None without one, and 0 if and only if requested."""
        now = self._clock.now_ns()
        due = self._poll(now, checkpoint)
        return None if due is None else 0 if due is STOPPED else max(1, due - now)

    def _inherit(self, clear: View, known: dict[Node, View], depth: int) -> View | None:
        """Rebuild the view from the parents', and theirs up to `depth` levels further if need be.

        Return None if that finds a request, or is not enough.
        """
        view = clear
        for parent in self._parents:
            if parent._fate:
                if parent._poll() is None:  # closed; and see invariant 5
                    continue
                return None
            own, above = parent._deadline, clear
            if parent._parents:
                above = known.get(parent) or parent._view
                if above[0] is not clear[0]:
                    rebuilt = parent._inherit(clear, known, depth - 1) if depth else None
                    if rebuilt is None:
                        return None
                    above = rebuilt
            if own is None and above is clear:
                continue
            if view is clear and parent._clock is self._clock and (own is None or above is clear):
                view = above if own is None else (clear[0], own, ())
            else:
                view = _merge(self._clock, view, parent._clock, own, above)
        self._view = view
        return view

    def _request(self) -> Request | None:
        """The request on record, without looking for a new one."""
        return self._fate[0] if self._fate else None

    def _ran_out(self) -> bool:
        """Whether the request on record is this token's own deadline, and not an ancestor's."""
        request = self._request()
        return (
            request is not None
            and request.timed_out
            and all(parent._request() is not request for parent in self._parents)
        )

    def _lineage(self, admit: Callable[[Node], bool] = bool) -> Iterator[Node]:
        """This token and, once each, the ancestors that can be reached through admitted ones."""
        found, seen = [self], {self}
        for node in found:
            yield node
            for parent in node._parents:
                if parent not in seen and admit(parent):
                    seen.add(parent)
                    found.append(parent)


def _merge(clock: Clock, view: View, parents_clock: Clock, own: int | None, above: View) -> View:
    """Add a parent's `own` deadline, and its view `above`, to the `view` of a token on `clock`."""
    nearest: dict[int, tuple[Clock, int]] = {}  # by id: a clock need not be hashable
    near = (clock, view[1]), (parents_clock, own), (parents_clock, above[1])
    for each, due in (*near, *view[2], *above[2]):
        if due is not None and (id(each) not in nearest or due < nearest[id(each)][1]):
            nearest[id(each)] = (each, due)
    return view[0], nearest.pop(id(clock), (clock, None))[1], tuple(nearest.values())


def _settle(target: Node) -> View:
    """Give `target` and its ancestors, top down, each its earliest request or a fresh view."""
    clear = _clear
    readings: dict[int, int] = {}
    known: dict[Node, View] = {}  # not read back from the tokens, where other walks write too
    stack = [target]
    while stack:
        node = stack[-1]
        if node._fate or node in known:
            stack.pop()
            continue
        earliest = None
        view: View | None = node._view
        if not _holds(node._view, clear, node._clock, readings):
            parents, height = node._parents, len(stack)
            for parent in parents:
                if not parent._fate and parent not in known:
                    stack.append(parent)  # invariant 2
            if len(stack) > height:
                continue
            view = node._inherit(clear, known, 0)
            for parent in parents:
                request = parent._request()
                if request is not None and (earliest is None or request.precedes(earliest)):
                    earliest = request
        if node._deadline is not None:
            # The clock first: a deadline that is read first may be postponed before it passes.
            now, due = _read(node._clock, readings), node._deadline
            if due is not None and due <= now:
                request = Request(node._clock, TIMED_OUT, True, due)
                if earliest is None or request.precedes(earliest):
                    earliest = request
        if earliest is not None:
            node._fate.append(earliest)
        elif view is not None:
            known[node] = view
    return known.get(target, STALE)


def _holds(view: View, clear: View, clock: Clock, readings: dict[int, int]) -> bool:
    """Whether `view` is up to date, and none of its deadlines has passed."""
    stamp, due, elsewhere = view
    if stamp is not clear[0] or (due is not None and due <= _read(clock, readings)):
        return False
    return not elsewhere or all(_read(other, readings) < when for other, when in elsewhere)


def _read(clock: Clock, readings: dict[int, int]) -> int:
    """One reading for a whole walk, so that no deadline is passed over for a later one."""
    if id(clock) not in readings:
        readings[id(clock)] = clock.now_ns()
    return readings[id(clock)]
