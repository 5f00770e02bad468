"""How a request is pushed to those who cannot poll: callbacks, waits and tasks.

A token is linked into its parents, and its deadline has a timer, only while it is watched. Like
`node`, this takes no lock, and any other operation may run between two lines.

1. A watcher is added first and the token is read afterwards, while a request is recorded first
   and delivered afterwards. So either the delivery finds the watcher, or `watch`'s caller finds
   the request.
2. A link is listed in `Watch.links` only once it reaches all the way up.
3. To undo a link, take it off the list and then look for watchers again. A newcomer has either
   been seen by then, or finds no link and makes its own.
4. Whoever changes a timer looks again afterwards at whether it is the one that is wanted.
"""

from __future__ import annotations

import os
from collections import deque
from contextlib import suppress
from typing import Any, Protocol, TypeVar
from weakref import ref

from .clock import SYSTEM, TimerHandle
from .durations import MILLISECOND
from .node import Node
from .registration import Registration, run_callbacks

T = TypeVar("T")


class Waker(Protocol):
    def wake(self) -> None:
        """Pass the news on, from any thread, without blocking or raising."""


class Watch(dict[Any, Node | None]):
    """A token's watchers, oldest first: registrations, wakers, and links mapped to their child."""

    __slots__ = ("deliverers", "links", "timers")

    def __init__(self) -> None:
        self.links: list[_Link] = []
        self.timers: list[_DeadlineTimer] = []
        self.deliverers: list[object] = []  # the first entry delivers


class _Link:
    """One token's entry in the watches of its parents."""

    __slots__ = ("parents",)

    def __init__(self, parents: tuple[Node, ...]) -> None:
        self.parents = parents


class _DeadlineTimer:
    __slots__ = ("due", "handle", "rang", "token")

    def __init__(self, token: Node, due: int) -> None:
        self.token = token
        self.due = due
        self.rang = False
        self.handle: TimerHandle | None = token._clock.call_at(due, self.ring)

    def ring(self) -> None:
        self.rang = True
        if self.token._time_left() == 0:
            deliver(self.token, apart=self.token._clock is SYSTEM)
        else:  # postponed, or the clock was early
            tidy(self.token)

    def cancel(self) -> None:
        handle, self.handle = self.handle, None  # the handle refers back to this timer
        if handle is not None:
            handle.cancel()


_first_watches: dict[Node, Watch] = {}


def _make_watch(token: Node) -> Watch:
    # `setdefault` picks one winner, and its entry stays until the token has a watch.
    winner = _first_watches.setdefault(token, Watch())
    if token._watch is None:
        token._watch = winner
    _first_watches.pop(token, None)
    return token._watch  # type: ignore[no-any-return]


def watch(token: Node, watcher: Registration | Waker | _Link, child: Node | None = None) -> bool:
    """Have `watcher` told of a request. The caller must read the token next (invariant 1).

    Return whether the token lacked its links. For the link of a `child`, `connect` makes them.
    """
    if token._outcome:
        token._reread()  # so that the caller's read of a descendant cannot miss it
        return False
    watchers = token._watch
    if watchers is None:
        watchers = _make_watch(token)
    watchers[watcher] = child
    parents = token._parents
    if not parents and token._deadline is None and not token._outcome:
        return False  # with an outcome, it was closed meanwhile, and `connect` clears up
    for link in watchers.links:
        if link.parents is parents:
            if token._deadline is not None:
                _retime(token)  # the last watcher takes the timer away apart from the link
            return False
    if child is None:
        connect(token)
    return True


def connect(token: Node) -> None:
    """Link a watched token, and each ancestor that lacks it, and start their timers."""
    made = {token: _Link(token._parents)}
    pending = [token]
    for node in pending:
        link = made[node]
        for parent in link.parents:
            if watch(parent, link, node) and parent not in made:
                made[parent] = _Link(parent._parents)
                pending.append(parent)
    for node in pending:
        if node._deadline is not None:
            _retime(node)
    for node, link in made.items():
        watchers = node._watch
        watchers.links.append(link)  # invariant 2
        if node._outcome or not watchers:
            tidy(node)


def unwatch(token: Node, watcher: Registration | Waker) -> None:
    watchers = token._watch
    if watchers is not None:
        watchers.pop(watcher, None)
        if (watchers.links or watchers.timers) and not watchers:
            tidy(token)


def tidy(token: Node) -> None:
    """Bring timers in line with deadlines, and undo the links that nobody needs any more."""
    pending = [token]
    for node in pending:
        watchers = node._watch
        if watchers is None:
            continue
        if node._outcome and node._outcome[0] is None:
            watchers.clear()
        if watchers.timers or node._deadline is not None:
            _retime(node)
        while not watchers:
            try:
                link = watchers.links.pop()
            except IndexError:
                break
            if watchers:  # invariant 3
                watchers.links.append(link)
                continue
            pending += _unlink(link)


