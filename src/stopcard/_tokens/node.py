"""A token's state, and how a read pulls a request down from its ancestors.

No lock is taken anywhere, so a signal handler or `__del__` may run between any two lines.

1. `_outcome` is empty while a token is open. Its first entry is final: a `Request`, or None for
   closed. Racing writers all append, and the first one wins.
2. A token gets an ancestor's request only after the tokens in between have it, so closing one of
   those and passing through it cannot both succeed.
3. `_view` caches what the token amounts to: that it is open, and its nearest deadline. It holds
   for as long as its stamp is the current one. A child starts from its parent's.
4. A writer changes the token, and then `_announce`s that: no view that missed the change holds
   afterwards. To that end a parent is marked `_shared` before a child reads it, and whoever
   rebuilds a view is listed in `_rebuilding`. Both take the stamp before they read.
5. Whoever sees an outcome announces it on its writer's behalf. Once one thread has seen a request,
   then, no descendant can read as open.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import count
from typing import Any, NoReturn

from . import clock as clocks
from .clock import Clock
from .hooks import checkpoint as _probes
from .system import stamp_ns

TIMED_OUT = "timed out"

_serial = count(1)


class Request:
    """A request that is made now or, given `due`, a deadline that passed then.

    `is_expiry` says that a block's own limit ran out, as against a cancel or a source's timeout.
    """

    __slots__ = (
        "__weakref__",
        "clock",
        "is_expiry",
        "reason",
        "serial",
        "system_time",
        "timed_out",
        "when",
    )

    def __init__(
        self, origin: Node, reason: object, timed_out: bool, due: int | None = None
    ) -> None:
        self.clock = clock = origin._clock
        self.reason = reason
        self.timed_out = timed_out
        self.is_expiry = timed_out and not origin._of_source
        if due is None:
            self.when, self.system_time, self.serial = clock.now_ns(), stamp_ns(), next(_serial)
        else:  # a deadline has passed before anything else happens at the same reading
            self.when, self.system_time, self.serial = due, clock._hooks.system_time(due), 0

    def precedes(self, other: Request) -> bool:
        if self.clock is other.clock:
            return (self.when, self.serial) < (other.when, other.serial)
        return (self.system_time, self.serial) < (other.system_time, other.serial)


View = tuple[object, int | None]  # the stamp, and the nearest deadline on the token's clock

STALE: View = (None, None)
_REQUESTED: View = (None, 0)  # and announced
_QUICK_DEPTH = 12  # beyond which `settle`, which is slower but does not recurse, takes over

# Views that are made while `sweep` listens get the stamp's item, so each read comes to `_reread`.
_stamp = (object(),)
_rebuilding: list[None] = []


def invalidate_views() -> None:
    global _stamp
    _stamp = (object(),)


class Node:
    """The state behind a `CancellationToken`. Once others can see it, `changes` alone alters it."""

    __slots__ = (
        "__weakref__",
        "_clock",
        "_clock_distance",  # links up to the ancestor that was given the clock; None if none was
        "_deadline",
        "_of_source",  # its deadline is a source's timeout, and not a block's limit
        "_outcome",
        "_parents",
        "_shared",
        "_view",  # None while no request is possible, so that a check needs to read nothing else
        "_watch",
    )

    def __init__(
        self,
        parents: tuple[Node, ...],
        clock: Clock | None = None,
        limit: int | None = None,
        now: int | None = None,
        of_source: bool = False,
    ) -> None:
        """The token is due in `limit` nanoseconds: from `now`, if given, on its parent's clock."""
        distance = view = None
        if clock is not None:
            clock, distance = clocks.require_clock(clock), 0
        else:
            clock = clocks.default if now is None or not parents else parents[0]._clock
            if clock is None:
                clock = clocks.default_here()
        stamp = _stamp
        for parent in parents:
            if not parent._shared:
                parent._shared = True  # invariant 4
            if parent._clock_distance is not None and (
                distance is None or parent._clock_distance + 1 < distance
            ):
                clock, distance, view = parent._clock, parent._clock_distance + 1, view and STALE
            if (above := parent._view) is not None:
                view = above if view is None and parent._clock is clock else STALE
        self._clock: Clock = clock
        self._clock_distance: int | None = distance
        self._outcome: list[Request | None] = []
        self._of_source = of_source
        self._parents = parents
        self._shared: bool = False
        self._watch: Any = None  # a `Watch`, from its first watcher on
        if limit is None:
            self._deadline: int | None = None
            self._view: View | None = (stamp, None) if view is None and parents else view
            return
        self._deadline = due = (clock.now_ns() if now is None else now) + limit
        if limit <= 0:
            self._begin_expired()
        elif view is None:
            self._view = (stamp, due)
        else:
            self._view = (view[0], due) if view[1] is None or due < view[1] else view

    def _begin_expired(self) -> None:
        """Time out now, which is after any request that was made at the same clock reading."""
        due, self._deadline, self._view = self._deadline, None, STALE
        if self._time_left() != 0:
            self._outcome.append(Request(self, TIMED_OUT, timed_out=True))
        self._deadline, self._view = due, _REQUESTED

    def check(self) -> None:
        """Raise `Cancelled` if the token is requested."""
        # This sits in inner loops, so it reads the view itself, and spares a call of `_time_left`.
        if (view := self._view) is None:
            return
        stamp, due = view
        if stamp is _stamp and (due is None or self._clock.now_ns() < due):
            return
        if self._reread(checkpoint=True) == 0:
            self._raise_stop()

    def _raise_stop(self) -> NoReturn:
        raise NotImplementedError

    def _time_left(self, now: int | None = None, checkpoint: bool = False) -> int | None:
        """Nanoseconds to the nearest deadline: None without one, and 0 if and only if requested.

        `now` is a reading of this token's clock, for a caller that has one already. A `checkpoint`
        is a read that can stop the user's work.
        """
        if (view := self._view) is None:
            return None
        stamp, due = view
        if stamp is _stamp:
            if due is None:
                return None
            if (left := due - (self._clock.now_ns() if now is None else now)) > 0:
                return left
        return self._reread(now, checkpoint)

    def _reread(self, now: int | None = None, checkpoint: bool = False) -> int | None:
        """As `_time_left`, without trusting this token's own view."""
        if _probes and checkpoint:
            for probe in _probes.copy():
                probe(self)
        outcome = self._outcome
        if not outcome:
            _rebuilding.append(None)
            try:
                stamp = _stamp[0] if _probes else _stamp
                if (view := self._rebuild(stamp, _QUICK_DEPTH)) is not None:
                    if (due := view[1]) is None:
                        return None
                    if (left := due - (self._clock.now_ns() if now is None else now)) > 0:
                        return left
                view = settle(self, stamp)
            finally:
                _rebuilding.pop()
            if not outcome:
                return time_to_deadline(view, self._clock.now_ns() if now is None else now)
        if outcome[0] is None:
            if self._view is not None:
                self._announce(None)  # invariant 5
            return None
        if self._view is not _REQUESTED:
            self._announce(STALE)
            self._view = _REQUESTED
        return 0

    def _announce(self, view: View | None) -> None:
        """Replace the view after a change, and end every other that rests on it (invariant 4)."""
        if _rebuilding:  # someone may be about to put the old one back
            invalidate_views()
        self._view = view
        if self._shared:
            invalidate_views()

    def _rebuild(self, stamp: object, depth: int) -> View | None:
        """Make a view from the parents', and theirs up to `depth` levels further if need be.

        Return None if that meets an outcome or another clock, or is not enough.
        """
        if self._outcome:
            return None
        due = self._deadline
        for parent in self._parents:
            if (above := parent._view) is None:
                continue
            if above[0] is not stamp:
                above = parent._rebuild(stamp, depth - 1) if depth else None
                if above is None:
                    return None
            if (inherited := above[1]) is not None:
                if parent._clock is not self._clock:
                    return None
                if due is None or inherited < due:
                    due = inherited
        self._view = view = (stamp, due)
        return view

    def _request(self) -> Request | None:
        return self._outcome[0] if self._outcome else None

    def _lineage(self, admit: Callable[[Node], bool] = bool) -> Iterator[Node]:
        """This token and, once each, the ancestors that can be reached through admitted ones."""
        found, seen = [self], {self}
        for node in found:
            yield node
            for parent in node._parents:
                if parent not in seen and admit(parent):
                    seen.add(parent)
                    found.append(parent)


