"""The general read: any depth, any number of clocks, and any requests. See `node`'s invariants."""

from __future__ import annotations

from typing import Any

from .clock import Clock
from .request import TIMED_OUT, Request

Node = Any  # that of `node`, which calls this module
View = tuple[object, int | None]  # the stamp, and the nearest deadline on the token's clock
Deadlines = tuple[tuple[Clock, int], ...]

STALE: View = (None, None)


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