def drop_old_links(token: Node) -> None:
    """Undo a watched token's links to the parents that it used to have."""
    links = token._watch.links
    for link in links.copy():
        if link.parents is not token._parents:
            _discard(links, link)
            for parent in _unlink(link):
                tidy(parent)


def _unlink(link: _Link) -> list[Node]:
    """Return the parents that are left with no watcher."""
    unwatched = []
    for parent in link.parents:
        above = parent._watch
        if above is not None and above.pop(link, None) and not above:
            unwatched.append(parent)
    return unwatched


def _retime(token: Node) -> None:
    watchers = token._watch
    timers = watchers.timers
    while True:
        due = token._deadline if watchers else None
        needed = due is not None
        for timer in timers.copy():
            if timer.due == due and not timer.rang:
                needed = False
            else:
                timer.cancel()
                _discard(timers, timer)
        if needed and due is not None:
            timers.append(_DeadlineTimer(token, due))
        if due == (token._deadline if watchers else None):  # invariant 4
            return


def _discard(items: list[T], item: T) -> None:
    try:  # noqa: SIM105
        items.remove(item)
    except ValueError:
        pass


def deliver(token: Node, *, apart: bool = False) -> None:
    """Wake all who wait on a requested token or its descendants, and then run their callbacks.

    With `apart`, each token's callbacks run on a thread that the system clock provides.
    """
    due: list[Registration] = []
    reached = [token]
    claim = object()
    for node in reached:
        watchers = node._watch
        if not watchers:
            continue
        deliverers = watchers.deliverers
        deliverers.append(claim)
        if deliverers[0] is not claim:
            continue  # two deliverers would not keep the callbacks in order
        while watchers:
            try:
                watcher, child = watchers.popitem()
            except KeyError:
                break
            if child is None:
                if type(watcher) is Registration:
                    due.append(watcher)
                else:
                    watcher.wake()
                continue
            outcome, parents = child._outcome, watcher.parents
            if len(parents) == 1:
                _discard(child._watch.links, watcher)
                if child._parents is parents and child._deadline is None:
                    outcome.append(node._outcome[0])  # no other request could be earlier
            if (outcome and outcome[0] is not None) or child._time_left() == 0:
                reached.append(child)
        if watchers.links or watchers.timers:
            tidy(node)
    if apart:
        _run_apart(due)
    elif due:
        run_callbacks(due)


def deliver_for_clock(token: Node) -> None:
    """Deliver a request that this thread has only come across, and so should not pay for."""
    if token._clock is SYSTEM:
        SYSTEM.call_at(0, lambda: deliver(token, apart=True))
    else:  # a timer in the past would wait for the clock's next move
        deliver(token)


def _run_apart(registrations: list[Registration]) -> None:
    by_token: dict[object, list[Registration]] = {}
    for registration in registrations:
        by_token.setdefault(registration._place, []).append(registration)
    batches = list(by_token.values())
    for batch in batches[1:]:
        SYSTEM.call_at(0, lambda batch=batch: run_callbacks(batch))  # type: ignore[misc]
    if batches:
        run_callbacks(batches[0])


# To watch a token links it to its ancestors and starts their timers, which costs more than a quick
# call does. Most blocks end within moments. So young watchers share one timer, and only those that
# are still alive when it rings begin to watch.

_YOUTH = 4 * MILLISECOND  # and so the most by which a cancel can reach such a watcher late


class YoungWatcher(Protocol):
    def begin_watching(self) -> None:
        """Watch the token, and then read it. It may be called from another thread."""


_young: deque[ref[YoungWatcher]] = deque()
_timer_is_set = False


def watch_soon(token: Node, watcher: YoungWatcher) -> None:
    """Have `watcher` begin before the deadline of `token`, unless it has been freed by then."""
    global _timer_is_set
    # Without a deadline, watching needs no timer thread, so this must not start one.
    if token._clock is not SYSTEM or (token._time_left() or 0) <= _YOUTH:
        watcher.begin_watching()
        return
    _young.append(ref(watcher))
    if not _timer_is_set:
        try:
            _timer_is_set = True
            SYSTEM.call_at(SYSTEM.now_ns() + _YOUTH, _begin_all)
        except BaseException:  # Ctrl-C
            _forget_timer()
            raise


def _begin_all() -> None:
    _forget_timer()
    with suppress(IndexError):  # the next timer's thread has taken the rest
        for _ in range(len(_young)):  # whoever comes later sets a timer anew
            if (watcher := _young.popleft()()) is not None:
                watcher.begin_watching()


def _forget_timer() -> None:
    global _timer_is_set
    _timer_is_set = False


if hasattr(os, "register_at_fork"):  # the timer may have been on its way to a runner
    os.register_at_fork(after_in_child=_forget_timer)