# The general read: any depth, any number of clocks, and any requests.

Deadlines = tuple[tuple[Clock, int], ...]


class _Mixed:
    """Stands in for the stamp of a view that has deadlines on other clocks too."""

    __slots__ = ("elsewhere", "stamp")

    def __init__(self, stamp: object, elsewhere: Deadlines) -> None:
        self.stamp = stamp
        self.elsewhere = elsewhere


def settle(target: Node, stamp: object) -> View:
    """Give `target` and its ancestors, top down, each its earliest request or a fresh view."""
    readings: dict[int, int] = {}
    known: dict[Node, View] = {}  # not read back from the tokens, where other walks write too
    stack = [target]
    while stack:
        node = stack[-1]
        if node._outcome or node in known:
            stack.pop()
            continue
        view = node._view or (stamp, None)
        if node is not target and _holds(view, stamp, node._clock, readings):
            known[node] = view
            continue
        parents, height = node._parents, len(stack)
        earliest = None
        for parent in parents:
            if parent._outcome:
                parent._reread()  # invariant 5
                request = parent._outcome[0]
                if request is not None and (earliest is None or request.precedes(earliest)):
                    earliest = request
            elif parent not in known:
                stack.append(parent)  # invariant 2
        if len(stack) > height:
            continue
        if (due := node._deadline) is not None:
            # The clock first: a deadline that is read first may be postponed before it passes.
            now, due = _read(node._clock, readings), node._deadline
            if due is not None and due <= now:
                request = Request(node, TIMED_OUT, timed_out=True, due=due)
                if earliest is None or request.precedes(earliest):
                    earliest = request
        if earliest is not None:
            node._outcome.append(earliest)
            continue
        above = [(parent._clock, known[parent]) for parent in parents if parent in known]
        known[node] = node._view = _merge(stamp, [(node._clock, (stamp, due)), *above])
    return known.get(target, STALE)


def time_to_deadline(view: View, now: int) -> int | None:
    """For a view that was just found open, and whose own clock has read `now`. At least 1."""
    stamp, due = view
    times = [] if due is None else [due - now]
    if type(stamp) is _Mixed:
        times += [when - other.now_ns() for other, when in stamp.elsewhere]
    return max(1, min(times)) if times else None


def _deadlines(clock: Clock, view: View) -> Deadlines:
    stamp, due = view
    elsewhere = stamp.elsewhere if type(stamp) is _Mixed else ()
    return elsewhere if due is None else ((clock, due), *elsewhere)


def _merge(stamp: object, views: list[tuple[Clock, View]]) -> View:
    """The nearest deadline on each clock, as a view on the first one."""
    nearest: dict[int, tuple[Clock, int]] = {}  # by id: a clock need not be hashable
    for each in views:
        for clock, when in _deadlines(*each):
            if id(clock) not in nearest or when < nearest[id(clock)][1]:
                nearest[id(clock)] = (clock, when)
    _, due = nearest.pop(id(views[0][0]), STALE)
    return _Mixed(stamp, tuple(nearest.values())) if nearest else stamp, due


def _holds(view: View, stamp: object, clock: Clock, readings: dict[int, int]) -> bool:
    """Whether `view` is up to date, and none of its deadlines has passed."""
    if (view[0].stamp if type(view[0]) is _Mixed else view[0]) is not stamp:
        return False
    for each, when in _deadlines(clock, view):  # noqa: SIM110
        if when <= _read(each, readings):
            return False
    return True


def _read(clock: Clock, readings: dict[int, int]) -> int:
    """One reading for a whole walk, so that no deadline is passed over for a later one."""
    if id(clock) not in readings:
        readings[id(clock)] = clock.now_ns()
    return readings[id(clock)]
